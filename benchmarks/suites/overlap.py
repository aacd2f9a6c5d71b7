"""A PyTorch training step on 2 hosts with 1 rank each, joined at 1 Gbit/s."""

import os
import time
from collections.abc import Iterator
from unittest import mock

import torch
from mpi4py import MPI
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import distopt.torch as dist
from benchmarks import torch_models as models
from benchmarks.gloo import gloo
from benchmarks.measure import Contender, interleave, pin
from benchmarks.rows import LINK_BITS_PER_SECOND, Row

HOSTS = (1, 1)
# glibc keeps freed memory, or page faults would fall on whichever contender has its turn.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
_LAYERS, _WIDTH = 8, 512
_SECONDS = 25
_DDP_BUCKET_MB = (1, 25)


def _model() -> nn.Module:
    torch.manual_seed(0)
    layers = (m for _ in range(_LAYERS) for m in (nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH)))
    return nn.Sequential(*layers)


def _balanced_batch() -> Tensor:
    """One for which a step without any exchange takes as long as the gradients need on the link."""
    pin(True)
    model, rows = _model(), 256
    transfer = 8 * sum(param.nbytes for param in model.parameters()) / LINK_BITS_PER_SECOND
    for _ in range(3):
        step, times = models.unwrapped_step(model, torch.randn(rows, _WIDTH)), []
        for _ in range(4):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        rows = max(1, round(rows * transfer / MPI.COMM_WORLD.allreduce(min(times), MPI.MAX)))
    torch.manual_seed(MPI.COMM_WORLD.rank)
    return torch.randn(rows, _WIDTH)


def _wrapped(inputs: Tensor, overlap: str) -> models.Step:
    model = _model()
    with mock.patch.dict(os.environ, DISTOPT_OVERLAP=overlap):
        optimizer = dist.DistributedOptimizer(models.fused_adamw(model))
    return models.plain_step(model, optimizer, inputs)


def run() -> Iterator[Row]:
    dist.init()
    inputs = _balanced_batch()
    with gloo():
        contenders = {
            "distopt": Contender(_wrapped(inputs, "auto")),
            "no overlap": Contender(_wrapped(inputs, "off")),
            "no exchange": Contender(models.unwrapped_step(_model(), inputs)),
        }
        for size in _DDP_BUCKET_MB:
            ddp = DistributedDataParallel(
                _model(), gradient_as_bucket_view=True, bucket_cap_mb=size
            )
            step = models.unwrapped_step(ddp, inputs)
            for pinned in (True, False):
                contenders[f"DDP: {size}, {pinned}"] = Contender(step, pinned)
        timings = interleave(contenders, _SECONDS)
    case = f"{_LAYERS} layers of width {_WIDTH}, batch {len(inputs)}"
    yield timings.compare(case, "DDP", 1.0)
    yield timings.compare(case, "no overlap", 1.25)
    yield timings.compare(case, "no exchange")
