"""Combines the ranks' gradients.

Ranks trace their graphs separately, so what a rank sends never depends on which gradients it has:
a missing one travels as zeros, and a vector beside the gradients says which exist.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

import distopt
from distopt.collectives.arguments import Average, Max, Sum
from distopt.collectives.compression import NoCompression
from distopt.keras.frameworks.base import Framework, Tensor, Truth
from distopt.keras.settings import Settings
from distopt.keras.update.gradients import Gradient, are_finite, label_of, multiply
from distopt.world.queries import size

_NAME = "gradients"


def sparse() -> Any:
    return importlib.import_module("distopt.keras.update.sparse")


class Exchange:
    def __init__(self, framework: Framework, settings: Settings, purpose: str) -> None:
        self._framework = framework
        self._settings = settings
        self._purpose = purpose
        self._has_agreed = settings.sparse_as_dense or not framework.has_sparse_gradients
        self.sparse_positions: frozenset[int] = frozenset()

    def conform(self, gradients: Sequence[Gradient]) -> None:
        """Makes each gradient sparse on every rank, or on none."""
        if not self._has_agreed:
            self.sparse_positions, self._has_agreed = self._agree_on_sparse(gradients), True
        for gradient in gradients:
            if gradient.position in self.sparse_positions and not sparse().is_compiling():
                sparse().make_sparse(gradient, self._framework.dtype(gradient.variable))
            elif gradient.rows is not None:
                sparse().make_dense(gradient)

    def share_of(self, weight: Tensor) -> Tensor:
        """This rank's weight over the ranks' mean. It is exactly 1 where all are equal."""
        framework = self._framework
        [total] = framework.collectives.allreduce([weight], "batch sizes", Sum)
        return framework.where(total > 0, weight * size() / total, 1.0)

    def shrink(self, gradients: Sequence[Gradient], weight: Tensor) -> Tensor:
        """Divides weighted sums and their weight alike, so that float16 can hold what travels."""
        if weight is None or size() == 1 or self._settings.compression is NoCompression:
            return weight
        framework = self._framework
        [total] = framework.collectives.allreduce([weight], "batch sizes", Sum)
        factor = size() / framework.where(total > 0, total, 1.0)
        multiply(framework, gradients, factor)
        return weight * factor

    def run(
        self, gradients: Sequence[Gradient], weight: Tensor, checks_overflow: bool, note: str = ""
    ) -> tuple[Tensor, Truth]:
        """Returns the ranks' mean `weight`, and whether all local variables' gradients are finite.

        The ranks must agree on `note`, and on whether there is a weight.
        """
        framework, settings = self._framework, self._settings
        local = [gradient for gradient in gradients if gradient.is_local]
        finite = are_finite(framework, local) if checks_overflow else True
        if size() == 1:
            return weight, finite
        shared = [gradient for gradient in gradients if not gradient.is_local]
        extras = {"which gradients exist": self._flags([g.exists for g in shared])}
        if weight is not None:
            extras["weight"] = weight
        if local and checks_overflow:
            extras["overflows"] = 1 - framework.tensor(finite, "float32")
        context = f"{self._purpose}{note}"
        totals = self._reduce([g for g in shared if g.rows is None], extras, context)
        self._gather([g for g in shared if g.rows is not None], context)

        if unsure := [i for i, gradient in enumerate(shared) if gradient.exists is not True]:
            found = framework.truths(totals["which gradients exist"] > 0)
            for i in unsure:
                shared[i].exists = found[i]
        if settings.op is Average and settings.scale_local_gradients:
            multiply(framework, local, 1 / size())
        if weight is not None:
            weight = totals["weight"] / (1 if settings.op is Average else size())
        return weight, totals["overflows"] == 0 if "overflows" in totals else True

    def _flags(self, truths: list[Truth]) -> Tensor:
        framework = self._framework
        if all(isinstance(truth, bool) for truth in truths):
            return framework.tensor(np.array(truths, np.float32), "float32")
        return framework.stack([framework.tensor(truth, "float32") for truth in truths])

    def _reduce(
        self, dense: list[Gradient], extras: dict[str, Tensor], context: str
    ) -> dict[str, Tensor]:
        framework, compression = self._framework, self._settings.compression
        for gradient in dense:
            if gradient.values is None:
                variable = gradient.variable
                gradient.values = framework.zeros(variable.shape, framework.dtype(variable))
        packed = [compression.compress(gradient.values) for gradient in dense]
        factor = self._settings.gradient_predivide_factor
        results = framework.reduce_gradients(
            [*(sent for sent, _ in packed), *extras.values()],
            [gradient.variable for gradient in dense],
            _NAME,
            self._settings.op,
            1 / factor,
            factor,
            labels=[*(label_of(gradient.variable) for gradient in dense), *extras],
            context=context,
        )
        for gradient, result, (_, how) in zip(dense, results, packed, strict=False):
            gradient.values = compression.decompress(result, how)
        return dict(zip(extras, results[len(dense) :], strict=True))

    def _gather(self, gradients: list[Gradient], context: str) -> None:
        if gradients:
            if self._settings.op is Average:
                multiply(self._framework, gradients, 1 / size())
            sparse().gather(gradients, f"sparse {_NAME}", context)

    def _agree_on_sparse(self, gradients: Sequence[Gradient]) -> frozenset[int]:
        """Those that are sparse on some rank and dense on none. XLA takes dense ones only."""
        kinds = np.array(
            [0 if g.values is None else 1 + (g.rows is None) for g in gradients], np.int32
        )
        kinds = distopt.allreduce(kinds, name=f"kinds of {_NAME}", op=Max)
        if 1 not in kinds or sparse().is_compiling():
            return frozenset()
        return frozenset(g.position for g, kind in zip(gradients, kinds, strict=True) if kind == 1)
