"""What builds on torch.distributed, and the launchers, with the backend "distopt"."""

import copy
import re
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from backend_support import draw, process_group
from harness.launchers import TESTS
from hosts.namespaces import hosts_or_skip
from launchers.support import PLAIN, free_port, module_launcher, variables

pytestmark = pytest.mark.full

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
_SUM = """
    import sys, torch, torch.distributed as dist

    def main(rank=None, *args):
        assert "distopt" not in sys.modules
        dist.init_process_group("distopt", {arguments})
        rank, size = dist.get_rank(), dist.get_world_size()
        dist.all_reduce(total := torch.ones(()))
        sending = dist.isend(total.clone(), (rank + 1) % size)
        dist.recv(total, (rank - 1) % size)
        sending.wait()
        print(f"sum {{total}}", flush=True)
        dist.destroy_process_group()

    if __name__ == "__main__":
        {start}
"""


def _layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double()


def _train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


@pytest.mark.ranks(4, transports=["auto"])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_fsdp_and_its_checkpoints_equal_one_process(shape, tmp_path):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    def sharded(shape):
        names = ("replicate", "shard")[-len(shape) :]
        mesh, model = dist.init_device_mesh("cpu", shape, mesh_dim_names=names), _layers()
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    with process_group() as (rank, size):
        batches, alone = draw(6, size, 2, 5), _layers()
        _train(alone, torch.optim.AdamW(alone.parameters(), 0.01), batches)

        first = sharded(shape)
        _train(*first, batches[:3, rank])
        saved = dict(zip("mo", get_state_dict(*first), strict=True))
        checkpoint.async_save(saved, checkpoint_id=tmp_path).result()
        second = sharded((4,))
        loaded = dict(zip("mo", get_state_dict(*second), strict=True))
        checkpoint.load(loaded, checkpoint_id=tmp_path)
        set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
        _train(*second, batches[3:, rank])
        whole = {name: value.full_tensor() for name, value in second[0].state_dict().items()}
        torch.testing.assert_close(whole, alone.state_dict())


@pytest.mark.ranks(3)
def test_torchmetrics():
    from torchmetrics.classification import BinaryAccuracy, BinaryAUROC

    scores = torch.rand(40, generator=torch.Generator().manual_seed(0))
    labels = draw(40, dtype=torch.int64) % 2
    for metric in (BinaryAccuracy(), BinaryAUROC()):
        expected = copy.deepcopy(metric)(scores, labels)
        with process_group() as (rank, _):
            metric.update(scores.split([3, 20, 17])[rank], labels.split([3, 20, 17])[rank])
            assert metric.compute() == expected


def test_a_launcher_needs_no_address(jobs):
    program = _SUM.format(arguments="", start="main()")
    torchrun = ["--nproc-per-node=3", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    for launcher in (
        jobs.launcher,
        module_launcher("distopt.cli.run", "--gloo", "-np", "3", sys.executable),
        module_launcher("torch.distributed.run", *torchrun, "--local-addr=127.0.0.1"),
    ):
        outcome = jobs.run(program, 3, launcher=launcher, timeout=120)
        assert (outcome.status, outcome.output.count("sum 3.0")) == (0, 3)


def test_two_hosts(jobs):
    program = """
        import test_torch_backend as cases

        for name in ("reductions", "moves", "groups", "send_and_recv", "ddp_equals_one_process"):
            getattr(cases, f"test_{name}")()
        print("passed")
    """
    with hosts_or_skip(2) as hosts:
        launcher = hosts.launcher(jobs.launcher, (2, 1))
        outcome = jobs.run(program, 3, launcher=launcher, timeout=120)
    assert (outcome.status, outcome.output.count("passed")) == (0, 3)


def test_variables(jobs):
    program, port = _SUM.format(arguments="", start="main()"), free_port()
    ranks = [jobs.start(program, None, env=variables(r, 2, port), launcher=PLAIN) for r in (0, 1)]
    for outcome in [jobs.finish(rank, 120) for rank in ranks]:
        assert (outcome.status, outcome.output.count("sum 2.0")) == (0, 1)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_script_that_starts_its_ranks(jobs, tmp_path, method):
    start = f"torch.multiprocessing.start_processes(main, nprocs=2, start_method={method!r})"
    program = _SUM.format(arguments=f"'file://{tmp_path}/store', None, 2, rank", start=start)
    outcome = jobs.run(program, None, launcher=PLAIN, timeout=120)
    assert (outcome.status, outcome.output.count("sum 2.0")) == (0, 2)


def test_stalls_name_the_rank_and_end_at_the_timeout(jobs):
    program = """
        import datetime, time, torch, torch.distributed as dist
        from torch.nn.parallel import DistributedDataParallel
        import distopt.torch

        dist.init_process_group("distopt", timeout=datetime.timedelta(seconds=10))
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        time.sleep(100 * dist.get_rank())
        model(torch.ones(2)).sum().backward()
    """
    env = {"DISTOPT_STALL_WARNING_SECONDS": "1", "DISTOPT_GRACE_SECONDS": "1"}
    outcome = jobs.run(program, env=env, timeout=90)
    assert outcome.status != 0
    assert re.search("StallError.*allreduce 'torch.distributed group 0'.* rank 1", outcome.output)


def test_other_backends_stay_as_they_are(jobs):
    program = """
        import sys, torch, torch.distributed as dist
        assert dist.is_backend_available("distopt")
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.barrier()
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        assert dist.group.WORLD.name() == "gloo" and "distopt" not in sys.modules
        assert dist.Backend.default_device_backend_map["cpu"] == "gloo"
    """
    assert jobs.run(program, None, launcher=PLAIN, env=_LOOPBACK).status == 0


@pytest.mark.timeout(600)
def test_torchs_own_tests(jobs):
    outcome = jobs.run(TESTS / "tools" / "torchs_own.py", 4, env=_LOOPBACK, timeout=560)
    assert outcome.status == 0
    assert int(re.search(r"(\d+) passed, 0 failed", outcome.output)[1]) >= 68
