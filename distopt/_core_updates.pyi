"""The part of the core that csrc/bindings/updates.cpp binds.

Tensors are dense and on the CPU, or `NeedsCopy` is raised. No result depends on `threads` or on the
instruction set. csrc/kernels/updates.h has the arithmetic.
"""

import enum
from collections.abc import Sequence
from typing import Any

def norms(tensors: list[Any], power: float, threads: int = 1) -> list[float]:
    """For each float or complex tensor, the sum of |x|**power in float64. No root is taken.

    With an infinite power, the greatest |x|. NaN if an element is, and 0 for an empty tensor.
    """

class AdamMath(enum.Enum):
    ApexAdam = 0
    ApexAdamW = 1
    TorchAdam = 2
    TorchAdamW = 3

class AdamSettings:
    def __init__(
        self,
        *,
        math: AdamMath,
        step: float,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float = 0.0,
        bias_correction: bool = True,
        maximize: bool = False,
        gradient_scale: float = 1.0,
        average_weight: float = 1.0,
    ) -> None: ...

class SgdSettings:
    def __init__(
        self,
        *,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        first_step: bool = False,
        weight_decay: float = 0.0,
        maximize: bool = False,
        gradient_scale: float = 1.0,
        average_weight: float = 1.0,
    ) -> None: ...

def adam_update(
    parameters: list[Any],
    gradients: list[Any],
    exp_avgs: list[Any],
    exp_avg_sqs: list[Any],
    settings: Sequence[AdamSettings],
    *,
    max_exp_avg_sqs: list[Any] | None = None,
    copies: list[Any] | None = None,
    averages: list[Any] | None = None,
    threads: int = 1,
) -> None:
    """Updates in place, or raises before anything is written.

    Every list has an entry for each parameter, of its shape and layout; the optional lists may
    have gaps (None). A parameter whose gradient is None needs no state, and only its copy and
    average are written. The state has its parameter's dtype. Autograd is not told of the change.
    """

def sgd_update(
    parameters: list[Any],
    gradients: list[Any],
    settings: Sequence[SgdSettings],
    *,
    momentum_buffers: list[Any] | None = None,
    copies: list[Any] | None = None,
    averages: list[Any] | None = None,
    threads: int = 1,
) -> None:
    """Takes its lists as `adam_update` does."""
