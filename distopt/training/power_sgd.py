"""PowerSGD (Vogels et al., 2019): one step of power iteration for each gradient, seen as a matrix.

With M the gradient and its error, P = orthonormalise(mean M Q) and then Q = mean M'P give the
result PQ'. All matrices share two collectives. Both factors are stored transposed, as `left` and
`right`. A rank's next error is what P misses of its own M. The mean of those errors, which is all
that counts, is the paper's, and unlike the paper's they do not grow where ranks' data differ.
"""

import functools
import math
from collections.abc import Mapping

import numpy as np

from distopt import _core
from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Average
from distopt.collectives.compression import PowerSgd
from distopt.training.active import Table
from distopt.training.lossy import LossyReducer, Shapes
from distopt.training.memory import ERROR, Arrays
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet

_EXACT = "exact"  # how many updates were


class PowerSgdReducer(LossyReducer):
    def __init__(self, process_set: ProcessSet, settings: PowerSgd) -> None:
        super().__init__(process_set, [_EXACT, ERROR, "right"])
        self._rank, self._start = settings.rank, settings.start

    def blank_memory(self, shapes: Shapes) -> Arrays:
        arrays: Arrays = {_EXACT: np.zeros((), np.int32)}
        for position, shape in shapes.items():
            if form := matrix_form(shape, self._rank):
                arrays[f"{ERROR}_{position}"] = np.zeros(form, np.float32)
                arrays[f"right_{position}"] = np.zeros((self._rank, form[1]), np.float32)
        return arrays

    def _reduce(self, group: Group, gradients: Mapping[int, Table], factor: float) -> None:
        memory = self.memory
        memory.get(_EXACT, (), np.int32)
        if (exact := int(memory.arrays[_EXACT])) < self._start:
            memory.draft(_EXACT)[...] = exact + 1
            context = f"exact update {exact + 1} of {self._start}"
            return _mean(group, list(gradients.values()), "gradients", factor, context)

        whole, results, matrices, lefts, rights, positions = [], [], [], [], [], []
        for position, gradient in gradients.items():
            if (form := matrix_form(gradient.shape, self._rank)) is None:
                whole.append(gradient)
                continue
            error = memory.get(f"{ERROR}_{position}", form)
            results.append(gradient.reshape(form))
            matrices.append(memory.draft(f"{ERROR}_{position}"))
            lefts.append(np.empty((self._rank, form[0]), np.float32))
            rights.append(self._right(position, form[1]))
            positions.append(position)
            _core.project(matrices[-1], lefts[-1], rights[-1], results[-1], factor, error)
        # The factor changes nothing in what is orthonormalised next.
        context = f"factors that hash to {_core.fingerprint(rights):x}, as after one checkpoint"
        _mean(group, lefts + whole, "gradients' left factors", factor, context)

        nexts = list(map(np.empty_like, rights))
        for matrix, left, right in zip(matrices, lefts, nexts, strict=True):
            _core.orthonormalise(left)
            _core.project_back(matrix, left, right)
            _core.deflate(matrix, left, right)
        _mean(group, nexts, "gradients' right factors", 1.0, "")

        for position, result, left, old, new in zip(
            positions, results, lefts, rights, nexts, strict=True
        ):
            _core.expand(result, left, new)
            # Only their span counts. A direction that this gradient lacks would be lost for good.
            _core.orthonormalise(new)
            memory.draft(f"right_{position}")[...] = np.where(new.any(1, keepdims=True), new, old)

    def _right(self, position: int, columns: int) -> Table:
        right = self.memory.get(f"right_{position}", (self._rank, columns))
        if not right.any():  # this generator's numbers are the same in every NumPy
            right[...] = np.random.RandomState(position).uniform(-1, 1, right.shape)
        return right


@functools.cache
def matrix_form(shape: tuple[int, ...], rank: int) -> tuple[int, int] | None:
    """None if factors would not be smaller. Frameworks put a kernel's outputs first or last."""
    if len(shape) < 2 or not (size := math.prod(shape)):
        return None
    rows, columns = min((shape[0], size // shape[0]), (size // shape[-1], shape[-1]), key=sum)
    return (rows, columns) if (rows + columns) * rank < size else None


def _mean(group: Group, arrays: list[Table], name: str, factor: float, context: str) -> None:
    request = _core.Request(ALLREDUCE, list(arrays), None, name, Average, 1.0, factor)
    request.context, request.over_active = context, True
    group.engine.run(request)
