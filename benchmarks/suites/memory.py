"""Memory that distopt adds to a PyTorch rank."""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from mpi4py import MPI
from torch import nn

import distopt.torch as dist
from benchmarks import torch_models as models
from benchmarks.rows import Row

# Freed tensors then go back to the system at once, so that peaks can be compared.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "65536"}
_STEPS = 10_000


def _mebibytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    largest: float = MPI.COMM_WORLD.allreduce(int(found[1]) / 1024, MPI.MAX)
    return largest


def _peak(step: models.Step) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    for _ in range(3):
        step()
    return _mebibytes("VmHWM")


def _extra_peak(layers: int, width: int) -> Row:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    optimizer = models.fused_adamw(model)
    step = models.plain_step(model, optimizer, torch.randn(16, width))
    alone = _peak(step)
    dist.init()

    def wrap_and_step() -> None:
        if not isinstance(optimizer, dist.DistributedOptimizer):
            dist.DistributedOptimizer(optimizer)
        step()

    wrapped = _peak(wrap_and_step)
    dist.shutdown()
    case = f"peak with {layers * width * (width + 1) * 4 / 2**20:.0f} MiB of weights"
    return Row(case, "one process", f"{wrapped - alone:+.1f} MiB", f"{alone:.0f} MiB")


def run() -> Iterator[Row]:
    yield _extra_peak(4, 2048)
    yield _extra_peak(2, 8192)
    dist.init()
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    optimizer = dist.DistributedOptimizer(models.fused_adamw(model))
    step = models.plain_step(model, optimizer, torch.randn(16, 64))
    resident = []
    for steps in (100, _STEPS):
        for _ in range(steps):
            step()
        resident.append(_mebibytes("VmRSS"))
    growth = f"{resident[1] - resident[0]:+.1f} MiB"
    yield Row(f"after {_STEPS:,} more steps", "step 100", growth, f"{resident[0]:.0f} MiB")
