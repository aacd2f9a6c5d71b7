"""A PyTorch training step on 2 hosts with 1 rank each, joined at 1 Gbit/s."""

import functools
import os
import timeit
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from mpi4py import MPI
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import distopt.torch as dist
from benchmarks import torch_models as models
from benchmarks.measure import Contender, interleave, pin
from benchmarks.process_group import process_group
from benchmarks.rows import LINK_BITS_PER_SECOND, Row

HOSTS = (1, 1)
# glibc keeps freed memory, or page faults would fall on whichever contender has its turn.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
_SHAPES = ((8, 512), (16, 384))  # layers and width
_SECONDS = 20
_DDP_BUCKET_MB = (1, 25)

Build = Callable[[], nn.Module]


def _model(layers: int, width: int) -> nn.Module:
    torch.manual_seed(0)
    pairs = [(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers)]
    return nn.Sequential(*(module for pair in pairs for module in pair))


def _balanced_batch(model: nn.Module, width: int) -> Tensor:
    """One for which a step without any exchange takes as long as the gradients need on the link."""
    pin(True)
    rows = 256
    transfer = 8 * sum(param.nbytes for param in model.parameters()) / LINK_BITS_PER_SECOND
    for _ in range(3):
        step = models.unwrapped_step(model, torch.randn(rows, width))
        seconds = MPI.COMM_WORLD.allreduce(min(timeit.repeat(step, number=1, repeat=4)), MPI.MAX)
        rows = max(1, round(rows * transfer / seconds))
    torch.manual_seed(MPI.COMM_WORLD.rank)
    return torch.randn(rows, width)


def _wrapped(model: nn.Module, inputs: Tensor, overlap: str) -> models.Step:
    with mock.patch.dict(os.environ, DISTOPT_OVERLAP=overlap):
        optimizer = dist.DistributedOptimizer(models.fused_adamw(model))
    return models.plain_step(model, optimizer, inputs)


def _contenders(build: Build, inputs: Tensor) -> dict[str, Contender]:
    contenders = {
        "distopt": Contender(_wrapped(build(), inputs, "auto")),
        "no overlap": Contender(_wrapped(build(), inputs, "off")),
        "no exchange": Contender(models.unwrapped_step(build(), inputs)),
    }
    for size in _DDP_BUCKET_MB:
        ddp = DistributedDataParallel(build(), gradient_as_bucket_view=True, bucket_cap_mb=size)
        step = models.unwrapped_step(ddp, inputs)
        for pinned in (True, False):
            contenders[f"DDP: {size}, {pinned}"] = Contender(step, pinned)
    return contenders


def run() -> Iterator[Row]:
    dist.init()
    with process_group():
        for layers, width in _SHAPES:
            build = functools.partial(_model, layers, width)
            inputs = _balanced_batch(build(), width)
            timings = interleave(_contenders(build, inputs), _SECONDS)
            case = f"{layers} layers of width {width}, batch {len(inputs)}"
            yield timings.compare(case, "DDP", 1.0)
            yield timings.compare(case, "no overlap", 1.25)
            yield timings.compare(case, "no exchange")
