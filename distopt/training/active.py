"""Small collectives among the ranks that are training. They work while others are in `join()`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLGATHER, ALLREDUCE
from distopt.collectives.arguments import Max, ReduceOp, Sum
from distopt.world import objects
from distopt.world.lifecycle import current_place
from distopt.world.process_sets import ProcessSet, group_of

Table = NDArray[Any]
T = TypeVar("T")

_ALL_BITS = (1 << 64) - 1
_POLL_SECONDS = 0.001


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
        group = group_of(self.process_set)
        request = objects.gather_request(group, own, self.name)
        request.context, request.over_active = context, True
        group.engine.run(request)
        return self._by_rank(request)

    def try_gather_objects(self, own: T, patience: float | None = None) -> dict[int, T] | None:
        """For a place that the others may never reach.

        The answer is None as soon as some rank waits for another collective, or has left. It is
        None after `patience` seconds too, for ranks that wait by other means. The offer then stays
        open, so the last rank to come still hears from all.
        """
        group = group_of(self.process_set)
        engine, request = group.engine, objects.gather_request(group, own, self.name)
        request.yields = request.over_active = True
        try:
            if patience is None:
                engine.run(request)
            else:
                engine.submit(request)
                deadline = time.monotonic() + patience
                while not engine.poll(request):
                    if time.monotonic() > deadline:
                        return None
                    time.sleep(_POLL_SECONDS)
                engine.wait(request)
        except DistoptError:
            if engine.closed:
                return None
            raise
        return None if request.declined else self._by_rank(request)

    def _by_rank(self, request: _core.Request) -> dict[int, Any]:
        ranks = self.process_set.ranks
        return {ranks[position]: each for position, each in objects.gathered(request).items()}
