"""A PyTorch training step on GPUs

There is a rank for each GPU. Two ranks share a single one, and NCCL then joins them by sockets.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import distopt.torch as dist
from benchmarks import torch_models as models
from benchmarks.gpus import DEVICE, timed, use_own_gpu
from benchmarks.measure import interleave
from benchmarks.process_group import process_group
from benchmarks.rows import Row

GPUS = True
RANKS = "one for each GPU"
ENVIRONMENT = {"DISTOPT_TRANSPORT": "torch"}

_SECONDS = 8
_MAX_NORM = 1e-3
# The batches of the CPU's suites would leave a GPU idle.
_BATCH_FACTOR = 32 if DEVICE == "cuda" else 1
_CASES: list[tuple[str, str, torch.dtype, dict[str, Any]]] = [
    *((name, name, torch.float32, {}) for name in models.MODELS),
    ("transformer, bfloat16", "transformer", torch.bfloat16, {}),
    ("transformer, norm clip", "transformer", torch.float32, {"clip": dist.ClipNorm(_MAX_NORM)}),
    ("transformer, sharded", "transformer", torch.float32, {"shard": True}),
]


def _build(name: str, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    model, inputs = models.build(name)
    return model.to(DEVICE, dtype), torch.cat([inputs] * _BATCH_FACTOR).to(DEVICE, dtype)


def _ours(model: nn.Module, inputs: Tensor, options: dict[str, Any]) -> models.Step:
    optimizer = dist.DistributedOptimizer(models.fused_adamw(model), model, **options)
    return models.plain_step(model, optimizer, inputs)


def _plain(model: nn.Module, inputs: Tensor, clips: bool) -> Callable[[], object]:
    optimizer, params = models.fused_adamw(model), list(model.parameters())

    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(params, _MAX_NORM, foreach=True)

    if clips:
        optimizer.register_step_pre_hook(clip)
    return models.plain_step(model, optimizer, inputs)


def run() -> Iterator[Row]:
    dist.init()
    where = use_own_gpu()
    with process_group("nccl" if DEVICE == "cuda" else "gloo"):
        for case, name, dtype, options in _CASES:
            clips = "clip" in options
            contenders = {
                "distopt": timed(_ours(*_build(name, dtype), options)),
                "no exchange": timed(_plain(*_build(name, dtype), clips)),
            }
            for number, settings in enumerate(models.DDP_SETTINGS):
                model, inputs = _build(name, dtype)
                wrapped = DistributedDataParallel(model, **settings)
                contenders[f"DDP: {number}"] = timed(_plain(wrapped, inputs, clips))
            timings = interleave(contenders, _SECONDS, fewest_rounds=5)
            yield timings.compare(f"{case}, on {where}", "DDP", 1.0)
            yield timings.compare(f"{case}, on {where}", "no exchange")
