"""The workers of the `recovery` suite, which print the time of each update and of each kill.

A micro-batch sleeps, as if an accelerator computed it, so that three ranks fit on two cores.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed
from torch import nn

MICRO_BATCHES = 6
SLEEP_SECONDS = float(os.environ.get("SLEEP_SECONDS", 0))
_CHECKPOINT = Path("state.pt")

torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
optimizer: Any = torch.optim.AdamW(model.parameters(), 1e-6)


def _backward(module: nn.Module, passes: Iterable[Any]) -> None:
    time.sleep(SLEEP_SECONDS * len(list(passes)))
    module(torch.randn(8, 256)).square().mean().backward()


def _after_update(rank: int, step: int) -> None:
    """Rank 1 dies when the suite has made a file."""
    if rank == 0:
        print(f" update {step} {time.time()} ", flush=True)
    if rank == 1 and Path("kill").exists():
        Path("kill").unlink()
        print(f" kill {step} {time.time()} ", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def distopt() -> None:
    import distopt.torch as dist

    @dist.elastic.run
    def train(state: Any) -> None:
        while True:
            optimizer.zero_grad()
            _backward(model, range(MICRO_BATCHES // dist.size()))
            optimizer.step()
            state.step += 1
            state.commit()
            _after_update(dist.rank(), state.step)

    dist.init()
    train(dist.elastic.TorchState(model, dist.DistributedOptimizer(optimizer, model), step=0))


def torchrun() -> None:
    """It saves after every tenth update."""
    rank, address = int(os.environ["RANK"]), (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])
    store = torch.distributed.TCPStore(address[0], int(address[1]))  # type: ignore[attr-defined]
    # Its store keeps the keys of the last attempt, on which this one would wait for ever.
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    fresh = torch.distributed.PrefixStore(attempt, store)  # type: ignore[attr-defined]
    torch.distributed.init_process_group("gloo", store=fresh, rank=rank, world_size=3)
    step = 0
    if _CHECKPOINT.exists():
        step, weights, state = torch.load(_CHECKPOINT)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    wrapped = nn.parallel.DistributedDataParallel(model)
    while True:
        optimizer.zero_grad()
        _backward(wrapped, range(MICRO_BATCHES // 3))
        optimizer.step()
        if (step := step + 1) % 10 == 0 and rank == 0:
            torch.save([step, model.state_dict(), optimizer.state_dict()], "new.pt")
            os.rename("new.pt", _CHECKPOINT)
        _after_update(rank, step)


def torchft(rank: int, lighthouse: str) -> None:
    import torchft

    def load(state: Any) -> None:
        model.load_state_dict(state[0])
        optimizer.load_state_dict(state[1])

    store = torch.distributed.TCPStore("localhost", 0, is_master=True)  # type: ignore[attr-defined]
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=30)),
        load_state_dict=load,
        state_dict=lambda: [model.state_dict(), optimizer.state_dict()],
        min_replica_size=2,
        replica_id=str(rank),
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        hostname="localhost",
    )
    wrapped = torchft.DistributedDataParallel(manager, model)
    tolerant = torchft.Optimizer(manager, optimizer)
    while True:
        before = manager.current_step()
        tolerant.zero_grad()
        _backward(wrapped, range(MICRO_BATCHES // 3))
        tolerant.step()
        if manager.current_step() > before:
            _after_update(rank, manager.current_step())


def torchft_job(join_milliseconds: int, heartbeat_milliseconds: int) -> None:
    from torchft._torchft import LighthouseServer

    timing = {"join_timeout_ms": join_milliseconds, "heartbeat_timeout_ms": heartbeat_milliseconds}
    lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=2, **timing)
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    for replica in [
        subprocess.Popen([sys.executable, __file__, "torchft", str(rank), address])
        for rank in range(3)
    ]:
        replica.wait()


if __name__ == "__main__":
    globals()[sys.argv[1]](*(int(word) if word.isdecimal() else word for word in sys.argv[2:]))
