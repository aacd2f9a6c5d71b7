"""`elastic.run`: calls the function anew in each generation, and acts on what a commit finds."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, NamedTuple, NoReturn, ParamSpec, TypeVar

import numpy as np

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLREDUCE
from distopt.base.log import logger
from distopt.collectives.arguments import Max
from distopt.collectives.objects import allgather_object
from distopt.elastic.state import State
from distopt.world import generations, lifecycle

Given = TypeVar("Given", bound=State)
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

TERMINATED = 128 + signal.SIGTERM


class HostsUpdatedInterrupt(RuntimeError):
    """`commit()` raises it when ranks are to join or leave, and `elastic.run` catches it."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__("The job's ranks are changing. Let this exception reach elastic.run.")
        self.skip_sync = skip_sync


def run(
    func: Callable[Concatenate[Given, Arguments], Result],
) -> Callable[Concatenate[Given, Arguments], Result]:
    """Decorates the function that trains. Its first argument is the state.

    All ranks get the same state, from its checkpoint if it has one, and the function is called.
    When a rank is lost or added, the state goes back to its last commit, and the function is called
    again, from its top. An error of the script's own is raised as it is.

    >>> @run
    ... def train(state):
    ...     while state.step < 1000:
    ...         update(state)
    ...         state.step += 1
    ...         state.commit()
    """

    @functools.wraps(func)
    def elastic_function(state: Given, /, *args: Any, **kwargs: Any) -> Result:
        if not isinstance(state, State):
            raise TypeError(
                f"The first argument of {func.__name__} must be a state, such as an "
                f"elastic.ObjectState, not {type(state).__name__}."
            )
        call = functools.partial(func, state, *args, **kwargs)
        return call() if state._meet_others else _Run(state).to_the_end(call)

    return elastic_function


class _Due(NamedTuple):
    """On any rank."""

    commits: int
    change: bool
    stop: bool
    checkpoint: bool
    is_writing: bool
    has_write_failed: bool


class _Run:
    def __init__(self, state: State) -> None:
        lifecycle.current_place()
        self._state, self._saver, self._seat = state, state._saver, lifecycle.seat()
        self._has_sigterm = self._is_saving = False
        self._entered_as: int | None = None  # until the generation's first commit
        self._process = os.getpid()

    def to_the_end(self, call: Callable[[], Result]) -> Result:
        self._state._begin()
        with self._in_charge():
            result = self._through_generations(call)
        if self._has_sigterm and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.raise_signal(signal.SIGTERM)  # it came during the last save
        return result

    def _through_generations(self, call: Callable[[], Result]) -> Result:
        is_reset = lifecycle.is_newcomer()
        while True:
            try:
                self._enter_generation(is_reset)
                return self._finish(call())
            except Exception as error:
                # Launchers send SIGTERM to a loader's workers too, and the loader then raises.
                is_stopping = self._has_sigterm and not self._is_saving
                if is_stopping and not self._seat:
                    self._stop(self._state._write_alone)
                is_change = self._seat and isinstance(error, HostsUpdatedInterrupt)
                if not (is_change or is_stopping or generations.is_loss(error)):
                    raise
                logger.info("going back to the last commit. %s", error)
            generations.leave()
            is_reset = True

    def _enter_generation(self, is_reset: bool) -> None:
        state, seat = self._state, self._seat
        self._is_saving = True  # or restoring: an error in there is none of the loader's
        if lifecycle.is_newcomer():
            generations.join_next(lambda: self._has_sigterm)
        held = max(allgather_object(seat.commit if seat else -1, "elastic.run"))
        generations.start()
        state._enter_generation(is_reset)
        state._has_been_shared, self._entered_as = True, state._summary()
        if seat:
            if seat.jobs_commit > 0 and held < 0 and not state._commits:
                raise DistoptError(
                    "Every rank that held the state is lost, and there is no checkpoint. Give the "
                    "state a folder, with checkpoint=."
                )
            seat.commit = held if held >= 0 else state._commits
        if (due := self._agree()) and due.stop:
            self._stop(state._write)
        if seat and seat.failure:
            state._write()
            saved = f" The state is saved in {str(self._saver.folder)!r}." if self._saver else ""
            raise DistoptError(seat.failure + saved)
        self._is_saving = False

    def _finish(self, result: Result) -> Result:
        self._state._settle()
        if due := self._agree("the end of elastic.run"):
            self._state._merge()
        if due and due.stop:
            self._stop(self._state._write_last)
        self._state._write_last()
        if self._seat:
            self._seat.finish()
        if self._saver:
            self._saver.close()
        return result

    def _meet_others(self, commits: bool) -> None:
        """The agreement comes first: only then is the update known to be whole on this rank."""
        state = self._state
        state._settle()
        state._check(commits)
        due = self._agree()
        if due and due.has_write_failed and self._saver:
            self._saver.cancel()
        writes = bool(due and due.checkpoint and not due.is_writing)
        if is_shared := writes or bool(due and (due.change or due.stop)):
            state._merge()
        if commits or is_shared:
            state._commit()
            # A loop that commits at its top must not seem to advance while it crashes.
            is_repeat = self._entered_as is not None and self._entered_as == state._summary()
            self._entered_as = None
            if self._seat and not is_repeat:
                self._seat.commit += 1
        if due and due.stop:
            self._stop(state._write)
        if due and due.change:
            raise HostsUpdatedInterrupt
        if writes:
            state._write(is_awaited=False)

    def _agree(self, name: str = "commit") -> _Due | None:
        """None while some rank is in `join()`, since nothing can be done without it."""
        saver, change = self._saver, bool(self._seat and self._seat.has_news)
        writing = (saver.is_due, saver.is_busy, saver.has_failed) if saver else (0, 0, 0)
        table = np.array([self._state._commits, change, self._has_sigterm, *writing], np.int64)
        request = _core.Request(ALLREDUCE, [table], None, name, Max)
        lifecycle.current_world().engine.run(request)
        due = _Due(*table.tolist())
        self._state._commits = due.commits
        return None if request.joined else due

    def _stop(self, save: Callable[[], None]) -> NoReturn:
        """In an elastic job, the ranks that were not sent the signal go on."""
        self._is_saving = True
        if self._has_sigterm:  # a loader's handler would raise for each worker that has got it too
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        save()
        own_saver = self._saver if lifecycle.current_place().rank == 0 else None
        if own_saver:
            logger.warning("after SIGTERM, the state is saved in %r.", str(own_saver.folder))
        if self._seat and not self._has_sigterm:
            raise HostsUpdatedInterrupt
        if own_saver:
            own_saver.close()
        generations.leave()
        raise SystemExit(TERMINATED)

    @contextlib.contextmanager
    def _in_charge(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            self._state._meet_others = self._meet_others
            undo.callback(setattr, self._state, "_meet_others", None)
            if self._saver:
                undo.callback(self._saver.stop)
            if self._saver and threading.current_thread() is threading.main_thread():
                scripts = signal.getsignal(signal.SIGTERM)
                signal.signal(signal.SIGTERM, functools.partial(self._on_sigterm, scripts))
                undo.callback(signal.signal, signal.SIGTERM, scripts or signal.SIG_DFL)
            yield

    def _on_sigterm(self, scripts_handler: Any, *details: Any) -> None:
        if os.getpid() != self._process:  # a pool ends its workers this way
            signal.signal(signal.SIGTERM, scripts_handler or signal.SIG_DFL)
            return signal.raise_signal(signal.SIGTERM)
        self._has_sigterm = True
        if callable(scripts_handler):
            scripts_handler(*details)
