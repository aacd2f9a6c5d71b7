"""Reducers that send less than the gradients, and feed back what their results have lacked.

They work on float32 arrays on the host. Whatever an adapter cannot give them, it reduces exactly.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from distopt import _core
from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Average
from distopt.training.active import Table
from distopt.training.memory import ROUNDED, Arrays, Memory
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, group_of

Shapes = Mapping[int, tuple[int, ...]]


class LossyReducer(ABC):
    def __init__(self, process_set: ProcessSet, kinds: Sequence[str]) -> None:
        self.memory, self._process_set = Memory(kinds), process_set

    def reduce(self, gradients: Mapping[int, Table], factor: float, scale: float = 1.0) -> None:
        """Makes each the active ranks' mean times `factor`, in place, and drafts the memory.

        All ranks pass the same positions and numbers. The results carry a loss `scale`, and the
        memory does not. An overflow leaves no draft.
        """
        group = group_of(self._process_set)
        if group.place.size > 1:
            self._reduce(group, gradients, factor / scale)
        if (rest := scale if group.place.size > 1 else factor) != 1:
            for gradient in gradients.values():
                gradient *= rest
        if not all(map(math.isfinite, _core.norms(list(gradients.values()), math.inf))):
            self.memory.drop_drafts()

    def reduce_once(
        self, gradients: Mapping[int, Table], scale: float, counts: bool = True
    ) -> None:
        """For an adapter that reduces once for each update."""
        try:
            self.reduce(gradients, 1.0, scale)
            if counts:
                self.memory.commit()
        finally:
            self.memory.drop_drafts()

    @abstractmethod
    def blank_memory(self, shapes: Shapes) -> Arrays:
        """All arrays that it will keep, for a state whose structure is fixed."""

    @abstractmethod
    def _reduce(self, group: Group, gradients: Mapping[int, Table], factor: float) -> None: ...


class Int8Reducer(LossyReducer):
    """csrc/collectives/quantised.cpp has the algorithm."""

    def __init__(self, process_set: ProcessSet) -> None:
        super().__init__(process_set, [ROUNDED])

    def blank_memory(self, shapes: Shapes) -> Arrays:
        return {f"{ROUNDED}_{i}": np.zeros(shape, np.float32) for i, shape in shapes.items()}

    def _reduce(self, group: Group, gradients: Mapping[int, Table], factor: float) -> None:
        named = {f"{ROUNDED}_{position}": each for position, each in gradients.items()}
        residuals = [self.memory.get(name, each.shape) for name, each in named.items()]
        drafts = list(map(self.memory.draft, named)) if group.engine.is_sender else residuals
        request = quantised_mean(list(named.values()), residuals, drafts, "gradients", factor)
        group.engine.run(request)
        if request.joined:  # the core has then reduced exactly
            self.memory.drop_drafts()


def quantised_mean(
    values: list[Table], residuals: list[Table], drafts: list[Table], name: str, factor: float
) -> _core.Request:
    inputs, outputs = [*values, *residuals], [*values, *drafts]
    request = _core.Request(
        ALLREDUCE, list(inputs), list(outputs), f"{name} in int8", Average, 1.0, factor
    )
    request.quantised = request.over_active = True
    return request
