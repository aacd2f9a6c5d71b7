"""The collectives that return a handle at once, for `poll` and `synchronize`."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, Generic

from distopt.collectives.arguments import Average, ReduceOp, check_list, check_op
from distopt.collectives.blocking import without_counts
from distopt.collectives.requests import Requests, T
from distopt.world.process_sets import ProcessSet, global_process_set

_only = itemgetter(0)


class Asynchronous(Generic[T]):
    """Each adapter exports one instance's public methods as its functions."""

    def __init__(self, requests: Requests[T]) -> None:
        self._requests = requests

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: ReduceOp | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts `allreduce`, and returns a handle."""
        details = (name, check_op(op, average), prescale_factor, postscale_factor, process_set)
        return self._requests.allreduce([tensor], False, *details).submit(_only)

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: ReduceOp | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts `allreduce_`, and returns a handle."""
        details = (name, check_op(op, average), prescale_factor, postscale_factor, process_set)
        return self._requests.allreduce([tensor], True, *details).submit(_only)

    def grouped_allreduce_async(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: ReduceOp | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts `grouped_allreduce`, and returns a handle."""
        details = (name, check_op(op, average), prescale_factor, postscale_factor, process_set)
        return self._requests.allreduce(check_list(tensors), False, *details).submit()

    def grouped_allreduce_async_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: ReduceOp | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts `grouped_allreduce_`, and returns a handle."""
        details = (name, check_op(op, average), prescale_factor, postscale_factor, process_set)
        return self._requests.allreduce(check_list(tensors), True, *details).submit()

    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts `broadcast`, and returns a handle."""
        return self._requests.broadcast([tensor], False, root_rank, name, process_set).submit(_only)

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts `broadcast_`, and returns a handle."""
        return self._requests.broadcast([tensor], True, root_rank, name, process_set).submit(_only)

    def allgather_async(
        self,
        tensor: T,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts `allgather`, and returns a handle."""
        return self._requests.allgather([tensor], name, process_set).submit(_only_result)

    def grouped_allgather_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts `grouped_allgather`, and returns a handle."""
        call = self._requests.allgather(check_list(tensors), name, process_set)
        return call.submit(without_counts)

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: ReduceOp = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Starts `reducescatter`, and returns a handle."""
        details = (name, check_op(op), prescale_factor, postscale_factor, process_set)
        return self._requests.reducescatter([tensor], *details).submit(_only_result)

    def grouped_reducescatter_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        op: ReduceOp = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Starts `grouped_reducescatter`, and returns a handle."""
        details = (name, check_op(op), prescale_factor, postscale_factor, process_set)
        return self._requests.reducescatter(check_list(tensors), *details).submit(without_counts)

    def alltoall_async(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts `alltoall`, and returns a handle."""
        call = self._requests.alltoall(tensor, splits, name, process_set)
        return call.submit(_only_result if splits is None else self._with_counts)

    def _with_counts(self, results: list[tuple[T, list[int]]]) -> tuple[T, T]:
        [(result, counts)] = results
        return result, self._requests.from_counts(counts)


def _only_result(results: list[tuple[T, list[int]]]) -> T:
    return results[0][0]
