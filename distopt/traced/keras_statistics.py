"""Averages the moving statistics of batch normalizations over the ranks, as one tensor."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

from distopt.traced.checks import Variable

Tensor = Any
LABEL = "moving statistics"


class Operations(Protocol):
    def peek(self, variable: Variable) -> Tensor: ...

    def where(self, condition: Tensor, chosen: Any, otherwise: Any, /) -> Tensor: ...

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """One vector of all their elements, in at least float32."""

    def unpack(self, vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]: ...


class Mean:
    """A rank counts by its `weight`, and not at all where an empty batch has left it a NaN."""

    def __init__(
        self, ops: Operations, statistics: Sequence[Variable], weight: Tensor = None
    ) -> None:
        self._ops, self._statistics = ops, statistics
        self._own = list(map(ops.peek, statistics))
        self._values = values = ops.pack(self._own)
        is_finite = abs(values) < math.inf
        values = ops.where(is_finite, values, 0)
        shares = ops.where(is_finite, values * 0 + 1, 0)
        if weight is not None:
            [weight] = ops.unpack(ops.pack([weight]), [values[0]])
            values, shares = values * weight, shares * weight
        self.sent = ops.pack([values, shares])

    def assign(self, reduced: Tensor) -> None:
        """Takes the sum or the mean of what the ranks have `sent`."""
        ops, length = self._ops, self._values.shape[0]
        values, shares = reduced[:length], reduced[length:]
        means = ops.unpack(ops.where(shares > 0, values / shares, self._values), self._own)
        for variable, mean in zip(self._statistics, means, strict=True):
            variable.assign(mean)
