"""torchrun, accelerate, torch.multiprocessing.spawn and Lightning's devices."""

import re
import textwrap

import pytest

from harness.launchers import TESTS
from hosts.namespaces import hosts_or_skip
from launchers.support import PLAIN, SUM, free_port, module_launcher

_EQUALS_ONE_PROCESS = TESTS / "install" / "equals_one_process.py"
_RUN = "torch.distributed.run"


def on_loopback(*more):
    endpoint = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return module_launcher(_RUN, "--nproc-per-node=2", *endpoint, *more)


@pytest.mark.full
def test_torchrun_restarts_its_workers(jobs):
    program = """
        import os, signal, time, distopt
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        time.sleep(0.3 * (os.environ["RANK"] == attempt))  # each in turn finds the other's old keys
        distopt.init()
        distopt.barrier()
        if attempt == "0" and distopt.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if attempt == "1":
            1 / distopt.rank()
        print(f"attempt {attempt} has {distopt.allreduce(1, op=distopt.Sum)}")
    """
    outcome = jobs.run(program, launcher=on_loopback("--max-restarts=2"), timeout=55)
    assert outcome.status == 0 and outcome.output.count("attempt 2 has 2") == 2
    assert re.search("rank 0 on .* raised ZeroDivisionError", outcome.output)


@pytest.mark.full
@pytest.mark.parametrize("way", ["static", "c10d", "c10d, with no store to share"])
def test_torchrun_on_two_nodes(jobs, way):
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int("share" in way))}
    with hosts_or_skip(2) as hosts:

        def start(node):
            meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=host0:29400", "--rdzv-id=job"]
            if way == "static":
                meeting = [f"--node-rank={node}", "--master-addr=host0"]
            words = [_RUN, "--nnodes=2", f"--nproc-per-node={2 - node}", *meeting]
            return jobs.start(
                SUM, env=env, launcher=module_launcher(*words, prefix=hosts.enter(node))
            )

        outcomes = [jobs.finish(node, 120) for node in [start(0), start(1)]]
    assert [(each.status, each.output.count("sum 3")) for each in outcomes] == [(0, 2), (0, 1)]


@pytest.mark.full
def test_training_under_torchrun_equals_one_process(jobs):
    libraries = ["torch", "sharded", "keras"]
    options = {"args": libraries, "env": {"KERAS_BACKEND": "jax"}, "timeout": 240}
    outcome = jobs.run(_EQUALS_ONE_PROCESS, launcher=on_loopback(), **options)
    assert outcome.status == 0 and outcome.output.count("equals one process on 2 ranks") == 6


@pytest.mark.full
def test_accelerate(jobs):
    program = f"""
        import accelerate
        assert accelerate.Accelerator(cpu=True).num_processes == 2
        {SUM}
    """
    # On the CPU it starts processes only by this flag, which hands them to torchrun's code.
    flags = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    launcher = module_launcher("accelerate.commands.launch", *flags)
    outcome = jobs.run(program, launcher=launcher, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=120)
    assert outcome.status == 0 and outcome.output.count("sum 2") == 2


def spawning(body, top="import distopt", method="spawn"):
    return f"""
import os, sys
from torch.multiprocessing import spawn
import torch.multiprocessing as mp
{top}

def work(index, word):
{textwrap.indent(textwrap.dedent(body), "    ")}

if __name__ == "__main__":
    spawn(work, ("sum",), 2) if {method!r} == "spawn" else mp.start_processes(
        work, args=("sum",), nprocs=2, start_method={method!r}
    )
"""


@pytest.mark.parametrize("method", [pytest.param("spawn", marks=pytest.mark.full), "fork"])
def test_spawned_workers_are_a_job_and_wait_for_each_other(jobs, tmp_path, method):
    body = """
        import time
        distopt.init()
        assert distopt.rank() == index
        print(word, distopt.allreduce(1, op=distopt.Sum), flush=True)
        if index == 0:
            time.sleep(0.5)
            open("saved", "w").close()
        1 / (1 - index)
    """
    outcome = jobs.run(spawning(body, method=method), None, launcher=PLAIN)
    assert outcome.status == 1 and outcome.output.count("sum 2") == 2
    assert "ZeroDivisionError" in outcome.output and (tmp_path / "saved").exists()


def test_a_spawned_workers_exception_shows_although_the_job_is_aborted(jobs):
    body = "import time; distopt.init(); time.sleep(60 * (1 - index)); {}['the key']"
    env = {"DISTOPT_GRACE_SECONDS": "0.5"}
    outcome = jobs.run(spawning(body, method="fork"), None, env=env, launcher=PLAIN)
    assert outcome.status == 1 and "KeyError: 'the key'" in outcome.output


@pytest.mark.full
@pytest.mark.parametrize(
    ("top", "env", "message"),
    [
        ("", {}, "Import distopt before you call spawn"),
        ("import distopt; distopt.init()", {}, "Call it in the function that you spawn"),
        ("import distopt", {"SLURM_STEP_NUM_TASKS": "2"}, "srun has started others too"),
    ],
    ids=["unseen", "init-at-the-top", "on-several-hosts"],
)
def test_spawned_workers_never_train_alone(jobs, top, env, message):
    outcome = jobs.run(spawning(SUM, top), None, env=env, launcher=PLAIN)
    assert outcome.status == 1 and message in outcome.output and "sum 1" not in outcome.output


@pytest.mark.full
def test_spawned_workers_that_number_themselves(jobs):
    body = f"""
        address = "tcp://127.0.0.1:{free_port()}"
        import torch.distributed
        torch.distributed.init_process_group("gloo", address, rank=1 - index, world_size=2)
        distopt.init()
        assert distopt.allgather(index).tolist() == [1, 0]
    """
    assert jobs.run(spawning(body), None, env={"GLOO_SOCKET_IFNAME": "lo"}).status == 0


@pytest.mark.full
def test_lightnings_devices_equal_one_process(jobs, tmp_path):
    program = f"""
        import sys
        sys.path.insert(0, {str(TESTS / "install")!r})
        sys.modules["mpi4py"] = None  # which a plain Trainer would try to load
        import lightning, numpy as np, distopt
        import equals_one_process as script

        class Trainer(lightning.Trainer):
            def __init__(self, strategy, **options):
                devices = 1 if strategy == "auto" else 2
                super().__init__(strategy=strategy, devices=devices, **options)

        lightning.Trainer = Trainer
        expected = script.with_lightning("", is_alone=True)
        for own, wanted in zip(script.with_lightning("", is_alone=False), expected):
            np.testing.assert_allclose(own, wanted, rtol=1e-5, atol=1e-6)
        print("equal on", distopt.size(), sys.argv[1:])
    """
    outcome = jobs.run(program, None, args=["an argument"], launcher=PLAIN, timeout=240)
    assert outcome.status == 0 and outcome.output.count("equal on 2 ['an argument']") == 2
    assert outcome.output.count("equal on") == 2
