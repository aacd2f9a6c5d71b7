"""Small collectives among the ranks that are training. They work while others are in `join()`."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from distopt import _core
from distopt.collectives.arguments import ALLGATHER, ALLREDUCE, Max, ReduceOp, Sum
from distopt.world.lifecycle import current_place
from distopt.world.process_sets import ProcessSet, group_of

Table = NDArray[Any]
T = TypeVar("T")

_ALL_BITS = (1 << 64) - 1


@dataclass(frozen=True)
class ActiveRanks:
    """Every call is a collective called `name`, on whose `context` the ranks must agree."""

    process_set: ProcessSet
    name: str

    @property
    def own_rank(self) -> int:
        """In the whole job."""
        return current_place().rank

    def reduce(self, table: Table, op: ReduceOp, context: str) -> Table:
        """In place."""
        request = _core.Request(ALLREDUCE, [table], None, self.name, op)
        request.context = context
        group_of(self.process_set).engine.run(request)
        return table

    def are_alike(self, text: str) -> bool:
        """Whether it is the same on all ranks. No round is cheaper."""
        request = _core.Request(ALLREDUCE, [], None, self.name, Sum)
        request.context, request.tentative = text, True
        group_of(self.process_set).engine.run(request)
        return not request.declined

    def agree(self, fingerprints: Sequence[int | None], context: str) -> list[bool]:
        """Whether each is the same on all ranks, but for those that pass None."""
        words: list[int] = []
        for each in fingerprints:
            words += (0, 0) if each is None else (each, each ^ _ALL_BITS)
        greatest = self.reduce(np.array(words, np.uint64), Max, context).tolist()
        # Of two different numbers, the greater has the smaller complement.
        return [greatest[i] + greatest[i + 1] <= _ALL_BITS for i in range(0, len(words), 2)]

    def take_from(self, root_rank: int, array: Table, context: str) -> Table:
        """A broadcast, as a sum of bytes to which the other ranks add zeros."""
        result = np.zeros(array.shape, array.dtype)
        if self.own_rank == root_rank:
            result[...] = array
        self.reduce(result.reshape(-1).view(np.uint8), Sum, context)
        return result

    def gather(self, vectors: list[Table], context: str) -> list[list[Table]]:
        """For each vector, every rank's. Those of a rank in `join()` are empty."""
        request = _core.Request(ALLGATHER, list(vectors), None, self.name)
        request.context, request.over_active = context, True
        group_of(self.process_set).engine.run(request)
        return [
            np.split(data.view(vector.dtype), np.cumsum(lengths)[:-1])
            for vector, (data, lengths) in zip(vectors, request.results(), strict=True)
        ]

    def gather_objects(self, own: T, context: str) -> dict[int, T]:
        """By rank in the whole job."""
        [parts] = self.gather([np.frombuffer(pickle.dumps(own), np.uint8)], context)
        by_rank = zip(self.process_set.ranks, parts, strict=True)
        return {rank: pickle.loads(part.data) for rank, part in by_rank if len(part)}
