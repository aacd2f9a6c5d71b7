"""Where an optimizer's gradients are.

An optimizer with master weights, such as `FusedAdamSWA`, takes them from other tensors than those
in its parameter groups. It says so with the methods `_gradient_holders` and `_companions`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

_BUMPS_MANY_VERSIONS = torch.__version__ >= "2.5"


def params_of(optimizer: Any) -> list[Tensor]:
    params = []
    for group in optimizer.param_groups:
        params += group["params"]
    return params


def holders_of(optimizer: Any) -> list[Tensor]:
    """For each parameter, the tensor whose `grad` it is updated with."""
    find = getattr(optimizer, "_gradient_holders", None)
    return list(find()) if find else params_of(optimizer)


def companions_of(optimizer: Any) -> list[Tensor]:
    """The other tensors that the optimizer writes, and that must be the same on every rank."""
    find = getattr(optimizer, "_companions", None)
    return list(find()) if find else []


def weights_of(optimizer: Any) -> list[Tensor]:
    return [*params_of(optimizer), *companions_of(optimizer)]


def rates_of(optimizer: Any) -> list[float]:
    """The first few learning rates, but for those that the host would have to wait for."""
    rates = [group.get("lr") for group in optimizer.param_groups[:8]]
    return [float(r) for r in rates if isinstance(r, float) or getattr(r, "is_cpu", False)]


def note_writes(tensors: list[Tensor]) -> None:
    """Lets autograd notice that values it saved have changed."""
    for some in [tensors] if _BUMPS_MANY_VERSIONS else tensors:
        increment_version(some)
