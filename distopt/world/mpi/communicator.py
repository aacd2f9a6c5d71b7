"""A bootstrap over an MPI communicator."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from distopt import _core
from distopt.base.errors import MismatchError, StallError
from distopt.base.log import logger
from distopt.world.bootstrap import Bootstrap
from distopt.world.deadlines import alarm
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


class Communicator(Bootstrap):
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
        begin, warnings = time.monotonic(), 0
        while not request.Test():
            waited = time.monotonic() - begin
            message = f"rank {self.rank} has waited {waited:.0f} s for all ranks to call init()."
            if settings.timeout_seconds and waited > settings.timeout_seconds:
                raise StallError(f"{message} If they are only slow, raise DISTOPT_TIMEOUT_SECONDS.")
            is_due = waited > (warnings + 1) * settings.stall_warning_seconds
            if settings.warns_of_stalls and is_due:
                logger.warning(message)
                warnings += 1
            time.sleep(min(waited / 16, 0.01))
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

    @contextlib.contextmanager
    def subset(self, ranks: list[int], settings: Settings) -> Iterator[Communicator]:
        """These ranks call this, and the others need not."""
        with alarm("all ranks in comm to call init() with it", settings, self.aborter()):
            self._require_one_list(ranks)
            chosen = self if ranks == list(range(self.size)) else self._create(ranks)
        try:
            yield chosen
        finally:
            if chosen is not self:
                chosen.close()

    def network(self) -> _core.Network:
        return library.network_of(self.comm)

    @property
    def allows_threads(self) -> bool:
        return library.allows_threads()

    def aborter(self) -> _core.Abort:
        return library.aborter()

    def drop_messages(self) -> None:
        status = mpi().Status()
        while message := self.comm.Improbe(status=status):
            message.Recv(bytearray(status.Get_count()))

    def close(self) -> None:
        self.comm.Free()

    def _require_one_list(self, ranks: list[int]) -> None:
        """MPI does not check this, and would hang or number the ranks inconsistently."""
        own = f"{ranks!s:.200}", hash(tuple(ranks))
        sending = [self.comm.isend(own, rank, _LIST_TAG) for rank in ranks]
        given = {rank: self.comm.recv(source=rank, tag=_LIST_TAG) for rank in ranks}
        for request in sending:
            request.wait()
        if others := [rank for rank in ranks if given[rank] != own]:
            raise MismatchError(
                f"Ranks disagree on comm: {own[0]} on rank {self.rank}; {given[others[0]][0]} on "
                f"rank {others[0]}. All that are listed must pass the same list, in the same order."
            )

    def _create(self, ranks: list[int]) -> Communicator:
        whole = self.comm.Get_group()
        part = whole.Incl(ranks)
        try:
            return Communicator(self.comm.Create_group(part, _CREATION_TAG))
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
    if comm.Is_inter():
        return [-1]
    outer = whole.comm if isinstance(whole, Communicator) else mpi().COMM_SELF
    part, everyone = comm.Get_group(), outer.Get_group()
    ranks = part.Translate_ranks(None, everyone)
    part.Free()
    everyone.Free()
    return [-1 if rank == mpi().UNDEFINED else rank for rank in ranks]
