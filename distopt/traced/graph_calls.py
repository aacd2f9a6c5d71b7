"""A collective without its tensors, in a form that a traced graph can hold."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from distopt import _core
from distopt.base.checks import check_real
from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLGATHER, BROADCAST
from distopt.collectives import arguments
from distopt.collectives.arguments import ReduceOp, check_name
from distopt.collectives.compression import (
    Compressor,
    NoCompression,
    check_compression,
    run_compressed,
    wire_of,
)
from distopt.collectives.requests import Requests
from distopt.traced.checks import Probe
from distopt.traced.naming import members_of
from distopt.traced.routines import Routine, routine_named
from distopt.training.active import ActiveRanks
from distopt.world import lifecycle
from distopt.world.process_sets import ProcessSet, global_process_set, is_member, root_in

T = TypeVar("T")

XLA_TARGET = "distopt_exchange"
_WEIGHTS = "batch sizes"  # as in csrc/bindings/graphs.cpp
_FAILURE, _QUESTION, _ROUTINE = -1, -2, -3  # kinds of CallHeader in csrc/bindings/graphs.cpp


@dataclass(frozen=True)
class GraphCall:
    """Made by `reduction`, `broadcast` or `move`, which check their arguments.

    A rank outside the process set may trace a call, as in a branch that it never takes.
    """

    kind: int
    name: str
    op: ReduceOp = arguments.Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0  # a position in the process set
    context: str = ""
    labels: tuple[str, ...] = ()
    process_set: ProcessSet = global_process_set
    wire: str | None = None
    over_active: bool = False  # ranks in join() neither count in an average nor stop an allgather
    # So many of the first tensors count by the rank's weight. That is a float32 scalar after all
    # that are sent, and becomes the ranks' mean weight.
    weighted_tensors: int | None = None
    # The last tensor, an int32 zero, is not sent. It becomes the number of ranks not in join().
    counts_active: bool = False
    probe: Probe | None = None  # the replica's check, which an allreduce can carry

    def encode(self) -> NDArray[np.uint8]:
        how = (self.op, self.prescale, self.postscale, self.root, self.context, self.labels)
        who = (members_of(self.process_set), self.wire or "", self.over_active, self.counts_active)
        written = _core.write_call(
            self.kind, self.name, *how, *who, self.probe is not None, self.weighted_tensors
        )
        return np.frombuffer(written, np.uint8)

    def run(
        self,
        requests: Requests[T],
        tensors: list[T],
        in_place: bool = False,
        originals: Sequence[Any] = (),
        watched: Sequence[Any] = (),
    ) -> list[T]:
        """Runs an allreduce or a broadcast at once, on tensors that hold their values.

        If those are borrowed from another framework, the probe reads its `originals`. One that is
        compiled is given the values of its operands, as `watched`.
        """
        if self.kind == _FAILURE:
            raise DistoptError(self.context)
        if self.kind == _ROUTINE:
            copies: list[Any] = [np.array(each, order="C") for each in tensors]
            routine_named(self.name).rewrite(copies)
            return copies
        has_verdict = bool(self.probe and self.probe.is_compiled)
        tensors, verdict = (tensors[:-1], list[Any](tensors[-1:])) if has_verdict else (tensors, [])
        count = len(tensors) - self.counts_active - (self.weighted_tensors is not None)
        sent, answers = tensors[:count], list[Any](tensors[count:])
        sums = self.probe.begin(originals or sent, watched) if self.probe else None
        weight = None if self.weighted_tensors is None else float(answers[0])
        results, request = self._send(requests, sent, in_place, sums, weight)
        if weight is not None and request.declined:
            ranks = ActiveRanks(self.process_set, _WEIGHTS)
            total, active = ranks.reduce(np.array([weight, 1.0]), arguments.Sum, "").tolist()
            share, answers[0] = total and weight * active / total, answers[0] * 0 + total / active
            scaled = [_scaled(each, share, in_place) for each in sent[: self.weighted_tensors]]
            results, request = self._send(
                requests, scaled + sent[self.weighted_tensors :], in_place, sums
            )
        if self.probe and self.probe.end(request.sums, self.size - request.joined, watched):
            verdict[0] = verdict[0] + 1
        if self.counts_active:
            answers[-1] = answers[-1] + (self.size - request.joined)
        return results + answers + verdict

    def _send(
        self,
        requests: Requests[T],
        sent: list[T],
        in_place: bool,
        sums: Sequence[float] | None,
        weight: float | None = None,
    ) -> tuple[list[T], _core.Request]:
        """With a `weight`, it is declined unless all ranks have the same, as in graphs.cpp."""
        where = self.process_set
        if self.kind == BROADCAST:
            call = requests.broadcast(sent, in_place, where.ranks[self.root], self.name, where)
        else:
            how = (self.op, self.prescale, self.postscale)
            call = requests.allreduce(sent, in_place, self.name, *how, where)
        request = call.request
        request.context, request.labels = self.context, self.labels
        request.wire, request.over_active = self.wire, self.over_active
        if sums:
            request.sums = sums
        if weight is not None:
            request.context += _core.describe_weight(weight)
            request.tentative = True
        return call.run(), request

    @property
    def size(self) -> int:
        return len(self.process_set.ranks)

    @property
    def rank(self) -> int:
        """This rank's position in the set. One that has none never runs what it traces."""
        return self.process_set.rank() if self.process_set.included() else 0

    def plain(self, kind: int, name: str, **fields: Any) -> "GraphCall":
        """Another call among the same ranks."""
        ranks: dict[str, Any] = {"process_set": self.process_set, "over_active": self.over_active}
        return GraphCall(kind, name, **ranks, **fields)

    def compressed(
        self,
        compression: Compressor,
        tensors: Sequence[T],
        collective: Callable[["GraphCall", list[T]], list[T]],
    ) -> list[T]:
        """Leaves the compression to the core, where that can do it."""
        wire = None if self.kind == ALLGATHER else wire_of(compression, self.op)
        if wire or compression is NoCompression:
            return collective(dataclasses.replace(self, wire=wire), list(tensors))
        check_compression(compression)
        return run_compressed(compression, tensors, lambda sent: collective(self, sent))


def move(
    kind: int,
    name: Any,
    labels: Any = (),
    context: str = "",
    process_set: ProcessSet = global_process_set,
    **how: Any,
) -> GraphCall:
    is_member(process_set)  # fails before init(), while the traceback still helps
    words: dict[str, Any] = {
        "context": check_name(context),
        "labels": tuple(map(check_name, labels)),
    }
    return GraphCall(kind, check_name(name), process_set=process_set, **words, **how)


def reduction(
    kind: int, name: Any, op: Any, prescale: Any = 1.0, postscale: Any = 1.0, **details: Any
) -> GraphCall:
    """`details` are further fields of a `GraphCall`."""
    return move(
        kind,
        name,
        op=arguments.check_op(op),
        prescale=_check_factor("prescale_factor", prescale),
        postscale=_check_factor("postscale_factor", postscale),
        **details,
    )


def broadcast(
    root_rank: Any, name: Any, process_set: ProcessSet = global_process_set, **details: Any
) -> GraphCall:
    root = root_in(process_set, root_rank)
    return move(BROADCAST, name, process_set=process_set, root=root, **details)


def failure(message: str) -> GraphCall:
    """No collective, but an error that a compiled graph can raise."""
    return GraphCall(_FAILURE, "", context=check_name(message))


def question(name: str, process_set_id: int = 0) -> GraphCall:
    """No collective, but turns an int32 scalar into `answer(name, process_set_id)` as it runs."""
    return GraphCall(_QUESTION, name, root=process_set_id)


def routine(python: Routine) -> GraphCall:
    """No collective of its own, but lets Python rewrite the tensors as it runs."""
    return GraphCall(_ROUTINE, python.name)


def ranks_together(process_set: ProcessSet) -> int:
    """How many ranks this one trains with. Outside the set it is alone, as is a newcomer."""
    is_with_others = is_member(process_set) and not lifecycle.is_newcomer()
    return (process_set.size() or 1) if is_with_others else 1


def _scaled(tensor: Any, share: float, in_place: bool) -> Any:
    """A mean over no items may be NaN."""
    scaled = tensor if in_place else copy.deepcopy(tensor)
    if share:
        scaled *= share
    else:
        scaled[...] = 0
    return scaled


def _check_factor(argument: str, value: Any) -> float:
    factor = check_real(argument, value)
    if not math.isfinite(factor):
        raise ValueError(f"{argument} must be finite, not {factor}.")
    return factor
