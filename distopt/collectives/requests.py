"""Turns a framework's tensors into requests for the core, and its results back into tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from distopt import _core
from distopt.base.checks import check_real
from distopt.base.kinds import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER
from distopt.collectives import arguments
from distopt.collectives.arguments import ReduceOp, check_name
from distopt.collectives.calls import Call
from distopt.world.process_sets import ProcessSet, group_of, root_in

T = TypeVar("T")


class Requests(ABC, Generic[T]):
    """An adapter supplies the abstract methods, which are all that distopt does to a tensor."""

    plain_type: type | None = None  # all of whose instances are direct, and need no `note_write`

    @abstractmethod
    def dense(self, tensor: Any, in_place: bool) -> T:
        """The tensor itself if it is row-major on the CPU, else such a copy. Refuses the unfit."""

    @abstractmethod
    def export(self, tensors: list[T]) -> list[Any]:
        """Dense tensors, in a form that `_core.Request` accepts."""

    @abstractmethod
    def empty_like(self, dense: T) -> T: ...

    @abstractmethod
    def write_back(self, originals: list[T], dense: list[T]) -> list[T]:
        """Ends an in-place collective, and returns `originals`."""

    @abstractmethod
    def move_like(self, result: T, original: T) -> T:
        """The result, on the original's device."""

    @abstractmethod
    def from_bytes(self, data: NDArray[np.uint8], rows: int, like: T) -> T:
        """A tensor over `data`, with the dtype and the further dimensions of `like`."""

    @abstractmethod
    def from_counts(self, counts: list[int]) -> T: ...

    def is_direct(self, tensor: Any) -> bool:
        """Whether the tensor's memory alone holds its values, so that it needs no export."""
        return type(tensor) is self.plain_type

    def note_write(self, tensor: T) -> None:
        """Called once the core has written to a direct tensor."""

    def allreduce(
        self,
        tensors: list[T],
        in_place: bool,
        name: str | None,
        op: ReduceOp,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
        *,
        wire: str | None = None,
    ) -> Call[list[T]]:
        details = (op, *_check_factors(prescale, postscale))
        call = self._same_shape(ALLREDUCE, tensors, in_place, name, details, process_set)
        call.request.wire = wire
        return call

    def broadcast(
        self, tensors: list[T], in_place: bool, root: int, name: str | None, process_set: ProcessSet
    ) -> Call[list[T]]:
        details = (arguments.Sum, 1.0, 1.0, root_in(process_set, root))
        return self._same_shape(BROADCAST, tensors, in_place, name, details, process_set)

    def allgather(
        self, tensors: list[T], name: str | None, process_set: ProcessSet
    ) -> Call[list[tuple[T, list[int]]]]:
        return self._new_rows(ALLGATHER, tensors, name, (), process_set)

    def reducescatter(
        self,
        tensors: list[T],
        name: str | None,
        op: ReduceOp,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
        *,
        wire: str | None = None,
    ) -> Call[list[tuple[T, list[int]]]]:
        details = (op, *_check_factors(prescale, postscale))
        call = self._new_rows(REDUCESCATTER, tensors, name, details, process_set)
        call.request.wire = wire
        return call

    def alltoall(
        self, tensor: T, splits: Any, name: str | None, process_set: ProcessSet
    ) -> Call[list[tuple[T, list[int]]]]:
        call = self._new_rows(ALLTOALL, [tensor], name, (), process_set)
        if shape := np.shape(tensor):  # type: ignore[call-overload]  # the core refuses a scalar
            size = group_of(process_set).place.size
            call.request.splits = arguments.check_splits(splits, shape[0], size)
        return call

    def _same_shape(
        self,
        kind: int,
        tensors: list[T],
        in_place: bool,
        name: str | None,
        details: Sequence[Any],
        process_set: ProcessSet,
    ) -> Call[list[T]]:
        engine, name = group_of(process_set).engine, check_name(name)
        inputs = [self.dense(tensor, in_place) for tensor in tensors]
        if in_place:
            request = _core.Request(kind, self.export(inputs), None, name, *details)
            return Call(engine, kind, name, request, lambda: self.write_back(tensors, inputs))
        outputs = [self.empty_like(tensor) for tensor in inputs]
        request = _core.Request(kind, self.export(inputs), self.export(outputs), name, *details)
        return Call(
            engine, kind, name, request, lambda: list(map(self.move_like, outputs, tensors))
        )

    def _new_rows(
        self,
        kind: int,
        tensors: list[T],
        name: str | None,
        details: Sequence[Any],
        process_set: ProcessSet,
    ) -> Call[list[tuple[T, list[int]]]]:
        """Each result comes with its rows by rank."""
        group, name = group_of(process_set), check_name(name)
        inputs = [self.dense(tensor, False) for tensor in tensors]
        request = _core.Request(kind, self.export(inputs), None, name, *details)

        def finish() -> list[tuple[T, list[int]]]:
            results = []
            for (data, counts), dense, given in zip(
                request.results(), inputs, tensors, strict=True
            ):
                rows = counts[group.place.rank] if kind == REDUCESCATTER else sum(counts)
                results.append((self.move_like(self.from_bytes(data, rows, dense), given), counts))
            return results

        return Call(group.engine, kind, name, request, finish)


def _check_factors(prescale: Any, postscale: Any) -> tuple[float, float]:
    return check_real("prescale_factor", prescale), check_real("postscale_factor", postscale)
