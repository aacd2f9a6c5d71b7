"""How an optimizer's gradients are combined, and the requests that do it.

All of them work while some ranks are in `join()`, and then count the active ranks only.
"""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from distopt import _core
from distopt.collectives.arguments import ALLGATHER, ALLREDUCE, Adasum, Average, Max, ReduceOp
from distopt.collectives.compression import Compressor, NoCompression, wire_of
from distopt.torch import distributed
from distopt.torch.memory import export
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, group_of

NAME = "gradients"
Table = NDArray[Any]
T = TypeVar("T")


class Terms(NamedTuple):
    """How a rank's gradients count. Weighted ones are divided by the ranks' total weight."""

    weight: float = 1.0
    multiplier: float | None = None  # set for weighted passes, which are divided by it too


@dataclass(frozen=True)
class Rule:
    op: ReduceOp
    predivide: float
    compression: Compressor
    sparse_as_dense: bool
    process_set: ProcessSet
    is_member: bool  # whether this rank is in the process set
    is_local: bool = False  # whether the gradients stay on this rank all the same

    @property
    def group(self) -> Group:
        return group_of(self.process_set)

    @property
    def is_alone(self) -> bool:
        return self.is_local or not self.is_member or self.group.place.size == 1

    @property
    def can_repeat(self) -> bool:
        """Whether a gradient that is already reduced may go through the exchange again."""
        return self.op is Average or self.is_local

    @property
    def wire(self) -> str | None:
        """The type that the transport converts to, in place of the compressor."""
        return None if self.op is Adasum else wire_of(self.compression)

    @property
    def compressor(self) -> Compressor:
        """What has to be called on each gradient."""
        return NoCompression if self.wire else self.compression

    def is_carried(self, tensors: Sequence[Tensor]) -> bool:
        """Whether they travel by torch.distributed."""
        return distributed.any_carried(tensors, self.process_set)

    def request(
        self, tensors: Sequence[Tensor | None], name: str, terms: Terms, is_carried: bool
    ) -> _core.Request:
        """An allreduce in place. Its tally starts with the weight."""
        scales = 1 / self.predivide, self.predivide / (terms.multiplier or 1)
        request: _core.Request
        if is_carried:
            request = distributed.Transfer(ALLREDUCE, tensors, None, name, self.op, *scales)
        else:
            request = _core.Request(ALLREDUCE, export(tensors), None, name, self.op, *scales)
        request.weighted, request.over_active = terms.multiplier is not None, True
        request.wire = self.wire
        return request

    def runner_of(self, request: _core.Request) -> Any:
        return distributed.runner_of(request, self.process_set)

    def greatest(self, table: Table, context: str) -> Table:
        """Overwrites each entry with the greatest that any rank has."""
        self.group.engine.run(request_for_greatest(table, context))
        return table

    def gather(self, vectors: list[Table], context: str) -> list[list[Table]]:
        """For each vector, every rank's. Those of a rank in `join()` are empty."""
        request = _core.Request(ALLGATHER, list(vectors), None, NAME)
        request.context, request.over_active = context, True
        self.group.engine.run(request)
        return [
            np.split(data.view(vector.dtype), np.cumsum(lengths)[:-1])
            for vector, (data, lengths) in zip(vectors, request.results(), strict=True)
        ]

    def gather_objects(self, own: T, context: str) -> list[T]:
        """Those of the active ranks."""
        [by_rank] = self.gather([np.frombuffer(pickle.dumps(own), np.uint8)], context)
        return [pickle.loads(each.data) for each in by_rank if len(each)]


def request_for_greatest(table: Table, context: str) -> _core.Request:
    request = _core.Request(ALLREDUCE, [table], None, NAME, Max)
    request.context = context
    return request
