"""The optimizers whose arithmetic the core has, so that it can update inside the exchange."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from distopt import _core
from distopt.torch.fused import FusedAdamSWA
from distopt.torch.fused.cpu import core_settings
from distopt.torch.fused.settings import settings_of
from distopt.torch.fused.weight_lists import MOMENTS

Group = Mapping[str, Any]


class Kernel(ABC):
    counts_steps = True

    @abstractmethod
    def state_names(self, group: Group) -> tuple[str, ...]:
        """The state tensors, in the order in which the core takes them."""

    @abstractmethod
    def settings(self, group: Group, step: int, factor: float) -> Any:
        """For a parameter's update number `step`, with its gradient times `factor`."""

    def supports(self, group: Group) -> bool:
        return not (group.get("capturable") or group.get("differentiable"))

    def saved_step(self, step: int) -> Any:
        """As the optimizer itself keeps it."""
        is_double = torch.get_default_dtype() is torch.float64
        return torch.tensor(step, dtype=torch.float64 if is_double else torch.float32, device="cpu")

    def check(self, optimizer: Any) -> None:  # noqa: B027
        """Refuses what the optimizer's own step would."""

    def end_step(self, optimizer: Any) -> None:  # noqa: B027
        pass


class _Adam(Kernel):
    def __init__(self, decouples: bool) -> None:
        self._decouples = decouples

    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else []))

    def settings(self, group: Group, step: int, factor: float) -> Any:
        decouples = group.get("decoupled_weight_decay", self._decouples)
        return _core.AdamSettings(
            math=_core.AdamMath.TorchAdamW if decouples else _core.AdamMath.TorchAdam,
            step=step,
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            eps=float(group["eps"]),
            **_common(group, factor),
        )


class _Sgd(Kernel):
    counts_steps = False

    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def settings(self, group: Group, step: int, factor: float) -> Any:
        return _core.SgdSettings(
            momentum=float(group["momentum"]),
            dampening=float(group["dampening"]),
            nesterov=bool(group["nesterov"]),
            first_step=step == 1,
            **_common(group, factor),
        )


class _AdamSwa(Kernel):
    def state_names(self, group: Group) -> tuple[str, ...]:
        return MOMENTS

    def settings(self, group: Group, step: int, factor: float) -> Any:
        return core_settings(settings_of(group)._replace(step=step), factor)

    def saved_step(self, step: int) -> Any:
        return step

    def check(self, optimizer: Any) -> None:
        optimizer._check_sharded_step()

    def end_step(self, optimizer: Any) -> None:
        optimizer._end_step(*optimizer._buffers())


def _common(group: Group, factor: float) -> dict[str, Any]:
    return {
        "lr": float(group["lr"]),
        "weight_decay": float(group["weight_decay"]),
        "maximize": bool(group["maximize"]),
        "gradient_scale": factor,
    }


_KERNELS: dict[Callable[..., Any], Kernel] = {
    SGD: _Sgd(),
    Adam: _Adam(decouples=False),
    AdamW: _Adam(decouples=True),
    FusedAdamSWA: _AdamSwa(),
}


def kernel_for(plain_class: type) -> Kernel | None:
    """A subclass may compute anything, so it gets none."""
    return _KERNELS.get(plain_class)


def copies_and_averages(optimizer: Any) -> list[tuple[Tensor | None, Tensor | None]]:
    """For each parameter, what else its update writes."""
    if isinstance(optimizer, FusedAdamSWA):
        return [(each.separate_copy(), each.average) for each in optimizer._all_weights()]
    return [(None, None)] * sum(len(group["params"]) for group in optimizer.param_groups)
