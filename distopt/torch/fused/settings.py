"""The hyperparameters of a step."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor


class AdamMathType(enum.IntEnum):
    """How `FusedAdamSWA` applies weight decay, and the order of its arithmetic."""

    ApexAdam = 0  # decay joins the gradient; differs from PyTorchAdam only in rounding
    ApexAdamW = 1  # decoupled decay, as in torch.optim.AdamW
    PyTorchAdam = 2  # decay joins the gradient, as in torch.optim.Adam


class Settings(NamedTuple):
    """All that one parameter's update depends on, besides tensors and the gradient's scale."""

    mode: AdamMathType
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    bias_correction: bool
    average_weight: float
    step: int = 1

    def moment_factors(self) -> tuple[float, float]:
        """What multiplies m, and what multiplies √v (in `PyTorchAdam`) or v (in the others)."""
        c1, c2 = (
            1 - beta**self.step if self.bias_correction else 1 for beta in (self.beta1, self.beta2)
        )
        if self.mode is AdamMathType.PyTorchAdam:
            return self.lr / c1, 1 / math.sqrt(c2)
        return 1 / c1, 1 / c2


def settings_of(group: Mapping[str, Any]) -> Settings:
    """Reads and checks a parameter group, which a scheduler or the script may have changed."""
    for option in ("amsgrad", "maximize"):
        if group.get(option):
            raise ValueError(f"FusedAdamSWA has no {option}=True; use torch.optim.Adam for that.")
    try:
        beta1, beta2 = group["betas"]
    except (TypeError, ValueError):
        raise TypeError(f"betas must be two numbers, not {group['betas']!r}.") from None
    decay = check_decay_rate(group["swa_decay_rate"])
    return Settings(
        _check_mode(group["adam_math_mode"]),
        _number_below(math.inf, "lr", group["lr"]),
        _number_below(1, "betas[0]", beta1),
        _number_below(1, "betas[1]", beta2),
        _number_below(math.inf, "eps", group["eps"]),
        _number_below(math.inf, "weight_decay", group["weight_decay"]),
        bool(group["bias_correction"]),
        1 - decay if _number_below(math.inf, "n_averaged", group["n_averaged"]) else 1.0,
    )


def check_decay_rate(value: Any) -> float:
    rate = float(check_scalar("swa_decay_rate", value))
    if not 0 <= rate <= 1:
        raise ValueError(f"swa_decay_rate must be from 0 to 1, not {rate}.")
    return rate


def check_scalar(name: str, value: Any) -> float | Tensor:
    """Leaves a tensor on an accelerator there, since reading it would wait for the device."""
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ValueError(
                f"{name} must be one real number, not a {value.dtype} tensor of shape "
                f"{tuple(value.shape)}."
            )
        return float(value.detach()) if value.is_cpu else value.detach().reshape(())
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or a tensor, not {type(value).__name__}.")
    return float(value)


def _number_below(limit: float, name: str, value: Any) -> float:
    number = float(check_scalar(name, value))
    if not 0 <= number < limit:
        wanted = "finite" if limit == math.inf else f"below {limit}"
        raise ValueError(f"{name} must be at least 0 and {wanted}, not {number}.")
    return number


def _check_mode(mode: Any) -> AdamMathType:
    try:
        return AdamMathType(mode)
    except ValueError:
        names = ", ".join(f"AdamMathType.{each.name}" for each in AdamMathType)
        raise ValueError(f"adam_math_mode must be one of {names}, not {mode!r}.") from None
