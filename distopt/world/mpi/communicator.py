"""A bootstrap over an MPI communicator."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from distopt import _core
from distopt.world.bootstrap import Bootstrap
from distopt.world.deadlines import wait_for_init
from distopt.world.mpi import library
from distopt.world.mpi.library import mpi
from distopt.world.settings import Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Comm, Intracomm
else:
    Comm = Any

__all__ = ["Comm", "Communicator", "is_comm", "ranks_of"]

T = TypeVar("T")

# Both can meet the program's own messages on MPI.COMM_WORLD, so they are unusual numbers.
_CREATION_TAG, _LIST_TAG = 32001, 32002
_NOTE_TAG = 32003


class Communicator(Bootstrap):
    library = "mpi"

    def __init__(self, comm: Intracomm) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size

    @staticmethod
    def given(comm: object = None) -> Communicator:
        """By default, all processes that the launcher has started."""
        if comm is None:
            return Communicator(mpi().COMM_WORLD)
        if is_comm(comm) and comm == mpi().COMM_NULL:
            raise ValueError(
                "comm is MPI.COMM_NULL; call init() only on the communicator's members."
            )
        if not isinstance(comm, mpi().Comm) or comm.Is_inter():
            raise TypeError(f"comm must be an mpi4py intracommunicator, not {type(comm).__name__}.")
        return Communicator(mpi().Intracomm(comm))

    def allgather(self, own: T) -> list[T]:
        return self.comm.allgather(own)

    def begin_barrier(self) -> Callable[[], bool]:
        return self.comm.Ibarrier().Test

    def duplicate(self, settings: Settings) -> Communicator:
        copy, request = self.comm.Idup()
        begin = time.monotonic()

        def is_made() -> bool:
            time.sleep(min((time.monotonic() - begin) / 16, 0.01))
            return bool(request.Test())

        wait_for_init(is_made, self.rank, settings)
        copy.Set_errhandler(mpi().ERRORS_RETURN)
        return Communicator(copy)

    @contextlib.contextmanager
    def split(self, part: int | None) -> Iterator[Communicator | None]:
        color = mpi().UNDEFINED if part is None else part
        comm = mpi().Intracomm(self.comm.Split(color, self.rank))
        try:
            yield None if part is None else Communicator(comm)
        finally:
            comm.free()

    @contextlib.contextmanager
    def on_this_host(self) -> Iterator[Communicator]:
        local = mpi().Intracomm(self.comm.Split_type(mpi().COMM_TYPE_SHARED, key=self.rank))
        yield Communicator(local)
        local.Free()  # not after an error, when the others may never do the same

    def post(self, note: object, rank: int, topic: int) -> None:
        self.comm.send(note, rank, _NOTE_TAG + topic)

    def take(self, topic: int) -> Any:
        message = self.comm.improbe(tag=_NOTE_TAG + topic)
        return message.recv() if message else None

    def network(self) -> _core.Network:
        return library.network_of(self.comm)

    @property
    def allows_threads(self) -> bool:
        return library.allows_threads()

    @property
    def is_open(self) -> bool:
        return library.is_running()

    def aborter(self) -> _core.Abort:
        return library.aborter()

    def drop_messages(self) -> None:
        status = mpi().Status()
        while message := self.comm.Improbe(status=status):
            message.Recv(bytearray(status.Get_count()))

    def close(self) -> None:
        self.comm.Free()

    def _exchange(self, own: T, ranks: list[int]) -> list[T]:
        # Another thread of this rank could take a message that it sent to itself.
        others = [rank for rank in ranks if rank != self.rank]
        sending = [self.comm.isend(own, rank, _LIST_TAG) for rank in others]
        given = {rank: self.comm.recv(source=rank, tag=_LIST_TAG) for rank in others}
        for request in sending:
            request.wait()
        return [given.get(rank, own) for rank in ranks]

    def _part(self, ranks: list[int]) -> Communicator:
        whole = self.comm.Get_group()
        part = whole.Incl(ranks)
        # Two threads may make parts at once if their tags differ. One of those is then a pair.
        tag = _CREATION_TAG - (1 + sum(ranks) % 16000 if len(ranks) == 2 else 0)
        try:
            return Communicator(self.comm.Create_group(part, tag))
        finally:
            part.Free()
            whole.Free()


def is_comm(value: object) -> bool:
    return library.is_imported() and isinstance(value, mpi().Comm)


def ranks_of(comm: Comm, whole: Bootstrap | None) -> list[int]:
    """The numbers in `whole` of the members of `comm`, and -1 for those that it lacks.

    Without `whole`, this process is alone.
    """
    if comm == mpi().COMM_NULL:
        return []
    if comm.Is_inter() or (whole and not isinstance(whole, Communicator)):
        return [-1]
    outer = whole.comm if isinstance(whole, Communicator) else mpi().COMM_SELF
    part, everyone = comm.Get_group(), outer.Get_group()
    ranks = part.Translate_ranks(None, everyone)
    part.Free()
    everyone.Free()
    return [-1 if rank == mpi().UNDEFINED else rank for rank in ranks]
