"""The ranks that train together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distopt.collectives.arguments import Max, ReduceOp
from distopt.keras.frameworks.base import Framework, Tensor, Truth, Variable, widened
from distopt.traced.graph_calls import ranks_together
from distopt.traced.keras_variables import is_own_seed
from distopt.traced.naming import label_of
from distopt.training import merging
from distopt.training.buckets import fill
from distopt.world.process_sets import ProcessSet
from distopt.world.queries import rank

# Variables travel in groups of about this many elements, which bounds the memory for copies.
_GROUP_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Ranks:
    """A rank outside the process set trains alone."""

    framework: Framework
    process_set: ProcessSet

    def size(self) -> int:
        return ranks_together(self.process_set)

    def first(self) -> int:
        return int(self.process_set.ranks[0])

    def is_first(self) -> bool:
        return rank() == self.first()

    def allreduce(self, tensor: Tensor, name: str, op: ReduceOp) -> Tensor:
        if self.size() == 1:
            return tensor
        collectives = self.framework.collectives
        return collectives.allreduce([tensor], name, op, process_set=self.process_set)[0]

    def average(self, variables: Sequence[Variable], weight: float) -> None:
        """Eagerly. This rank's values count so much."""
        framework = self.framework
        for group in _groups(variables):
            dtypes = list(map(framework.dtype, group))
            values = map(framework.tensor, map(framework.peek, group), map(widened, dtypes))
            arrays = [np.array(framework.to_array(each), order="C") for each in values]
            differed = merging.average(arrays, weight, self.process_set)
            for i in np.flatnonzero(differed):
                group[i].assign(framework.tensor(arrays[i], dtypes[i]))

    def broadcast(
        self,
        variables: Sequence[Variable],
        name: str,
        compare: bool = False,
        root_rank: int | None = None,
    ) -> Truth:
        """From the first rank by default. With `compare`, returns whether any values differed."""
        framework, root = self.framework, self.first() if root_rank is None else root_rank
        changes = [framework.zeros((), "int32")]
        for group in _groups(variables):
            own = [framework.peek(variable) for variable in group]
            labels, context = map(label_of, group), f"{len(variables)} variables"
            roots = framework.collectives.broadcast(
                own, root, name, self.process_set, labels=labels, context=context
            )
            for variable, old, new in zip(group, own, roots, strict=True):
                if rank() != root and not is_own_seed(framework.inner(variable)):
                    if compare:
                        changes.append(framework.tensor(framework.any(old != new), "int32"))
                    variable.assign(new)
        return compare and self.allreduce(framework.max(framework.stack(changes)), name, Max) > 0


def _groups(variables: Sequence[Variable]) -> list[list[Variable]]:
    """At least one, so that ranks which differ in their lists still meet."""
    buckets = fill(((None, math.prod(each.shape)) for each in variables), _GROUP_ELEMENTS)
    return [[variables[position] for position in bucket] for bucket in buckets] or [[]]
