"""`init()` and `shutdown()`, and what happens at an exception, a fork and exit."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np

from distopt import _core, log
from distopt.collectives.arguments import ALLGATHER
from distopt.errors import DistoptError, StallError
from distopt.settings import Settings, read_settings
from distopt.world import companions, membership, mpi, registry
from distopt.world.group import Group
from distopt.world.launcher import Launcher, find_launcher, leaves_others_waiting, needs_mpi
from distopt.world.membership import ProcessSet
from distopt.world.topology import Place

if TYPE_CHECKING:
    from mpi4py.MPI import Comm

# Tells a spawned worker, which runs the script's top level again, that it is not a rank.
_PARENT_VARIABLE = "_DISTOPT_PARENT"
_JOB_VARIABLES = ("PMI_RANK", "PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PMIX_RANK", "SLURM_STEP_ID")

_world: Group | None = None
_place: Place | None = None
_members: list[int] | None = None  # as ranks of MPI.COMM_WORLD, if MPI is in use
_given_comm: Comm | None = None
_leaving: list[Group] = []
_leaving_hooks: list[Callable[[], None]] = []
_is_worker = False
_init_was_cut_short = False
_aborts_on_exception = False


def init(
    comm: Comm | Sequence[int] | None = None,
    process_sets: Sequence[ProcessSet] | str | None = None,
) -> None:
    """Joins the job. Every rank calls this before any other function.

    Under mpirun or srun the job is all of the launched processes, or those in `comm`: an mpi4py
    communicator, or a list of ranks of `MPI.COMM_WORLD`. A plain `python script.py` is a job of
    one, and needs no MPI. `process_sets` are added as by `add_process_set`, which always works, so
    that "dynamic" changes nothing.

    A second call only adds the sets that are new; after `shutdown()` it joins again.
    """
    global _world, _place, _given_comm, _is_worker
    sets = registry.check_sets(process_sets)
    chosen = None if comm is None or mpi.is_communicator(comm) else _check_rank_list(comm)
    if not _is_worker and _world is None and (inherited := _parents_place()):
        _place, _is_worker = inherited, True
    if _is_worker or _world is not None:
        if not _is_worker and comm is not None and not _is_current(comm, chosen):
            raise ValueError("init() was already called with another comm; call shutdown() first.")
        if new := [each for each in sets if each.process_set_id is None]:
            add_sets(new, may_exist=True)
        return

    settings = read_settings()
    log.configure(settings.log_level)
    _close_left_groups(wait=False)
    launcher = find_launcher()
    given: Any = comm if chosen is None else None
    _world = world = _connect(given, chosen, launcher, settings)
    _place, _given_comm = world.place, given
    try:
        _open(world, sets)
    except (DistoptError, ValueError):  # on all ranks, which may try again
        shutdown()
        raise
    if launcher:
        os.environ[_PARENT_VARIABLE] = json.dumps([os.getpid(), _job(), dataclasses.asdict(_place)])
    if _place.rank == 0:
        log.logger.info("%d ranks; transport: %s", _place.size, world.transport)


def _check_rank_list(comm: object) -> list[int]:
    if not isinstance(comm, Iterable) or isinstance(comm, str | bytes):
        raise TypeError(
            f"comm must be an mpi4py communicator or a list of ranks, not {type(comm).__name__}."
        )
    return membership.check_ranks(comm)


def _connect(
    comm: Comm | None, chosen: list[int] | None, launcher: Launcher | None, settings: Settings
) -> Group:
    global _members
    if not (needs_mpi(launcher) or comm is not None or mpi.is_running()):
        membership.check_members(chosen or [0], 1, "comm")
        _members = None
        return Group.alone(settings)
    mpi.start(launcher, settings, before_finalize=_leave_for_good)
    _abort_job_on_uncaught_exception()
    members, everyone = mpi.check_communicator(comm), mpi.check_communicator(None)
    with contextlib.ExitStack() as stack:
        if chosen:
            membership.check_members(chosen, everyone.size, "comm")
            if everyone.rank not in chosen:
                raise ValueError(
                    f"Rank {everyone.rank} is not in comm; call init(comm) only on its members."
                )
            members = stack.enter_context(mpi.communicator_of(chosen, settings))
        _members = mpi.ranks_of(members, everyone)
        with _connecting():
            mpi.plan_to_exit_together(members, settings)
            return Group.connect(members, settings)


@contextlib.contextmanager
def _connecting() -> Iterator[None]:
    """Other ranks may be left inside one of MPI's own collectives, so that it cannot finalise."""
    global _init_was_cut_short
    try:
        yield
    except (StallError, KeyboardInterrupt):
        _init_was_cut_short = True
        raise


def _open(world: Group, sets: list[ProcessSet]) -> None:
    """What remains of `init()` once the ranks are connected."""
    settings, problem = world.settings, None
    if settings.timeline:
        try:
            world.engine.start_timeline(os.fsencode(settings.timeline), settings.marks_cycles)
        except DistoptError as error:
            problem = str(error)
    with _connecting():
        own = registry.reports_of(sets, world), problem
        reports, problems = zip(*(world.comm.allgather(own) if world.comm else [own]), strict=True)
        if problems[0]:
            raise DistoptError(problems[0])
        registry.register(sets, registry.judge(reports), world.place.rank, world)


def add_sets(sets: list[ProcessSet], may_exist: bool) -> None:
    place = current_place()
    if _is_worker:  # it runs the script's top level again, and may ask the sets for their ranks
        known = [each for each in sets if each.mpi_comm is None]
        return registry.register(known, [[tuple(each.ranks)] for each in known], place.rank, None)
    world = current_world()
    made = registry.judge(exchange("add_process_set", registry.reports_of(sets, world)), may_exist)
    with _connecting():
        registry.register(sets, made, place.rank, world)


def exchange(name: str, value: object) -> list[Any]:
    """Every rank's plain data, by a collective of the whole job."""
    payload = np.frombuffer(json.dumps(value).encode(), np.uint8)
    request = _core.Request(ALLGATHER, [payload], None, name)
    current_world().engine.run(request)
    [(joined, lengths)] = request.results()
    return [json.loads(part.tobytes()) for part in np.split(joined, np.cumsum(lengths)[:-1])]


def before_shutdown(hook: Callable[[], None]) -> None:
    """Has `hook` called whenever this rank is about to leave the job or a process set."""
    _leaving_hooks.append(hook)


def run_leaving_hooks() -> None:
    for hook in _leaving_hooks:
        hook()


def shutdown() -> None:
    """Leaves the job and its process sets, without waiting for the others. Exiting does the same.

    Collectives that still need this rank fail on the others.
    """
    global _world, _place, _given_comm
    if _world is None:
        return
    groups = [*registry.groups(), _world]
    try:
        run_leaving_hooks()
        for group in groups:
            companions.settle(group)
    finally:
        registry.end(list(membership.added))
        _world = _place = _given_comm = None
        _leaving.extend(groups)
        for group in groups:
            group.engine.leave()
        for group in groups:
            if group.comm is None or not mpi.allows_concurrent_calls():
                group.engine.wait_until_closed()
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


def given_communicator() -> Comm | None:
    return _given_comm


def _is_current(comm: object, chosen: list[int] | None) -> bool:
    if chosen is not None:
        return not chosen or chosen == (_members or [0])
    members = mpi.check_communicator(comm)
    if _members is None:
        return members.size == 1
    return mpi.ranks_of(members, mpi.check_communicator(None)) == _members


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
            registry.close(group)
            if group.engine.closed or group.comm is None:
                _leaving.remove(group)


def _leave_for_good() -> None:
    """Waits for the other ranks, or aborts them all if MPI could not finalise."""
    try:
        try:
            shutdown()
        except Exception as error:  # from an adapter's last work; the rank has left all the same
            log.logger.error("%s", error)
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
    return is_one_of_several and (mpi.is_running() or leaves_others_waiting())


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
