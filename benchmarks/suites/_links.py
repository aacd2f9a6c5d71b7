"""What the suites of training between hosts share."""

import timeit
from collections.abc import Callable
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import distopt.torch as dist
from benchmarks import torch_models as models
from benchmarks.measure import Contender, pin

RANK, EXACT_UPDATES = 4, 2  # of PowerSGD, on both sides; the hook allows no fewer
POWERSGD = dist.Compression.powersgd(RANK, EXACT_UPDATES)

Build = Callable[[], nn.Module]


def stack(layers: int, width: int) -> nn.Module:
    torch.manual_seed(0)
    pairs = [(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers)]
    return nn.Sequential(*(module for pair in pairs for module in pair))


def bytes_of(model: nn.Module) -> int:
    return sum(param.nbytes for param in model.parameters())


def balanced_batch(model: nn.Module, width: int, seconds: float) -> Tensor:
    """One for which a step without any exchange takes that long."""
    pin(True)
    rows = 256
    for _ in range(3):
        step = models.unwrapped_step(model, torch.randn(rows, width))
        taken = MPI.COMM_WORLD.allreduce(min(timeit.repeat(step, number=1, repeat=4)), MPI.MAX)
        rows = max(1, round(rows * seconds / taken))
    torch.manual_seed(MPI.COMM_WORLD.rank)
    return torch.randn(rows, width)


def wrapped(model: nn.Module, inputs: Tensor, **settings: Any) -> models.Step:
    optimizer = dist.DistributedOptimizer(models.fused_adamw(model), **settings)
    return models.plain_step(model, optimizer, inputs)


def ddp(model: nn.Module, hook: str | None = None, bucket_mb: int = 25) -> nn.Module:
    peer = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=bucket_mb)
    if hook == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(None, RANK, EXACT_UPDATES)
        peer.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif hook:
        peer.register_comm_hook(None, getattr(default_hooks, f"{hook}_compress_hook"))
    return peer


def ddp_variants(
    peer: str, build: Build, inputs: Tensor, hook: str | None = None
) -> dict[str, Contender]:
    """On Gloo, the PowerSGD hook of one bucket waits for those of the others, so it gets one."""
    variants = {}
    for size in (25,) if hook == "PowerSGD" else (1, 25):
        step = models.unwrapped_step(ddp(build(), hook, size), inputs)
        for pinned in (True, False):
            variants[f"{peer}: {size}, {pinned}"] = Contender(step, pinned)
    return variants
