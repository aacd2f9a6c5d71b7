"""How an optimizer's gradients are combined, and the requests that do it.

All of them work while some ranks are in `join()`, and then count the active ranks only.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from distopt import _core
from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Average, ReduceOp
from distopt.collectives.compression import Compressor, NoCompression
from distopt.torch import distributed
from distopt.torch.memory import export
from distopt.training.active import ActiveRanks
from distopt.training.reducers import Reducer, reducer_for
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, global_process_set, group_of, inner_set

NAME = "gradients"


class Terms(NamedTuple):
    """How a rank's gradients count. Weighted ones are divided by the ranks' total weight."""

    weight: float = 1.0
    multiplier: float | None = None  # set for weighted passes, which are divided by it too


@dataclass(frozen=True)
class Rule:
    op: ReduceOp
    predivide: float = 1.0
    compression: Compressor = NoCompression
    sparse_as_dense: bool = False
    process_set: ProcessSet = global_process_set
    is_member: bool = True  # whether this rank is in the process set
    is_local: bool = False  # whether the gradients stay on this rank all the same

    @property
    def group(self) -> Group:
        return group_of(self.process_set)

    @property
    def everyone(self) -> ProcessSet:
        """The ranks that start from one replica. Under DiLoCo, fewer exchange gradients."""
        return global_process_set if self.process_set is inner_set else self.process_set

    @property
    def is_alone(self) -> bool:
        return self.is_local or not self.is_member or self.process_set.size() == 1

    @property
    def has_peers(self) -> bool:
        """As a worker of DiLoCo has, even if it `is_alone`."""
        return self.is_member and self.everyone.size() > 1

    @property
    def can_repeat(self) -> bool:
        """Whether a gradient that is already reduced may go through the exchange again."""
        return self.op is Average or self.is_local

    @functools.cached_property
    def reducer(self) -> Reducer:
        return reducer_for(self.compression, self.op)

    def uses_torch_distributed(self, tensors: Sequence[Tensor]) -> bool:
        return distributed.uses_torch_distributed(tensors, self.process_set)

    def request(
        self, tensors: Sequence[Tensor | None], name: str, terms: Terms, by_torch: bool
    ) -> _core.Request:
        """An allreduce in place. Its sums start with the weight."""
        scales = 1 / self.predivide, self.predivide / (terms.multiplier or 1)
        request: _core.Request
        if by_torch:
            request = distributed.Transfer(ALLREDUCE, tensors, None, name, self.op, *scales)
        else:
            request = _core.Request(ALLREDUCE, export(tensors), None, name, self.op, *scales)
        request.weighted, request.over_active = terms.multiplier is not None, True
        request.wire = self.reducer.wire
        return request

    def runner_of(self, request: _core.Request) -> Any:
        return distributed.runner_of(request, self.process_set)

    @property
    def ranks(self) -> ActiveRanks:
        return ActiveRanks(self.process_set, NAME)
