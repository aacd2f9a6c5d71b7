"""A collective without its tensors, in a form that a traced graph can hold."""

import functools
import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from distopt import _core
from distopt.collectives import arguments
from distopt.collectives.arguments import ReduceOp, check_name
from distopt.collectives.requests import Requests
from distopt.errors import DistoptError
from distopt.log import logger
from distopt.world.process_sets import global_process_set, group_of

T = TypeVar("T")

XLA_TARGET = "distopt_exchange"
_FAILURE = -1  # kFailure in csrc/bindings/graphs.cpp


@dataclass(frozen=True)
class GraphCall:
    """Made by `reduction`, `broadcast` or `move`, which check their arguments."""

    kind: int
    name: str
    op: ReduceOp = arguments.Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0
    context: str = ""
    labels: tuple[str, ...] = ()

    def encode(self) -> NDArray[np.uint8]:
        how = (self.op, self.prescale, self.postscale, self.root)
        call = _core.write_call(self.kind, self.name, *how, self.context, self.labels)
        return np.frombuffer(call, np.uint8)

    def run(self, requests: Requests[T], tensors: list[T]) -> list[T]:
        """Runs an allreduce or a broadcast at once, on tensors that hold their values."""
        if self.kind == _FAILURE:
            raise DistoptError(self.context)
        where = global_process_set
        if self.kind == arguments.BROADCAST:
            call = requests.broadcast(tensors, False, self.root, self.name, where)
        else:
            how = (self.op, self.prescale, self.postscale)
            call = requests.allreduce(tensors, False, self.name, *how, where)
        call.request.context, call.request.labels = self.context, self.labels
        return call.run()


def move(kind: int, name: Any, labels: Any = (), context: str = "", **how: Any) -> GraphCall:
    group_of(global_process_set)  # fails before init(), while the traceback still helps
    labels = tuple(map(check_name, labels))
    return GraphCall(kind, check_name(name), context=check_name(context), labels=labels, **how)


def reduction(
    kind: int,
    name: Any,
    op: Any,
    prescale: Any,
    postscale: Any,
    labels: Any = (),
    context: str = "",
) -> GraphCall:
    return move(
        kind,
        name,
        labels,
        context,
        op=arguments.check_op(op),
        prescale=_check_factor("prescale_factor", prescale),
        postscale=_check_factor("postscale_factor", postscale),
    )


def broadcast(root_rank: Any, name: Any, labels: Any = (), context: str = "") -> GraphCall:
    root = arguments.check_integer("root_rank", root_rank, 0, global_process_set.size() - 1)
    return move(arguments.BROADCAST, name, labels, context, root=root)


def failure(message: str) -> GraphCall:
    """No collective, but an error that a compiled graph can raise."""
    return GraphCall(_FAILURE, "", context=check_name(message))


def _check_factor(argument: str, value: Any) -> float:
    factor = arguments.check_real(argument, value)
    if not math.isfinite(factor):
        raise ValueError(f"{argument} must be finite, not {factor}.")
    return factor


@functools.cache
def log_staging(framework: str) -> None:
    if global_process_set.rank() == 0:
        logger.warning("%s's GPU tensors are exchanged through the host's memory.", framework)
