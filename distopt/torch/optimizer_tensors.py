"""Where an optimizer's gradients are.

An optimizer with master weights, such as `FusedAdamSWA`, takes them from other tensors than those
in its parameter groups. It says so with `_compute_params`, `_extra_weights` and `_all_weights`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from distopt.base.identity import distinct

_BUMPS_MANY_VERSIONS = torch.__version__ >= "2.5"


def is_optimizer(candidate: Any) -> bool:
    """Some wrappers of optimizers only act like one."""
    needed = ("param_groups", "step", "zero_grad", "state_dict", "load_state_dict")
    return isinstance(candidate, Optimizer) or all(hasattr(candidate, name) for name in needed)


def params_of(optimizer: Any) -> list[Tensor]:
    params = []
    for group in optimizer.param_groups:
        params += group["params"]
    return params


def compute_params_of(optimizer: Any) -> list[Tensor]:
    """For each parameter, the tensor whose `grad` it is updated with."""
    find = getattr(optimizer, "_compute_params", None)
    return list(find()) if find else params_of(optimizer)


def extra_weights_of(optimizer: Any) -> list[Tensor]:
    """The other tensors that the optimizer writes, and that must be the same on every rank."""
    find = getattr(optimizer, "_extra_weights", None)
    return list(find()) if find else []


def has_other_weights(optimizer: Any) -> bool:
    """Whether its parameter groups hold less than all that it reads and writes."""
    pairs = with_compute_params(optimizer)
    return bool(extra_weights_of(optimizer)) or any(param is not own for param, own in pairs)


def forms_of(optimizer: Any) -> list[list[Tensor]]:
    """For each parameter, itself and whatever compute copy and average it has."""
    if find := getattr(optimizer, "_all_weights", None):
        return [[each for each in forms if each is not None] for forms in find()]
    return [[param] for param in params_of(optimizer)]


def saves_weights(optimizer: Any) -> bool:
    """Whether its `state_dict()` has them."""
    return hasattr(optimizer, "_all_weights")


def weights_of(optimizer: Any) -> list[Tensor]:
    return [*params_of(optimizer), *extra_weights_of(optimizer)]


def inner_optimizers(optimizer: Any) -> list[Optimizer]:
    """Those that a wrapper, such as Lookahead or SAM, has for its own work."""
    found = (each for each in vars(optimizer).values() if isinstance(each, Optimizer))
    return distinct(found, without=[optimizer])


def describe(optimizer: Any) -> str:
    """Checkpoints hold this text."""
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    return f"{type(optimizer).__name__} with groups of {sizes} parameters"


def note_writes(tensors: list[Tensor]) -> None:
    """Lets autograd notice that values it saved have changed."""
    for some in [tensors] if _BUMPS_MANY_VERSIONS else tensors:
        increment_version(some)


def with_compute_params(optimizer: Any) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(params_of(optimizer), compute_params_of(optimizer), strict=True)
