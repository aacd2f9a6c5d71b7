"""A PyTorch training step on 2 ranks."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

import distopt.torch as dist
from benchmarks import torch_models as models
from benchmarks.measure import interleave, then_barrier
from benchmarks.process_group import process_group
from benchmarks.rows import Row

# glibc keeps freed memory, or page faults would fall on whichever contender has its turn.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
_TARGETS = {  # against DDP, and against no exchange
    "wide": (1.6, 0.8),
    "deep": (1.12, 0.93),
    "transformer": (1.12, 0.88),
    **dict.fromkeys(models.KNOWN_MODELS, (None, 0.95)),
}
_SECONDS = 24
_MAX_NORM = 1e-3  # so low that every step is clipped


def _wrapped(model: nn.Module, inputs: Tensor) -> models.Step:
    return models.plain_step(model, dist.DistributedOptimizer(models.fused_adamw(model)), inputs)


def _with_grad_scaler(model: nn.Module, inputs: Tensor) -> models.Step:
    optimizer, scaler = models.fused_adamw(model), torch.amp.GradScaler("cpu")

    def step() -> None:
        optimizer.zero_grad()
        scaler.scale(models.loss_of(model, inputs)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), _MAX_NORM, foreach=True)
        scaler.step(optimizer)
        scaler.update()

    return step


def _with_loss_scale(model: nn.Module, inputs: Tensor) -> models.Step:
    optimizer = dist.DistributedOptimizer(
        models.fused_adamw(model), clip=dist.ClipNorm(_MAX_NORM), loss_scale="dynamic"
    )

    def step() -> None:
        optimizer.zero_grad()
        optimizer.backward(models.loss_of(model, inputs), weight=len(inputs))
        optimizer.step()
        assert optimizer.grad_norm is not None and optimizer.grad_norm > _MAX_NORM

    return step


def run() -> Iterator[Row]:
    dist.init()
    with process_group():
        for name, (against_ddp, against_no_exchange) in _TARGETS.items():
            timings = interleave(
                {
                    "distopt": _wrapped(*models.build(name)),
                    "no exchange": models.unwrapped_step(*models.build(name)),
                    "a barrier": then_barrier(models.unwrapped_step(*models.build(name))),
                    **models.ddp_variants("DDP", name, models.unwrapped_step),
                },
                _SECONDS,
            )
            yield timings.compare(name, "DDP", against_ddp)
            yield timings.compare(name, "no exchange", against_no_exchange)
            yield timings.compare(name, "a barrier")
        timings = interleave(
            {
                "distopt": _with_loss_scale(*models.build("wide")),
                **models.ddp_variants("DDP", "wide", _with_grad_scaler),
            },
            _SECONDS,
        )
        yield timings.compare("wide, with loss scale and norm clip", "DDP", 1.6)
