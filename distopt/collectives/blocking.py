"""The collectives that return their results."""

from collections.abc import Callable, Sequence
from typing import Any, Generic

from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Average, ReduceOp, check_list, check_op
from distopt.collectives.calls import free_name
from distopt.collectives.compression import (
    Compressor,
    NoCompression,
    check_compression,
    run_compressed,
    wire_of,
)
from distopt.collectives.requests import Requests, T
from distopt.world.lifecycle import current_world
from distopt.world.process_sets import ProcessSet, global_process_set, group_of


class Blocking(Generic[T]):
    """Each adapter exports one instance's public methods as its functions.

    A framework with gradients overrides the private methods at the end.
    """

    def __init__(self, requests: Requests[T]) -> None:
        self._requests = requests

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: Compressor = NoCompression,
        op: ReduceOp | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Combines all ranks' tensors element by element, and returns the result on every rank.

        The result is `op(prescale_factor * tensor) * postscale_factor`, where `op` is `Average`
        unless given. Ranks match calls by `name`, and unnamed calls by their order.

        >>> allreduce(np.array([1.0, 2.0]), op=Sum)  # on 2 ranks
        array([2., 4.])
        """
        requests = self._requests
        if compression is NoCompression and requests.is_direct(tensor):
            engine, result = group_of(process_set).engine, requests.empty_like(tensor)
            title = "" if name is None else free_name(engine, ALLREDUCE, name)
            how = check_op(op, average)
            if engine.allreduce(tensor, result, title, how, prescale_factor, postscale_factor):
                return result
        return self.grouped_allreduce(
            [tensor], average, name, compression, op, prescale_factor, postscale_factor, process_set
        )[0]

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: ReduceOp | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """`allreduce` in place. Returns `tensor`."""
        # Each Python call here would add a fortieth to the time of a small allreduce.
        if average is not None or type(op) is not ReduceOp:
            op = check_op(op, average)
        requests = self._requests
        if (is_plain := type(tensor) is requests.plain_type) or requests.is_direct(tensor):
            is_global = process_set is global_process_set
            engine = (current_world() if is_global else group_of(process_set)).engine
            title = "" if name is None else free_name(engine, ALLREDUCE, name)
            if engine.allreduce(tensor, tensor, title, op, prescale_factor, postscale_factor):
                if not is_plain:
                    requests.note_write(tensor)
                return tensor
        return requests.allreduce(
            [tensor], True, name, op, prescale_factor, postscale_factor, process_set
        ).run()[0]

    def grouped_allreduce(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        compression: Compressor = NoCompression,
        op: ReduceOp | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`allreduce` of several tensors, of any shapes and dtypes, as one collective."""
        details = (name, check_op(op, average), prescale_factor, postscale_factor, process_set)
        return _compressed(compression, tensors, self._allreduce, details)

    def grouped_allreduce_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: ReduceOp | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`grouped_allreduce` in place. The tensors must not share memory."""
        op = check_op(op, average)
        return self._requests.allreduce(
            check_list(tensors), True, name, op, prescale_factor, postscale_factor, process_set
        ).run()

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Returns the tensor of `root_rank`. All ranks pass one of that shape and dtype."""
        return self._broadcast(tensor, root_rank, name, process_set)

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """`broadcast` in place. Returns `tensor`."""
        return self._requests.broadcast([tensor], True, root_rank, name, process_set).run()[0]

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Joins all ranks' tensors along the first dimension, in which they may differ.

        A 0-d tensor counts as one row.
        """
        return self._allgather([tensor], name, process_set)[0]

    def grouped_allgather(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """`allgather` of several tensors as one collective."""
        return self._allgather(check_list(tensors), name, process_set)

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: Compressor = NoCompression,
        op: ReduceOp = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """This rank's share of the rows of an `allreduce`.

        Where the rows do not divide evenly, the lowest ranks get one more.
        """
        return self.grouped_reducescatter(
            [tensor], name, compression, op, process_set, prescale_factor, postscale_factor
        )[0]

    def grouped_reducescatter(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        compression: Compressor = NoCompression,
        op: ReduceOp = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        """`reducescatter` of several tensors as one collective."""
        details = (name, check_op(op), prescale_factor, postscale_factor, process_set)
        return _compressed(compression, tensors, self._reducescatter, details)

    def alltoall(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        """Sends the next `splits[r]` rows to each rank r, and joins what arrives, in rank order.

        With `splits`, returns the result and the number of rows from each rank. Without, the rows
        are divided evenly, and only the result is returned.
        """
        result, counts = self._alltoall(tensor, splits, name, process_set)
        return result if splits is None else (result, self._requests.from_counts(counts))

    def _allreduce(self, tensors: list[T], *details: Any, wire: str | None = None) -> list[T]:
        return self._requests.allreduce(tensors, False, *details, wire=wire).run()

    def _broadcast(self, tensor: T, *details: Any) -> T:
        return self._requests.broadcast([tensor], False, *details).run()[0]

    def _allgather(self, tensors: list[T], *details: Any) -> list[T]:
        return without_counts(self._requests.allgather(tensors, *details).run())

    def _reducescatter(self, tensors: list[T], *details: Any, wire: str | None = None) -> list[T]:
        return without_counts(self._requests.reducescatter(tensors, *details, wire=wire).run())

    def _alltoall(self, tensor: T, *details: Any) -> tuple[T, list[int]]:
        return self._requests.alltoall(tensor, *details).run()[0]


def without_counts(results: list[tuple[T, list[int]]]) -> list[T]:
    return [result for result, _ in results]


def _compressed(
    compression: Compressor,
    tensors: Sequence[T],
    collective: Callable[..., list[T]],
    details: tuple[Any, ...],
) -> list[T]:
    tensors, op = check_list(tensors), details[1]
    wire = wire_of(compression, op)
    if wire or compression is NoCompression:
        return collective(tensors, *details, wire=wire)
    check_compression(compression)
    return run_compressed(compression, tensors, lambda sent: collective(sent, *details))
