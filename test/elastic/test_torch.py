"""`TorchState`, against one plain process."""

import copy
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import commands
import distopt.torch as dist
from distopt.elastic.snapshots import Snapshot
from elastic.support import QUICK, run
from elastic.torch_training import assert_undisturbed

OPENING = "from elastic.torch_training import *\nfrom elastic.support import *\n"
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "env",
    [
        {"DISTOPT_OVERLAP": "on"},
        {"DISTOPT_TRANSPORT": "mpi"},
        {"DISTOPT_TRANSPORT": "torch"},
    ],
    ids=["overlap", "network", "gloo"],
)
@pytest.mark.full
def test_ranks_are_lost_and_added(tmp_path, env):
    program = """if True:
        def at(place, step):
            faults = {
                ("before the step in parts", 2): 0,
                ("before the commit", 5): 1,
                ("before the step plain", 10): 0,
                ("before the step by owners", 13): 2,
            }
            if (place, step) in faults:
                die_once(f"{place} {step}", faults[place, step])
            if place == "after the commit" and step in (7, 12):
                await_ranks(state, 3)

        state, learners = make_state()
        train(state, learners, 18, at)
    """
    job = run(tmp_path, "-np 3 --min-np 1", OPENING + program, env)
    assert job.status == 0 and job.err.count("killed by signal 9") == 4
    assert {each["size"] for each in job.starts()} == {1, 2, 3}
    assert_undisturbed(tmp_path, 18)


@pytest.mark.full
def test_gloo_with_ranks_that_die_or_stop_in_a_transfer(tmp_path):
    program = """if True:
        from distopt.torch.distributed import link

        def failing(name, step, number):
            plain = getattr(link.Link, name)
            def method(*args):
                if state.step == step:
                    die_once(name, 0, number)
                return plain(*args)
            setattr(link.Link, name, method)

        state, learners = make_state()
        failing("alltoall", 2, signal.SIGKILL)
        failing("sum", 5, signal.SIGSTOP)
        train(state, learners, 8)
    """
    env = {**QUICK, "DISTOPT_DROP_SECONDS": "4", "DISTOPT_TRANSPORT": "torch"}
    job = run(tmp_path, "-np 4 --min-np 2", OPENING + program, env)
    assert job.status == 0 and len(list(tmp_path.glob("once-*"))) == 2
    assert "does not let go" not in job.err
    assert_undisturbed(tmp_path, 8)


@pytest.mark.full
def test_a_checkpoint_resumes_at_another_size(tmp_path):
    for size, steps in (3, 6), (2, 11):
        program = f"{OPENING}train(*make_state(checkpoint='run'), {steps})"
        assert run(tmp_path, f"--mpi -np {size}", program).status == 0
    assert_undisturbed(tmp_path, 11)


@pytest.mark.full
def test_the_readmes_example_ends_as_one_process_does(tmp_path):
    shown = re.search(r"\$ distoptrun (.*) python (\S+ --kill)\n(.*?)```", readme(), re.DOTALL)
    script = [sys.executable, ROOT / shown[2].split()[0]]
    alone = commands.run(script, tmp_path, {})
    job = commands.run([*commands.DISTOPTRUN, *shown[1].split(), *script, "--kill"], tmp_path, {})
    assert job.status == 0 and "killed by signal 9" in job.err
    last = alone.out.splitlines()[-1]
    assert job.out.endswith(f":{last}\n") and last in shown[3]


def readme():
    return (ROOT / "README.md").read_text().partition("## Lose a rank")[2]


@pytest.mark.full
def test_horovods_script(tmp_path):
    script = ROOT / "test/horovod_scripts/torch_elastic.py"
    program = (
        f"import distopt.horovod, runpy\ndistopt.horovod.install()\nrunpy.run_path('{script}')"
    )
    job = run(tmp_path, "-np 3 --min-np 2", program)
    assert job.status == 0 and "reset to 2 ranks" in job.out and "reset to 3 ranks" in job.out
    assert job.out.count("every sample was seen in every epoch") == 3


@pytest.fixture
def alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    dist.init()
    yield
    dist.shutdown()


def small(**options):
    model = nn.Linear(2, 2)
    return model, dist.DistributedOptimizer(torch.optim.Adam(model.parameters()), model, **options)


def test_restore_is_exact_and_can_be_repeated(alone):
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 2))
    model[2].weight = model[0].weight
    model.to(torch.bfloat16, memory_format=torch.channels_last)
    compute = list(model.parameters())
    masters, averages = ([p.detach().float() for p in compute] for _ in range(2))
    optimizer = dist.DistributedOptimizer(dist.FusedAdamSWA(masters, compute, averages, 0.9), model)
    temperature = torch.ones((), requires_grad=True)
    state = dist.elastic.TorchState(model, optimizer, temperature=temperature, checkpoint="run")

    def step(state=None):
        model(torch.linspace(0, 1, 64).view(2, 2, 4, 4).bfloat16()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        temperature.data += 1
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], averages])

    dist.elastic.run(step)(state)
    state.commit()
    expected = step()
    for _ in range(2):
        state.restore()
        assert state.temperature is temperature and temperature == 2
        torch.testing.assert_close(step(), expected, rtol=0, atol=0)
    resumed = dist.elastic.TorchState(model, optimizer, temperature=temperature, checkpoint="run")
    torch.testing.assert_close(dist.elastic.run(step)(resumed), expected, rtol=0, atol=0)
    dist.elastic.export_weights("run", "model.safetensors")
    torch.testing.assert_close(load_file("model.safetensors"), dict(expected[0]), rtol=0, atol=0)


def test_another_model_is_refused(alone):
    dist.elastic.run(bool)(dist.elastic.TorchState(*small(), checkpoint="run"))
    other = nn.Linear(2, 3)
    before = copy.deepcopy(other.state_dict())
    state = dist.elastic.TorchState(other, torch.optim.Adam(other.parameters()), checkpoint="run")
    with pytest.raises(dist.DistoptError, match=r"'model/weight' is torch.float32 \(2, 2\) there"):
        dist.elastic.run(bool)(state)
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        ("commit backward step", "before the optimizer shows any work"),
        ("check backward step commit", "before the optimizer shows any work"),
        ("scaled commit", "a GradScaler that the state lacks"),
        ("backward commit step", "between the passes of an update"),
        ("schedule backward step commit", "a scheduler that the state lacks"),
    ],
)
def test_a_commit_that_would_not_be_exact_is_refused(alone, order, message):
    model, optimizer = small()
    sampler = dist.BatchSampler(8, dist.plan_batches(4, 4))
    state = dist.elastic.TorchState(model, optimizer, sampler=sampler)
    scaler = torch.amp.GradScaler("cpu")
    actions = {
        "commit": state.commit,
        "backward": lambda: optimizer.backward(model(torch.ones(2)).sum()),
        "check": state.check_host_updates,
        "scaled": lambda: (scaler.scale(model.bias.sum()).backward(), scaler.step(optimizer)),
        "step": optimizer.step,
        "schedule": lambda: torch.optim.lr_scheduler.StepLR(optimizer, 1),
    }
    with pytest.raises(dist.DistoptError, match=message):
        dist.elastic.run(lambda _: [actions[a]() for _ in sampler.steps() for a in order.split()])(
            state
        )


def test_batches_that_the_sampler_does_not_count_are_refused(alone):
    model, optimizer = small()
    sampler = dist.BatchSampler(8, dist.plan_batches(4, 4))

    @dist.elastic.run
    def train(state):
        for _ in sampler:
            optimizer.backward(model.bias.sum())
            optimizer.step()
            state.commit()

    with pytest.raises(dist.DistoptError, match="the sampler has not moved"):
        train(dist.elastic.TorchState(model, optimizer, sampler=sampler))


def test_extra_state_is_not_the_commits_own(alone):
    class Counting(nn.Module):
        count = torch.zeros(())

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, count):
            self.count = count

    state = dist.elastic.TorchState(Counting())
    for _ in range(3):
        state.restore()
        assert state.model.count.add_(1) == 1


def test_what_a_state_cannot_hold(alone):
    model, optimizer = small(local=["bias"])
    with pytest.raises(ValueError, match="neither local="):
        dist.elastic.run(bool)(dist.elastic.TorchState(model, optimizer))
    with pytest.raises(TypeError, match="holds a Linear where it can only be copied"):
        dist.elastic.TorchState(things=[1, model])
    with pytest.raises(ValueError, match="'commit' cannot name a value"):
        dist.elastic.TorchState(commit=1)
    with pytest.raises(TypeError, match="must be a state"):
        dist.elastic.run(bool)(model)


def test_an_attached_dict_keeps_its_tensors(alone):
    model, optimizer = small(attach=[{"center": (center := torch.zeros(2))}])

    def train(state):
        center.add_(1)
        state.commit()
        center.add_(1)
        state.restore()

    dist.elastic.run(train)(dist.elastic.TorchState(model, optimizer))
    assert center.tolist() == [1, 1]


def test_what_a_recovery_could_not_repeat_is_refused(alone):
    def within_a_window(state):
        for _ in state.sampler.steps():
            state.optimizer.backward(state.model(torch.ones(2)).sum())
            state.check_host_updates()

    def with_a_new_group(state):
        state.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        state.commit()

    for train, words in (within_a_window, "between the passes"), (with_a_new_group, "unfreeze"):
        sampler = dist.BatchSampler(8, dist.plan_batches(4, 4))
        with pytest.raises(dist.DistoptError, match=words):
            dist.elastic.run(train)(dist.elastic.TorchState(*small(), sampler=sampler))


def test_a_commit_that_a_handler_interrupts_is_whole(alone):
    state = dist.elastic.TorchState(weights=torch.zeros(2), step=0)
    state.weights, state.step, copied = torch.ones(2), 1, Snapshot.copied

    def interrupted(view, spares):
        patch.undo()
        copied(view, spares)
        raise RuntimeError("a worker has died")

    (patch := pytest.MonkeyPatch()).setattr(Snapshot, "copied", interrupted)
    with pytest.raises(RuntimeError, match="a worker"):
        state.save()
    state.restore()
    assert state.weights.tolist() == [state.step] * 2


@pytest.mark.full
def test_a_newcomer_to_a_gan_gets_the_buffers_that_are_not_saved(tmp_path):
    program = """
        import torch
        import distopt.torch as dist
        from elastic.support import await_ranks, die_once

        dist.init()
        maker, judge = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
        maker.register_buffer("noise", torch.randn(2), persistent=False)
        making, judging = (
            dist.DistributedOptimizer(torch.optim.SGD(net.parameters(), 0.1), net)
            for net in (maker, judge)
        )

        @dist.elastic.run
        def train(state):
            await_ranks(state, 2)
            while state.step < 6:
                judging.zero_grad()
                judge(torch.ones(2)).sum().backward()
                judge(maker(maker.noise).detach()).neg().sum().backward()
                judging.step()
                making.zero_grad()
                judge(maker(maker.noise)).sum().backward()
                making.step()
                state.step += 1
                state.commit()
                if state.step == 2:
                    die_once("kill", 1)
            print("equal", torch.equal(*dist.allgather(maker.noise[None])))

        train(dist.elastic.TorchState(maker, making, judge=judge, judging=judging, step=0))
    """
    job = run(tmp_path, "-np 2 --min-np 1", program)
    assert job.status == 0 and job.out.count("equal True") == 2
