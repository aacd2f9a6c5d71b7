"""`init()` and `shutdown()`, and what happens at an exception, a fork and exit."""

from __future__ import annotations

import atexit
import dataclasses
import json
import os
import sys
from types import TracebackType
from typing import TYPE_CHECKING

from distopt import log
from distopt.errors import DistoptError, StallError
from distopt.settings import read_settings
from distopt.world import mpi
from distopt.world.group import Group
from distopt.world.launcher import find_launcher, is_child_of_mpich_launcher, needs_mpi
from distopt.world.topology import Place

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

# Tells a spawned worker, which runs the script's top level again, that it is not a rank.
_PARENT_VARIABLE = "_DISTOPT_PARENT"
_JOB_VARIABLES = ("PMI_RANK", "PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PMIX_RANK", "SLURM_STEP_ID")

_world: Group | None = None
_place: Place | None = None
_members: Comm | None = None
_leaving: list[Group] = []
_is_worker = False
_init_was_cut_short = False
_aborts_on_exception = False


def init(comm: Comm | None = None) -> None:
    """Joins the job. Every rank calls this before any other function.

    Under mpirun or srun the job is all of the launched processes, or those of the mpi4py
    communicator `comm`. A plain `python script.py` is a job of one, and needs no MPI.
    A second call does nothing; after `shutdown()` it joins again.
    """
    global _world, _place, _members, _is_worker, _init_was_cut_short
    if _is_worker:
        return
    if _world is not None:
        if comm is not None and not _is_current(comm):
            raise ValueError("init() was already called with another comm; call shutdown() first.")
        return
    if inherited := _parents_place():
        _place, _is_worker = inherited, True
        return

    settings = read_settings()
    log.configure(settings.log_level)
    _close_left_groups(wait=False)
    launcher = find_launcher()
    if needs_mpi(launcher) or comm is not None or mpi.is_running():
        if comm is not None and not mpi.is_imported():
            raise TypeError(f"comm must be an mpi4py communicator, not {type(comm).__name__}.")
        mpi.start(launcher, settings, before_finalize=_leave_for_good)
        _abort_job_on_uncaught_exception()
        members = mpi.check_communicator(comm)
        try:
            mpi.plan_to_exit_together(members, settings)
            _world = Group.connect(members, settings)
        except (StallError, KeyboardInterrupt):
            _init_was_cut_short = True
            raise
        _members = members
    else:
        _world, _members = Group.alone(settings), None
    _place = _world.place
    if launcher:
        os.environ[_PARENT_VARIABLE] = json.dumps([os.getpid(), _job(), dataclasses.asdict(_place)])
    if _place.rank == 0:
        log.logger.info("%d ranks; transport: %s", _place.size, _world.transport)


def shutdown() -> None:
    """Leaves the job, without waiting for the others. Exiting does the same.

    Collectives that still need this rank fail on the others.
    """
    global _world, _place
    if _world is None:
        return
    group, _world, _place = _world, None, None
    _leaving.append(group)
    if group.comm is None or not mpi.allows_concurrent_calls():
        group.engine.wait_until_closed()
    else:
        group.engine.leave()
    _close_left_groups(wait=False)


def is_initialized() -> bool:
    """Whether `init()` has been called, and `shutdown()` has not since."""
    return _place is not None


def is_worker() -> bool:
    """Whether this process is a child of a rank."""
    return _is_worker


def current_place() -> Place:
    if _place is None:
        raise ValueError("distopt is not initialised; call init() first.")
    return _place


def current_world() -> Group:
    if _world is None:
        current_place()
        raise DistoptError(
            "This process is a child of a rank, such as a DataLoader worker, and cannot take part "
            "in collectives. Call them from the process that the launcher started."
        )
    return _world


def _is_current(comm: object) -> bool:
    if not mpi.is_running():
        return False
    members = mpi.check_communicator(comm)
    return members.size == 1 if _members is None else members == _members


def _job() -> list[str | None]:
    return [os.environ.get(variable) for variable in _JOB_VARIABLES]


def _parents_place() -> Place | None:
    if _PARENT_VARIABLE not in os.environ:
        return None
    pid, job, place = json.loads(os.environ[_PARENT_VARIABLE])
    return Place(**place) if pid != os.getpid() and job == _job() else None


def _close_left_groups(wait: bool) -> None:
    for group in list(_leaving):
        if wait or group.engine.closed:
            group.close()
            if group.engine.closed or group.comm is None:
                _leaving.remove(group)


def _leave_for_good() -> None:
    """Waits for the other ranks, or aborts them all if MPI could not finalise."""
    try:
        shutdown()
        if not _init_was_cut_short:
            _close_left_groups(wait=True)
            if not _leaving:
                mpi.wait_until_all_exit()
    except KeyboardInterrupt:
        mpi.abort(130)
    if _leaving or _init_was_cut_short:
        log.logger.error("aborting the job, because a collective failed or was interrupted.")
        mpi.abort(1)


def _abort_job_on_uncaught_exception() -> None:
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
            if not _is_worker and not hasattr(sys, "ps1") and mpi.is_running():
                log.logger.error("rank %d failed; aborting the job.", MPI.COMM_WORLD.rank)
                mpi.abort(130 if issubclass(kind, KeyboardInterrupt) else 1)

    sys.excepthook = hook


def _after_fork() -> None:
    global _world, _is_worker
    _is_worker = _is_worker or _world is not None or mpi.is_imported()
    _world = None
    _leaving.clear()


def _failed_before_init() -> bool:
    """Whether an uncaught exception ends this rank, while the others may wait in `init()`."""
    if _aborts_on_exception or not hasattr(sys, "last_value") or hasattr(sys, "ps1"):
        return False
    launcher = find_launcher()
    is_one_of_several = launcher is not None and launcher.size != 1
    return is_one_of_several and (mpi.is_running() or is_child_of_mpich_launcher())


def _at_exit() -> None:
    if not _is_worker:
        if _failed_before_init():
            log.logger.error("a rank failed before it had joined the job; aborting the job.")
            mpi.abort(1)
        _leave_for_good()
        mpi.finalize()


# Registered on import, so that the program's own exit handlers run first and can still communicate.
atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
