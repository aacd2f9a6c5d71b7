"""A sharded PyTorch training step on 2 ranks."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import distopt.torch as dist
from benchmarks import torch_models as models
from benchmarks.measure import interleave, then_barrier
from benchmarks.process_group import process_group
from benchmarks.rows import Row

# glibc keeps freed memory, or page faults would fall on whichever contender has its turn.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
_SECONDS = 30


def _sharded(model: nn.Module, inputs: Tensor) -> models.Step:
    optimizer = dist.DistributedOptimizer(models.fused_adamw(model), shard=True)
    return models.plain_step(model, optimizer, inputs)


def _zero(model: nn.Module, inputs: Tensor) -> models.Step:
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(),
        torch.optim.AdamW,
        parameters_as_bucket_view=True,
        lr=models.LEARNING_RATE,
        fused=True,
    )
    return models.plain_step(model, optimizer, inputs)


def run() -> Iterator[Row]:
    dist.init()
    with process_group():
        for name in (*models.MODELS, *models.KNOWN_MODELS):
            contenders = {
                "distopt": _sharded(*models.build(name)),
                "no exchange": models.unwrapped_step(*models.build(name)),
                "a barrier": then_barrier(models.unwrapped_step(*models.build(name))),
                "no update": then_barrier(models.gradients_only(*models.build(name))),
            }
            if name == "wide":
                contenders |= models.ddp_variants("DDP", name, models.unwrapped_step)
                contenders |= models.ddp_variants("DDP with ZeRO", name, _zero)
            timings = interleave(contenders, _SECONDS)
            yield timings.compare(name, "no exchange", 1.0 if name in models.MODELS else 1.03)
            yield timings.compare(name, "a barrier")
            yield timings.compare(name, "no update")
            if name == "wide":
                yield timings.compare(name, "DDP", 2.0)
                yield timings.compare(name, "DDP with ZeRO", 2.5)
