"""Rules that limit a gradient. They are the same in every framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from distopt.base.checks import check_real

Tensor = Any  # the framework's own; in a graph it has no value yet, so never branch on one


class Gradients(ABC):
    """One update's gradients, reduced over the ranks and unscaled, as a clip sees them.

    Norms are in float32 or better. They cover the whole gradient even where each rank holds only a
    shard of it, so all ranks must ask for the same ones.
    """

    #: What the framework's own clipping adds to a norm before it divides, for equal results.
    norm_epsilon: ClassVar[float] = 0.0

    @abstractmethod
    def norm(self, norm_type: float = 2.0) -> Tensor:
        """The norm of all gradients, as if they were one vector."""

    @abstractmethod
    def scale(self, factor: Tensor | float) -> None:
        """Multiplies every gradient by one number."""

    @abstractmethod
    def clamp(self, limit: float) -> None:
        """Limits every element to the range from `-limit` to `limit`."""

    @abstractmethod
    def unit_norms(self) -> list[tuple[Tensor, Tensor]]:
        """For each tensor, the 2-norms of its output units: those of the weight and the gradient.

        A tensor of fewer than two dimensions is one unit. Otherwise units run along the first axis
        in PyTorch, and along the last in Keras.
        """

    @abstractmethod
    def scale_units(self, factors: Sequence[Tensor]) -> None:
        """Multiplies each unit by its factor. `factors` is laid out like `unit_norms()`."""

    def scale_units_by(self, factors_for: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`scale_units`, by a function of the weights' and the gradients' `unit_norms`.

        The function must work element by element, because it may be given many tensors' at once.
        """
        self.scale_units([factors_for(*pair) for pair in self.unit_norms()])

    @abstractmethod
    def map(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replaces each gradient by `function` of it.

        The function must work element by element, because it may be given a flat shard.
        """

    @abstractmethod
    def maximum(self, values: Tensor, least: Tensor | float) -> Tensor:
        """The framework's elementwise maximum, which keeps NaN."""

    @abstractmethod
    def where(self, condition: Tensor, values: Tensor, otherwise: float) -> Tensor:
        """The framework's elementwise choice."""


class Clip(ABC):
    """What `clip=` takes. It runs once per update, on the whole batch's gradient.

    >>> class Normalize(Clip):
    ...     def apply(self, gradients):
    ...         gradients.scale(1 / gradients.maximum(gradients.norm(), 1e-12))
    """

    @abstractmethod
    def apply(self, gradients: Gradients) -> None:
        """Changes the gradients, through the methods of `gradients`."""


@dataclass(frozen=True)
class NoClip(Clip):
    def apply(self, gradients: Gradients) -> None:
        pass


@dataclass(frozen=True)
class ClipNorm(Clip):
    """Scales all gradients down together, so that their norm is at most `max_norm`.

    `norm_type` is any positive p, or `math.inf`. With `max_norm=math.inf` it only measures.
    """

    max_norm: float
    norm_type: float = 2.0

    def __post_init__(self) -> None:
        _keep_positive(self, "max_norm", may_be_infinite=True)
        _keep_positive(self, "norm_type", may_be_infinite=True)

    def apply(self, gradients: Gradients) -> None:
        norm = gradients.norm(self.norm_type) + gradients.norm_epsilon
        if self.max_norm < math.inf:
            gradients.scale(gradients.where(~(norm <= self.max_norm), self.max_norm / norm, 1.0))


@dataclass(frozen=True)
class ClipValue(Clip):
    """Limits every element to the range from `-limit` to `limit`."""

    limit: float

    def __post_init__(self) -> None:
        _keep_positive(self, "limit", may_be_infinite=True)

    def apply(self, gradients: Gradients) -> None:
        gradients.clamp(self.limit)


@dataclass(frozen=True)
class ClipAdaptive(Clip):
    """Limits each output unit's gradient norm to `factor * max(its weight norm, eps)`.

    This is the adaptive gradient clipping of Brock et al. (2021).
    """

    factor: float = 0.01
    eps: float = 1e-3

    def __post_init__(self) -> None:
        _keep_positive(self, "factor", may_be_infinite=False)
        _keep_positive(self, "eps", may_be_infinite=False, may_be_zero=True)

    def apply(self, gradients: Gradients) -> None:
        def factors_for(weight_norms: Tensor, norms: Tensor) -> Tensor:
            limits = self.factor * gradients.maximum(weight_norms, self.eps)
            return gradients.where(norms > limits, limits / gradients.maximum(norms, 1e-6), 1.0)

        gradients.scale_units_by(factors_for)


def check_clip(clip: Any) -> Clip:
    if clip is None:
        return NoClip()
    if not isinstance(clip, Clip):
        raise TypeError(
            f"clip must be a Clip, such as ClipNorm(1.0) or ClipValue(0.5), not {clip!r}."
        )
    return clip


def _keep_positive(clip: Clip, name: str, may_be_infinite: bool, may_be_zero: bool = False) -> None:
    value = check_real(name, getattr(clip, name))
    is_positive = value >= 0 if may_be_zero else value > 0
    if not is_positive or (value == math.inf and not may_be_infinite):
        valid = "zero or more" if may_be_zero else "positive"
        finite = "" if may_be_infinite else " and finite"
        raise ValueError(f"{name} must be {valid}{finite}, not {value}.")
    object.__setattr__(clip, name, value)
