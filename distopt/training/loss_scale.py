"""How the loss scale moves. The optimizers hold its state, and do the tensor operations.

The state is two numbers: the scale, and a streak that counts updates since the scale last changed.
Every rank sees the same overflows, so all hold the same state.
"""

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from distopt.base.checks import check_integer, check_real

Value = Any  # a Python number or bool, or a framework's scalar tensor
Where = Callable[[Value, Value, Value], Value]

# Within these, a scale and its reciprocal are normal numbers in float32.
_SMALLEST, _LARGEST = 2.0**-126, 2.0**126
_SKIPS_AT_A_FIXED_SCALE = 100


def _choose(condition: bool, chosen: Value, otherwise: Value) -> Value:
    return chosen if condition else otherwise


class ScalePolicy(ABC):
    initial: float
    is_dynamic: ClassVar[bool] = False
    skips_overflows: ClassVar[bool] = True

    @abstractmethod
    def advance(
        self, scale: Value, streak: Value, finite: Value, where: Where = _choose
    ) -> tuple[Value, Value]:
        """The state after an update whose gradients were `finite`, or not.

        A graph passes its framework's `where`.
        """

    @abstractmethod
    def is_exhausted(self, scale: Value, streak: Value) -> Value:
        """Whether an overflow in this state is an error, since skipping more would not help."""

    @abstractmethod
    def explain_exhaustion(self) -> str: ...

    @abstractmethod
    def as_argument(self) -> "LossScale | float | None":
        """What a user passes for this policy. Pickles hold that, since it is public."""


@dataclass(frozen=True)
class LossScale:
    """A dynamic scale: it halves on an overflow, and doubles after `growth_interval` updates.

    An update that overflows is skipped. One that overflows at `minimum` raises `DistoptError`.
    """

    initial: float = 2.0**15
    growth_interval: int = 2000
    minimum: float = 1.0

    def __post_init__(self) -> None:
        checked = {
            "initial": check_scale("initial", self.initial),
            "growth_interval": check_integer("growth_interval", self.growth_interval, 1, 2**31 - 1),
            "minimum": check_scale("minimum", self.minimum),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.initial < self.minimum:
            raise ValueError(
                f"initial ({self.initial}) must be at least minimum ({self.minimum}); raise the "
                "one or lower the other."
            )


@dataclass(frozen=True)
class DynamicScale(LossScale, ScalePolicy):
    """What a `LossScale` means. It is a class apart, so that its methods are not public."""

    is_dynamic: ClassVar[bool] = True

    def advance(
        self, scale: Value, streak: Value, finite: Value, where: Where = _choose
    ) -> tuple[Value, Value]:
        is_due = streak + 1 >= self.growth_interval
        grown = where(is_due & (scale <= _LARGEST / 2), scale * 2, scale)
        halved = where(scale / 2 > self.minimum, scale / 2, scale * 0 + self.minimum)
        restart = streak * 0
        return where(finite, grown, halved), where(
            finite, where(is_due, restart, streak + 1), restart
        )

    def is_exhausted(self, scale: Value, streak: Value) -> Value:
        return scale <= self.minimum

    def explain_exhaustion(self) -> str:
        return (
            f"The gradients are infinite or NaN even at the minimum loss scale, {self.minimum:g}, "
            "so scaling is not the cause. Look for a NaN in the loss or the data, or lower the "
            "learning rate."
        )

    def as_argument(self) -> LossScale:
        return LossScale(self.initial, self.growth_interval, self.minimum)


@dataclass(frozen=True)
class FixedScale(ScalePolicy):
    """What `loss_scale=<a number>` means. Its streak counts the updates skipped in a row."""

    initial: float

    def advance(
        self, scale: Value, streak: Value, finite: Value, where: Where = _choose
    ) -> tuple[Value, Value]:
        return scale, where(finite, streak * 0, streak + 1)

    def is_exhausted(self, scale: Value, streak: Value) -> Value:
        return streak + 1 >= _SKIPS_AT_A_FIXED_SCALE

    def explain_exhaustion(self) -> str:
        return (
            f"The gradients were infinite or NaN in {_SKIPS_AT_A_FIXED_SCALE} updates in a row, at "
            f"the fixed loss scale {self.initial:g}. Lower it, use loss_scale='dynamic', or look "
            "for a NaN in the loss or the data."
        )

    def as_argument(self) -> float | None:
        return self.initial if self.skips_overflows else None


@dataclass(frozen=True)
class NoScale(FixedScale):
    """Without `loss_scale=`, nothing looks for overflows, and every update counts as finite."""

    initial: float = 1.0
    skips_overflows: ClassVar[bool] = False

    def explain_exhaustion(self) -> str:
        return (
            f"The gradients were infinite or NaN in {_SKIPS_AT_A_FIXED_SCALE} updates in a row, at "
            "the fixed loss scale of the optimizer that made them. Lower that scale."
        )


def check_loss_scale(loss_scale: Any) -> ScalePolicy:
    if loss_scale is None:
        return NoScale()
    if isinstance(loss_scale, ScalePolicy):
        return loss_scale
    if isinstance(loss_scale, LossScale):
        return DynamicScale(loss_scale.initial, loss_scale.growth_interval, loss_scale.minimum)
    valid = "loss_scale must be 'dynamic', a LossScale, a number or None"
    if isinstance(loss_scale, str):
        if loss_scale != "dynamic":
            raise ValueError(f"{valid}, not {loss_scale!r}.")
        return DynamicScale()
    if isinstance(loss_scale, bool) or not isinstance(loss_scale, numbers.Real):
        raise TypeError(f"{valid}, not {loss_scale!r}.")
    return FixedScale(check_scale("loss_scale", loss_scale))


def check_scale(name: str, value: Any) -> float:
    scale = check_real(name, value)
    if not _SMALLEST <= scale <= _LARGEST:
        raise ValueError(f"{name} must be positive, from 2**-126 to 2**126, not {scale}.")
    return scale
