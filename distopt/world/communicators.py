"""Checks, makes and describes mpi4py's communicators."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from distopt.base.errors import MismatchError, StallError
from distopt.base.log import logger
from distopt.world import mpi
from distopt.world.settings import Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Comm, Intracomm

# Both can meet the program's own messages on MPI.COMM_WORLD, so they are unusual numbers.
_CREATION_TAG, _LIST_TAG = 32001, 32002


def is_communicator(value: object) -> bool:
    if not mpi.is_imported():
        return False
    from mpi4py import MPI

    return isinstance(value, MPI.Comm)


def ranks_of(comm: Comm, whole: Comm | None) -> list[int]:
    """The numbers in `whole` of the members of `comm`, and -1 for those that it lacks.

    Without `whole`, this process is alone.
    """
    from mpi4py import MPI

    if comm == MPI.COMM_NULL:
        return []
    if comm.Is_inter():
        return [-1]
    part, everyone = comm.Get_group(), (whole or MPI.COMM_SELF).Get_group()
    ranks = part.Translate_ranks(None, everyone)
    part.Free()
    everyone.Free()
    return [-1 if rank == MPI.UNDEFINED else rank for rank in ranks]


@contextlib.contextmanager
def split(comm: Intracomm, part: int | None) -> Iterator[Intracomm]:
    """All of `comm` call this. Yields a communicator of those that pass the same `part`."""
    from mpi4py import MPI

    members = MPI.Intracomm(comm.Split(MPI.UNDEFINED if part is None else part, comm.rank))
    try:
        yield members
    finally:
        members.free()


@contextlib.contextmanager
def communicator_of(ranks: list[int], settings: Settings) -> Iterator[Intracomm]:
    """These ranks of MPI.COMM_WORLD call this, and the others need not."""
    from mpi4py import MPI

    everyone = MPI.COMM_WORLD
    with mpi.alarm("all ranks in comm to call init() with it", settings):
        _require_one_list(everyone, ranks)
        is_everyone = ranks == list(range(everyone.size))
        members = everyone if is_everyone else _create(everyone, ranks)
    try:
        yield members
    finally:
        if not is_everyone:
            members.Free()


def _require_one_list(everyone: Intracomm, ranks: list[int]) -> None:
    """MPI does not check this, and would hang or number the ranks inconsistently."""
    own = f"{ranks!s:.200}", hash(tuple(ranks))
    sending = [everyone.isend(own, rank, _LIST_TAG) for rank in ranks]
    given = {rank: everyone.recv(source=rank, tag=_LIST_TAG) for rank in ranks}
    for request in sending:
        request.wait()
    if others := [rank for rank in ranks if given[rank] != own]:
        raise MismatchError(
            f"Ranks disagree on comm: {own[0]} on rank {everyone.rank}; {given[others[0]][0]} on "
            f"rank {others[0]}. All that are listed must pass the same list, in the same order."
        )


def _create(everyone: Intracomm, ranks: list[int]) -> Intracomm:
    whole = everyone.Get_group()
    part = whole.Incl(ranks)
    try:
        return everyone.Create_group(part, _CREATION_TAG)
    finally:
        part.Free()
        whole.Free()


def check_communicator(comm: object) -> Intracomm:
    from mpi4py import MPI

    if comm is None:
        return MPI.COMM_WORLD
    if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
        raise ValueError("comm is MPI.COMM_NULL; call init() only on the communicator's members.")
    if not isinstance(comm, MPI.Comm) or comm.Is_inter():
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {type(comm).__name__}.")
    return MPI.Intracomm(comm)


def duplicate(comm: Intracomm, settings: Settings) -> Intracomm:
    """A communicator of distopt's own. This is where `init()` waits for the other ranks."""
    from mpi4py import MPI

    copy, request = comm.Idup()
    begin, warnings = time.monotonic(), 0
    while not request.Test():
        waited = time.monotonic() - begin
        message = f"rank {comm.rank} has waited {waited:.0f} s for all ranks to call init()."
        if settings.timeout_seconds and waited > settings.timeout_seconds:
            raise StallError(f"{message} If they are only slow, raise DISTOPT_TIMEOUT_SECONDS.")
        if settings.warns_of_stalls and waited > (warnings + 1) * settings.stall_warning_seconds:
            logger.warning(message)
            warnings += 1
        time.sleep(min(waited / 16, 0.01))
    copy.Set_errhandler(MPI.ERRORS_RETURN)
    return copy
