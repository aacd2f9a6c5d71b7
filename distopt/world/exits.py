"""How a rank ends.

It waits for the others, so that its end never cuts their work short, and then closes its network.
A rank that has finished or was interrupted waits for as long as they work. One that has failed
gives them a grace, after which it aborts the job.
"""

import contextlib
import dataclasses
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import TracebackType

from distopt import _core
from distopt.base import log
from distopt.base.errors import DistoptError, StallError
from distopt.world import agent_line, deadlines, lifeline
from distopt.world.aborting import leaves_others_waiting
from distopt.world.bootstrap import Bootstrap
from distopt.world.exit_barrier import ExitBarrier, clear_away
from distopt.world.group import Group
from distopt.world.launcher import find_launcher
from distopt.world.mpi import library as mpi
from distopt.world.settings import GRACE_SECONDS, Settings

_INTERRUPTED = 128 + signal.SIGINT

_job: Bootstrap | None = None  # all that the launcher has started
_settings: Settings | None = None  # once this process is one of several
_has_met_at_exit = False
_barrier: ExitBarrier | None = None
_left: list[Group] = []  # and not closed yet
_closing_threads: list[threading.Thread] = []
_was_cut_short = False
_alarm: _core.Alarm | None = None  # once the rank has failed or was interrupted
_has_failed = False
_status: int | None = None  # in place of the script's own


def watch_over_exit(
    job: Bootstrap, settings: Settings, current_world: Callable[[], Group | None]
) -> None:
    """`job` is all that the launcher has started. Each `init()` calls this."""
    global _settings, _job
    _job = job
    if job.size == 1:
        return
    is_first, _settings = _settings is None, settings
    if not is_first:
        return
    lifeline.tie(job.rank, settings.grace_seconds)
    show_traceback = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            show_traceback(kind, error, trace)
        finally:
            if _settings and not hasattr(sys, "ps1") and job.is_open:
                give_up(error, current_world())

    sys.excepthook = hook


def plan_to_exit_together(members: Bootstrap, settings: Settings) -> None:
    """All of `members` call this. Only if they are the whole job are all known to run distopt."""
    global _barrier
    if _barrier is None and _job and 1 < members.size == _job.size:
        _barrier = ExitBarrier(members, settings)


@contextlib.contextmanager
def connecting() -> Iterator[None]:
    """Other ranks may be left inside the bootstrap, and so never reach their end."""
    global _was_cut_short
    try:
        yield
    except (StallError, KeyboardInterrupt, SystemExit):
        _was_cut_short = True
        raise


def leave(groups: list[Group]) -> None:
    """Waits for no other rank, where MPI allows that."""
    _left.extend(groups)
    for group in groups:
        group.engine.leave()
    for group in groups:
        if not (group.bootstrap and group.bootstrap.allows_threads):
            group.engine.wait_until_closed()
    close_left_groups(wait=False)


def join_at_exit(thread: threading.Thread) -> None:
    """For one that may end only once the other ranks have closed their groups too."""
    _closing_threads.append(thread)


def close_left_groups(wait: bool) -> None:
    for group in list(_left):
        if wait or group.engine.closed:
            group.close()
            if group.engine.closed or not group.bootstrap:
                _left.remove(group)


def fail(reason: str | None = None) -> None:
    """Starts the other ranks' grace, and makes this one's status 1. Any thread may call it."""
    global _alarm, _has_failed, _status
    if _has_failed or _settings is None:
        return
    _has_failed, _status = True, _status or 1
    if reason:
        agent_line.report_failure(f"gave up: {reason}", follows_from_others=True)
        log.logger.error("%s The other ranks have %g s to end.", reason, _settings.grace_seconds)
    _alarm = _wait_for_others(_settings, _settings.grace_seconds)


def _wait_for_others(settings: Settings, seconds: float | None) -> _core.Alarm:
    limits = deadlines.limits_of(dataclasses.replace(settings, timeout_seconds=seconds), False)
    return _core.Alarm("the other ranks to end", limits, "DISTOPT_GRACE_SECONDS", _aborter())


def _aborter() -> _core.Abort:
    assert _job
    return _job.aborter()


def give_up(error: BaseException, world: Group | None) -> None:
    """For an uncaught exception. Python then goes on to its exit, as in a single process."""
    global _alarm, _status
    if not (_job and _settings):
        return
    engines = [group.engine for group in (world, *_left) if group]
    is_ctrl_c = isinstance(error, KeyboardInterrupt)
    is_from_others = isinstance(error, DistoptError) and any(each.broken for each in engines)
    agent_line.report_failure(f"raised {_summary(error)}", follows_from_others(error, world))
    # Python would kill itself by SIGINT, for which launchers kill the others.
    _status = _INTERRUPTED if is_ctrl_c else 1
    if is_ctrl_c or (is_from_others and any(each.interrupted for each in engines)):
        _alarm = _alarm or _wait_for_others(_settings, None)
    else:
        fail(None if is_from_others else f"rank {_job.rank} failed.")
    tell_others(error, world)


def follows_from_others(error: BaseException, world: Group | None) -> bool:
    """Whether another rank has failed or left before."""
    is_broken = any(group.engine.broken for group in (world, *_left) if group)
    return isinstance(error, DistoptError) and (is_broken or bool(world and world.engine.closed))


def tell_others(error: BaseException, world: Group | None) -> None:
    """Their collectives then fail, and name it."""
    if world:
        is_ctrl_c = isinstance(error, KeyboardInterrupt)
        _core.give_up(world.engine, f"it raised {_summary(error)}", is_ctrl_c)


def _summary(error: BaseException) -> str:
    lines = traceback.format_exception_only(error)  # with a SyntaxError's place, and any notes
    first_line = next(line for line in lines if not line.startswith(" ")).partition("\n")[0]
    return first_line[:200].encode(errors="replace").decode()


def leave_for_good(shutdown: Callable[[], None]) -> None:
    """Returns once the network can be closed."""
    with _ignoring_signals():
        try:
            shutdown()
        except Exception as error:  # from an adapter's last work; the rank has left all the same
            log.logger.error("%s", error)
        if _job and _settings and _job.is_open:
            _await_other_ranks(_job, _settings)
        for thread in _closing_threads:  # one that leaves C++ while Python finalises aborts it
            thread.join(GRACE_SECONDS)
        lifeline.untie()


def _await_other_ranks(job: Bootstrap, settings: Settings) -> None:
    global _alarm, _barrier, _has_met_at_exit
    if _was_cut_short:
        if _barrier is None:  # no rank is through init(), so none has anything to save
            mpi.abort(_status or 1) if job.library == "mpi" else job.aborter()(_status or 1)
        fail("connecting to the other ranks failed or was interrupted.")
    _fail_for_broken_groups()  # already, since an earlier group may wait long for a stopped rank
    close_left_groups(wait=True)
    _fail_for_broken_groups()
    broken, barrier = _left.copy(), _barrier
    _left.clear()
    _barrier = None
    if broken:
        _alarm = _alarm or _wait_for_others(settings, None)
    if barrier is None:  # the ranks then wait where they close the network
        clear_away(broken)
        _has_met_at_exit = settings.is_elastic and not broken
        return
    try:
        barrier.wait(broken)
    except RuntimeError as error:  # distopt's or MPI's
        if job.network().lost() is not None:  # the others know, and no launcher waits for MPI
            return fail()
        fail(str(error))
        threading.Event().wait()  # nothing tells any more whether the others still work
    _has_met_at_exit = True
    # MPI_Finalize may wait for a message that was dropped, but an abort beside it can hang.
    if broken or _has_failed:
        _alarm = _wait_for_others(settings, max(settings.grace_seconds, GRACE_SECONDS))


def _fail_for_broken_groups() -> None:
    engines = [group.engine for group in _left if not group.engine.closed]
    if any(each.broken and not each.interrupted for each in engines) and _status != _INTERRUPTED:
        fail("the job has failed, so this rank's exit status is 1.")


def end_process(shutdown: Callable[[], None]) -> None:
    _abort_if_failed_before_init()
    with _ignoring_signals():
        leave_for_good(shutdown)
    is_ours = _job and (_job.library != "mpi" or mpi.was_started_here() or _alarm)
    if _alarm:
        _alarm.release()
    _core.exit_with(
        _status, _job.network() if _job and is_ours and _job.is_open else None, _has_met_at_exit
    )


def leave_before_exit(shutdown: Callable[[], None]) -> None:
    """For a process that may end without its exit handlers, and whose parent reports failures."""
    global _job, _settings, _status
    leave_for_good(shutdown)
    if _job and _job.library != "mpi":
        _job.network().finish(_has_met_at_exit)
        _job = _settings = _status = None


@contextlib.contextmanager
def _ignoring_signals() -> Iterator[None]:
    """The script is over here, and a signal to the job is for the ranks on which it still runs."""
    with contextlib.ExitStack() as restoring:
        if _settings and threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if (handler := signal.signal(number, signal.SIG_IGN)) is not None:
                    restoring.callback(signal.signal, number, handler)
        yield


def _abort_if_failed_before_init() -> None:
    """An uncaught exception may have ended this rank, while the others wait in `init()`."""
    if _settings or not hasattr(sys, "last_value") or hasattr(sys, "ps1"):
        return
    launcher = find_launcher()
    if (
        launcher
        and launcher.speaks_mpi
        and launcher.size != 1
        and (mpi.is_running() or leaves_others_waiting())
    ):
        log.logger.error("a rank failed before it had joined the job; aborting the job.")
        mpi.abort(1)


def forget_in_child() -> None:
    global _job, _settings
    _job = _settings = None
