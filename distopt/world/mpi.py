"""Starts, finalises and aborts MPI, through mpi4py."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn

from distopt import _core
from distopt.errors import DistoptError, MismatchError, StallError
from distopt.log import logger
from distopt.settings import Settings
from distopt.world.launcher import (
    Launcher,
    announce_abort,
    check_before_start,
    check_world_size,
    end_other_ranks,
)

if TYPE_CHECKING:
    from mpi4py.MPI import Comm, Intracomm

# Both can meet the program's own messages on MPI.COMM_WORLD, so they are unusual numbers.
_CREATION_TAG, _LIST_TAG = 32001, 32002

_started_here = False
_finalize_is_watched = False
_exit_comm: Intracomm | None = None


def is_imported() -> bool:
    return "mpi4py.MPI" in sys.modules


def is_running() -> bool:
    if not is_imported():
        return False
    from mpi4py import MPI

    return MPI.Is_initialized() and not MPI.Is_finalized()


def start(
    launcher: Launcher | None, settings: Settings, before_finalize: Callable[[], None]
) -> None:
    """Makes sure that MPI runs, fits the launcher, and allows a second thread."""
    global _started_here, _finalize_is_watched
    _load(launcher)
    from mpi4py import MPI

    if MPI.Is_finalized():
        raise DistoptError(
            "MPI was finalised, and cannot start again in this process. "
            "Remove the call to MPI.Finalize(), or call it last."
        )
    library = MPI.Get_library_version()
    if not MPI.Is_initialized():
        if launcher:
            check_before_start(launcher, library)
        alarm = _core.Alarm("all ranks to call init()", limits_of(settings, False))
        try:
            MPI.Init_thread(MPI.THREAD_MULTIPLE)
        finally:
            alarm.stop()
        _started_here = True
    if launcher:
        check_world_size(launcher, library, MPI.COMM_WORLD.size)
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise DistoptError(
            "MPI was started for a single thread, but distopt needs MPI_THREAD_SERIALIZED or "
            "MPI_THREAD_MULTIPLE. Leave mpi4py.rc.threads and mpi4py.rc.thread_level at their "
            "defaults, and use an MPI library with thread support."
        )
    if not _finalize_is_watched:
        # MPI_Finalize deletes the attributes of COMM_SELF before it does anything else.
        key = MPI.Comm.Create_keyval(delete_fn=lambda *_: before_finalize())
        MPI.COMM_SELF.Set_attr(key, None)
        _finalize_is_watched = True


def _load(launcher: Launcher | None) -> None:
    if is_imported():
        return
    try:
        import mpi4py

        # mpi4py would otherwise finalise in forked children too, and after a failure.
        mpi4py.rc.initialize = False
        mpi4py.rc.finalize = False
        from mpi4py import MPI  # noqa: F401
    except (ImportError, RuntimeError, OSError) as error:
        raise DistoptError(
            f"This process was started by {launcher.name if launcher else 'a launcher'}, but no "
            f"MPI library could be loaded ({str(error).splitlines()[0]}). Load your cluster's MPI "
            "module, or install distopt's `mpich` extra and start the job with its mpirun."
        ) from error


def allows_concurrent_calls() -> bool:
    from mpi4py import MPI

    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


def is_communicator(value: object) -> bool:
    if not is_imported():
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
    alarm = _core.Alarm("all ranks in comm to call init() with it", limits_of(settings, False))
    try:
        _require_one_list(everyone, ranks)
        is_everyone = ranks == list(range(everyone.size))
        members = everyone if is_everyone else _create(everyone, ranks)
    finally:
        alarm.stop()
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


def handles_of(comm: Intracomm) -> _core.MpiHandles:
    from mpi4py import MPI

    return _core.MpiHandles(
        module_path=MPI.__file__,
        handle_bytes=MPI._sizeof(MPI.Comm),
        communicator=comm.handle,
        byte_type=MPI.BYTE.handle,
        any_source=MPI.ANY_SOURCE,
    )


def limits_of(settings: Settings, idle_ranks_answer: bool) -> _core.Limits:
    return _core.Limits(
        warning=settings.stall_warning_seconds,
        timeout=settings.timeout_seconds,
        print_warnings=settings.warns_of_stalls and settings.log_level <= logging.WARNING,
        idle_ranks_answer=idle_ranks_answer,
    )


def plan_to_exit_together(members: Intracomm, settings: Settings) -> None:
    """All of `members` call this. Only if they are the whole job are all known to run distopt."""
    global _exit_comm
    from mpi4py import MPI

    if _exit_comm is None and members == MPI.COMM_WORLD:
        _exit_comm = duplicate(members, settings)


def wait_until_all_exit() -> None:
    """Open MPI's launcher can hang if one rank aborts while another is in MPI_Finalize."""
    global _exit_comm
    comm, _exit_comm = _exit_comm, None
    if comm is not None:
        request = comm.Ibarrier()
        while not request.Test():
            time.sleep(0.005)
        comm.Free()


def finalize() -> None:
    if _started_here and is_running():
        from mpi4py import MPI

        MPI.Finalize()


def abort(status: int) -> NoReturn:
    """Ends every process of the job."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    announce_abort()
    try:
        # Launchers drop the output that they have not yet forwarded.
        time.sleep(0.2)
    finally:
        if is_running():
            from mpi4py import MPI

            MPI.COMM_WORLD.Abort(status)
        else:
            end_other_ranks()
        os._exit(status)
