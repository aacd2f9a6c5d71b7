"""How a rank ends: with the others where MPI can finalise, and else by aborting the job."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING

from distopt import log
from distopt.errors import StallError
from distopt.settings import Settings
from distopt.world import communicators, companions, mpi
from distopt.world.group import Group
from distopt.world.launcher import find_launcher, leaves_others_waiting

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_exit_comm: Intracomm | None = None
_left: list[Group] = []  # and not closed yet
_was_cut_short = False
_aborts_on_exception = False


@contextlib.contextmanager
def connecting() -> Iterator[None]:
    """Other ranks may be left inside one of MPI's own collectives, so that it cannot finalise."""
    global _was_cut_short
    try:
        yield
    except (StallError, KeyboardInterrupt):
        _was_cut_short = True
        raise


def leave(groups: list[Group]) -> None:
    """Waits for no other rank, where MPI allows that."""
    _left.extend(groups)
    for group in groups:
        group.engine.leave()
    for group in groups:
        if group.comm is None or not mpi.allows_concurrent_calls():
            group.engine.wait_until_closed()
    close_left_groups(wait=False)


def plan_to_exit_together(members: Intracomm, settings: Settings) -> None:
    """All of `members` call this. Only if they are the whole job are all known to run distopt."""
    global _exit_comm
    from mpi4py import MPI

    if _exit_comm is None and members == MPI.COMM_WORLD:
        _exit_comm = communicators.duplicate(members, settings)


def _wait_until_all_exit() -> None:
    """Open MPI's launcher can hang if one rank aborts while another is in MPI_Finalize."""
    global _exit_comm
    comm, _exit_comm = _exit_comm, None
    if comm is not None:
        request = comm.Ibarrier()
        while not request.Test():
            time.sleep(0.005)
        comm.Free()


def close(group: Group) -> None:
    try:
        group.close()
    finally:
        companions.close(group)


def close_left_groups(wait: bool) -> None:
    for group in list(_left):
        if wait or group.engine.closed:
            close(group)
            if group.engine.closed or group.comm is None:
                _left.remove(group)


def leave_for_good(shutdown: Callable[[], None]) -> None:
    """Waits for the other ranks, or aborts them all if MPI could not finalise."""
    try:
        try:
            shutdown()
        except Exception as error:  # from an adapter's last work; the rank has left all the same
            log.logger.error("%s", error)
        if not _was_cut_short:
            close_left_groups(wait=True)
            if not _left:
                _wait_until_all_exit()
                companions.finish_closing()
    except KeyboardInterrupt:
        mpi.abort(130)
    if _left or _was_cut_short:
        log.logger.error("aborting the job, because a collective failed or was interrupted.")
        mpi.abort(1)


def abort_on_uncaught_exception(unless: Callable[[], bool]) -> None:
    global _aborts_on_exception
    from mpi4py import MPI

    if _aborts_on_exception or MPI.COMM_WORLD.size == 1:
        return
    _aborts_on_exception = True
    show_traceback = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            show_traceback(kind, error, trace)
        finally:
            if not unless() and not hasattr(sys, "ps1") and mpi.is_running():
                log.logger.error("rank %d failed; aborting the job.", MPI.COMM_WORLD.rank)
                mpi.abort(130 if issubclass(kind, KeyboardInterrupt) else 1)

    sys.excepthook = hook


def abort_if_failed_before_init() -> None:
    """An uncaught exception may have ended this rank, while the others wait in `init()`."""
    if _aborts_on_exception or not hasattr(sys, "last_value") or hasattr(sys, "ps1"):
        return
    launcher = find_launcher()
    if launcher and launcher.size != 1 and (mpi.is_running() or leaves_others_waiting()):
        log.logger.error("a rank failed before it had joined the job; aborting the job.")
        mpi.abort(1)
