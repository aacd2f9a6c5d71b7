"""`init()` and `shutdown()`, and the job that this process is in between them."""

from __future__ import annotations

import atexit
import contextlib
import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from distopt.base import log
from distopt.base.errors import DistoptError, PeerLostError
from distopt.world import exits, gpus, membership, registry, workers
from distopt.world.bootstrap import Bootstrap
from distopt.world.group import Group
from distopt.world.launcher import SRUN, Launcher, assign, find_launcher
from distopt.world.membership import ProcessSet
from distopt.world.mpi import library as mpi
from distopt.world.mpi.communicator import Comm, Communicator, is_comm, ranks_of
from distopt.world.settings import Settings, read_settings, unknown_variables
from distopt.world.subgroups import subgroups_of
from distopt.world.topology import Place

if TYPE_CHECKING:
    from distopt.world.elastic.seat import Seat

_NOT_INITIALISED = "distopt is not initialised; call init() first."
_ONE_PLAIN_INIT = (
    "The ranks of an elastic job change, so it takes one init(), without comm or process_sets. "
    "Call add_process_set() in the function that elastic.run decorates."
)
_NOT_TAKEN_IN = (
    "This process joins the other ranks only in elastic.run, and cannot communicate before. Move "
    "this call into the function that elastic.run decorates. The state needs no broadcast."
)

_is_worker = workers.is_worker()
_everyone: Bootstrap | None = None  # all that the launcher has started
_world: Group | None = None
_place: Place | None = workers.parents_place() if _is_worker else None
_members: list[int] | None = None  # as ranks of those
_given_comm: Comm | None = None
_seat: Seat | None = None  # in an elastic job
_leaving_hooks: list[Callable[[], None]] = []


def init(
    comm: Comm | Sequence[int] | None = None,
    process_sets: Sequence[ProcessSet] | str | None = None,
) -> None:
    """Joins the job. Every rank calls this before any other function.

    The job is all processes that the launcher has started, or those in `comm`: a list of their
    ranks or, under MPI, an mpi4py communicator. A plain `python script.py` is a job of one.
    `process_sets` are added as by `add_process_set`, which always works, so
    that "dynamic" changes nothing. Each rank of a host gets a GPU of its own, in every framework.

    A second call only adds the sets that are new; after `shutdown()` it joins again.
    """
    global _world, _place, _given_comm
    sets = registry.check_sets(process_sets)
    chosen = None if comm is None or is_comm(comm) else _check_rank_list(comm)
    if _is_worker or _world is not None or is_newcomer():
        if not _is_worker and comm is not None and not _is_current(comm, chosen):
            raise ValueError("init() was already called with another comm; call shutdown() first.")
        if new := [each for each in sets if each.process_set_id is None]:
            add_sets(new, may_exist=True)
        return

    settings = read_settings()
    log.configure(settings.log_level)
    exits.close_left_groups(wait=False)
    launcher = find_launcher()
    if launcher and launcher.ask_coordinator:
        if comm is not None or sets or _seat:
            raise DistoptError(_ONE_PLAIN_INIT)
        return _take_seat(launcher.ask_coordinator, settings)
    given: Any = comm if chosen is None else None
    _world = world = _connect(given, chosen, launcher, settings)
    _place, _given_comm = world.place, given
    try:
        _open(world, sets)
    except (DistoptError, ValueError):  # on all ranks, which may try again
        shutdown()
        raise
    workers.hand_down(_place, is_launched=launcher is not None)
    gpus.share_among_ranks(_place, may_grow=False)
    _tell_of_start(world)


def _tell_of_start(world: Group) -> None:
    if world.place.rank == 0:
        if warning := unknown_variables():
            log.logger.warning("%s", warning)
        log.logger.info("%d ranks; transport: %s", world.place.size, world.transport)


def _take_seat(ask: Callable[..., Any], settings: Settings) -> None:
    global _seat
    from distopt.world.elastic.seat import Seat  # which imports ZeroMQ

    _seat = Seat(ask, settings)
    enter_generation(_seat.found())
    gpus.share_among_ranks(current_place(), may_grow=True)
    if _world:
        _tell_of_start(_world)
        if settings.timeline:
            _open(_world, [])


def enter_generation(world: Group | None) -> None:
    """Without a world, this process is between two, or has yet to be taken in."""
    global _world, _place
    assert _seat
    registry.end_all()
    _world, _place = world, _seat.place
    workers.hand_down(_place, is_launched=True)
    if world and world.bootstrap and _seat.everyone:
        exits.watch_over_exit(_seat.everyone, world.settings, lambda: _world)


def resume_timeline() -> None:
    """In a file of this generation's own, since its ranks have other numbers."""
    if _seat and _world and (path := _world.settings.timeline):
        stem, suffix = os.path.splitext(path)
        own = os.fsencode(f"{stem}.{_seat.generation}{suffix}")
        try:
            _world.engine.start_timeline(own, _world.settings.marks_cycles)
        except DistoptError as error:  # training matters more
            log.logger.warning("%s", error)


def seat() -> Seat | None:
    """None unless this is a rank of an elastic job."""
    return _seat


def is_newcomer() -> bool:
    return bool(_seat and _place and not _world)


def _check_rank_list(comm: object) -> list[int]:
    if not isinstance(comm, Iterable) or isinstance(comm, str | bytes):
        raise TypeError(
            f"comm must be an mpi4py communicator or a list of ranks, not {type(comm).__name__}."
        )
    return membership.check_ranks(comm)


def _connect(
    comm: Comm | None, chosen: list[int] | None, launcher: Launcher | None, settings: Settings
) -> Group:
    global _members, _everyone
    if _uses_mpi(comm, launcher, settings):
        mpi.start(launcher, settings, _before_finalize)
        _everyone = Communicator.given()
        exits.watch_over_exit(_everyone, settings, lambda: _world)
    elif _everyone is None and launcher and launcher.size != 1:
        from distopt.world.stores import joining  # which an MPI job does not pay for

        _everyone = joining.join(launcher, settings)
        exits.watch_over_exit(_everyone, settings, lambda: _world)
        with exits.connecting():
            exits.plan_to_exit_together(_everyone, settings)
    if (everyone := _everyone) is None:
        membership.check_members(chosen or [0], 1, "comm")
        _members = None
        return Group.alone(settings)
    members = everyone if comm is None else Communicator.given(comm)
    with contextlib.ExitStack() as stack:
        if chosen:
            membership.check_members(chosen, everyone.size, "comm")
            if everyone.rank not in chosen:
                raise ValueError(
                    f"Rank {everyone.rank} is not in comm; call init(comm) only on its members."
                )
            members = stack.enter_context(everyone.subset(chosen, settings, "comm"))
        _members = chosen or _ranks_in(comm, everyone)
        with exits.connecting():
            exits.plan_to_exit_together(members, settings)
            return Group.connect(members, settings)


def _uses_mpi(comm: Comm | None, launcher: Launcher | None, settings: Settings) -> bool:
    if launcher is None:
        return comm is not None or mpi.is_running()
    if comm is not None or settings.network == "mpi":
        return True  # which raises unless MPI knows the launcher's processes as one job
    if _everyone:
        return _everyone.library == "mpi"
    if launcher.name != SRUN:
        return launcher.speaks_mpi
    if mpi.is_running():
        return Communicator.given().size == launcher.size
    return launcher.speaks_mpi and settings.network == "auto" and mpi.load() is None


def _ranks_in(comm: Comm | None, everyone: Bootstrap) -> list[int]:
    return list(range(everyone.size)) if comm is None else ranks_of(comm, everyone)


def _open(world: Group, sets: list[ProcessSet]) -> None:
    """What remains of `init()` once the ranks are connected."""
    settings, problem = world.settings, None
    if settings.timeline:
        try:
            world.engine.start_timeline(os.fsencode(settings.timeline), settings.marks_cycles)
        except DistoptError as error:
            problem = str(error)
    with exits.connecting():
        by_rank = [(registry.reports_of(sets, world), problem)]
        if world.bootstrap:
            with world.bootstrap.deadline(settings):
                by_rank = world.bootstrap.allgather(by_rank[0])
        reports, problems = zip(*by_rank, strict=True)
        if problems[0]:
            raise DistoptError(problems[0])
        registry.register(sets, registry.judge(reports), world.place.rank, world)


def add_sets(sets: list[ProcessSet], may_exist: bool) -> None:
    if _is_worker:
        registry.add_in_worker(sets, current_place().rank)
    else:
        registry.add(sets, current_world(), may_exist)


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
    subgroups = subgroups_of(_world)
    groups = [*registry.groups(), *(subgroups.end() if subgroups else []), _world]
    try:
        run_leaving_hooks()
        for group in groups:
            group.flush()
    finally:
        registry.end_all()
        _world = _place = _given_comm = None
        exits.leave(groups)


def is_initialized() -> bool:
    """Whether `init()` has been called, and `shutdown()` has not since."""
    return _place is not None


def is_worker() -> bool:
    """Whether this process is a child of a rank."""
    return _is_worker


def current_place() -> Place:
    if place := _place or workers.parents_place():
        return place
    raise ValueError(_NOT_INITIALISED)


def current_world() -> Group:
    if _world is None:
        if _place is None:
            raise ValueError(_NOT_INITIALISED)
        if _seat:
            raise PeerLostError(_NOT_TAKEN_IN)
        raise DistoptError(
            "This process is a child of a rank, such as a DataLoader worker, and cannot take part "
            "in collectives. Call them from the process that the launcher started."
        )
    return _world


def launched_size() -> int:
    """The processes that the launcher has started, of which `init(comm)` may have chosen some.

    0 where they come and go.
    """
    return _everyone.size if _everyone else 0 if _seat else 1


def given_communicator() -> Comm | None:
    return _given_comm


def _is_current(comm: object, chosen: list[int] | None) -> bool:
    if chosen is not None:
        return not chosen or chosen == (_members or [0])
    members = Communicator.given(comm)
    if _members is None:
        return members.size == 1
    return ranks_of(members.comm, Communicator.given()) == _members


def tell_others(error: BaseException) -> bool:
    """Of an exception that ends this rank's work. Returns whether it follows from another's."""
    follows_from_others = exits.follows_from_others(error, _world)
    exits.tell_others(error, _world)
    return follows_from_others


@contextlib.contextmanager
def as_rank_of(launcher: Launcher) -> Iterator[None]:
    """For a process of multiprocessing's, which may run neither excepthook nor exit handlers."""
    assign(launcher)
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if _everyone:  # the job may be aborted before the parent hears of the exception
            traceback.print_exception(error)
        exits.give_up(error, _world)
        raise
    finally:
        exits.leave_before_exit(shutdown)


def _after_fork() -> None:
    global _world, _everyone, _seat, _is_worker
    _is_worker = _is_worker or any((_world, _everyone, _seat, mpi.is_imported()))
    _world = _everyone = _seat = None
    exits.forget_in_child()


def _before_finalize() -> None:
    if not _is_worker:
        exits.leave_for_good(shutdown)


def _at_exit() -> None:
    if not _is_worker:
        exits.end_process(shutdown)


# Registered on import, so that the program's own exit handlers run first and can still communicate.
atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
