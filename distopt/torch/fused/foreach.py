"""The update on any device, by torch's foreach operations."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.torch.fused.rows import Row
from distopt.torch.fused.settings import AdamMathType, Settings


def update(rows: Sequence[Row], scale: float | Tensor) -> None:
    alike = defaultdict(list)
    for row in rows:
        alike[row.settings, row.dtypes()].append(row.tensors())
    for (settings, _), tensors in alike.items():
        columns: list[Any] = list(map(list, zip(*tensors, strict=True)))
        masters, gradients, exp_avgs, exp_avg_sqs, copies, averages = columns
        if gradients[0] is not None:
            _adam(settings, scale, masters, gradients, exp_avgs, exp_avg_sqs)
        if copies[0] is not None:
            torch._foreach_copy_(copies, masters)
        if averages[0] is not None:
            _average(settings.average_weight, masters, averages)


def _adam(
    settings: Settings,
    scale: float | Tensor,
    masters: list[Tensor],
    gradients: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
) -> None:
    p, m, v = (_widen(tensors, tensors) for tensors in (masters, exp_avgs, exp_avg_sqs))
    if isinstance(scale, Tensor):
        g = torch._foreach_mul(_widen(gradients, masters), scale.to(p[0].device, p[0].dtype))
    else:
        g = torch._foreach_mul(_widen(gradients, masters), scale)
    decoupled = settings.mode is AdamMathType.ApexAdamW
    if settings.weight_decay and not decoupled:
        torch._foreach_add_(g, p, alpha=settings.weight_decay)
    torch._foreach_mul_(m, settings.beta1)
    torch._foreach_add_(m, g, alpha=1 - settings.beta1)
    torch._foreach_mul_(v, settings.beta2)
    torch._foreach_addcmul_(v, g, g, 1 - settings.beta2)
    del g

    first_factor, second_factor = settings.moment_factors()
    if settings.mode is AdamMathType.PyTorchAdam:
        divisors = torch._foreach_sqrt(v)
        torch._foreach_mul_(divisors, second_factor)
        torch._foreach_add_(divisors, settings.eps)
        torch._foreach_addcdiv_(p, m, divisors, -first_factor)
    else:
        divisors = torch._foreach_mul(v, second_factor)
        torch._foreach_sqrt_(divisors)
        torch._foreach_add_(divisors, settings.eps)
        changes = torch._foreach_mul(m, first_factor)
        torch._foreach_div_(changes, divisors)
        if settings.weight_decay and decoupled:
            torch._foreach_add_(changes, p, alpha=settings.weight_decay)
        torch._foreach_add_(p, changes, alpha=-settings.lr)
    if p[0] is not masters[0]:
        torch._foreach_copy_(masters + exp_avgs + exp_avg_sqs, p + m + v)


def _average(weight: float, masters: list[Tensor], averages: list[Tensor]) -> None:
    results = masters
    if weight != 1:
        results = _widen(averages, averages)
        torch._foreach_lerp_(results, _widen(masters, averages), weight)
    if results[0] is not averages[0]:
        torch._foreach_copy_(averages, results)


def _widen(tensors: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    """In the type that arithmetic on `like` uses: the same tensors, if they already have it."""
    dtype = torch.promote_types(like[0].dtype, torch.float32)
    return [tensor.to(dtype) for tensor in tensors]
