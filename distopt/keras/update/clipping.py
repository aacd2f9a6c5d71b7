"""What a `Clip` works on in Keras."""

import math
from collections.abc import Callable, Sequence

from distopt.collectives.arguments import Max, Sum
from distopt.keras.frameworks.base import Tensor, widened
from distopt.keras.update.exchange import sparse
from distopt.keras.update.gradients import Gradient, multiply
from distopt.keras.update.ranks import Ranks
from distopt.training import clipping


class Gradients(clipping.Gradients):
    """Norms cover the local variables of every rank, so all ranks scale the shared ones alike."""

    def __init__(self, ranks: Ranks, gradients: Sequence[Gradient]) -> None:
        self._ranks, self._framework = ranks, ranks.framework
        self._has_local = ranks.size() > 1 and any(gradient.is_local for gradient in gradients)
        self._all = [g for g in gradients if g.exists is not False and 0 not in g.variable.shape]
        for gradient in self._all:
            if gradient.rows is not None:
                sparse().merge_repeated_rows(gradient)
        self.first_norm: Tensor = None

    def norm(self, norm_type: float = 2.0) -> Tensor:
        framework, is_maximum = self._framework, norm_type == math.inf
        dtype = "float64" if "float64" in map(self._dtype, self._all) else "float32"
        combine = framework.max if is_maximum else framework.sum

        def total(is_local: bool) -> Tensor:
            parts = [framework.zeros((), dtype)]
            for gradient in self._all:
                if gradient.is_local == is_local:
                    powers = self._powers(gradient.values, 1 if is_maximum else norm_type)
                    parts.append(framework.tensor(combine(powers), dtype))
            return combine(framework.stack(parts))

        result = total(is_local=False)
        if self._has_local:
            op = Max if is_maximum else Sum
            local = self._ranks.allreduce(total(is_local=True), "local norms", op)
            result = combine(framework.stack([result, local]))
        result = result if is_maximum else result ** (1 / norm_type)
        self.first_norm = result if self.first_norm is None else self.first_norm
        return result

    def scale(self, factor: Tensor | float) -> None:
        multiply(self._framework, self._all, factor)

    def clamp(self, limit: float) -> None:
        self.map(lambda values: self._framework.clamp(values, limit))

    def unit_norms(self) -> list[tuple[Tensor, Tensor]]:
        return [
            (self._unit_norms(self._framework.peek(g.variable)), self._unit_norms(g.values))
            for g in self._all
        ]

    def scale_units(self, factors: Sequence[Tensor]) -> None:
        for gradient, factor in zip(self._all, factors, strict=True):
            multiply(self._framework, [gradient], factor)

    def map(self, function: Callable[[Tensor], Tensor]) -> None:
        for gradient in self._all:
            result = function(gradient.values)
            gradient.values = self._framework.tensor(result, self._dtype(gradient))

    def maximum(self, values: Tensor, least: Tensor | float) -> Tensor:
        return self._framework.maximum(values, least)

    def where(self, condition: Tensor, values: Tensor, otherwise: float) -> Tensor:
        return self._framework.where(condition, values, otherwise)

    def _dtype(self, gradient: Gradient) -> str:
        return self._framework.dtype(gradient.values)

    def _powers(self, values: Tensor, power: float) -> Tensor:
        framework = self._framework
        sizes = framework.abs(framework.tensor(values, widened(framework.dtype(values))))
        return sizes if power == 1 else sizes * sizes if power == 2 else sizes**power

    def _unit_norms(self, values: Tensor) -> Tensor:
        axes = list(range(len(values.shape) - 1)) or None
        return self._framework.sum(self._powers(values, 2), axes) ** 0.5
