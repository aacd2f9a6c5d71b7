"""When a rank that waits warns of a stall, and when it gives up."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from distopt import _core
from distopt.base.errors import StallError
from distopt.base.log import logger
from distopt.world.settings import Settings

T = TypeVar("T")


def limits_of(
    settings: Settings, idle_ranks_answer: bool, silence: float | None = None
) -> _core.Limits:
    return _core.Limits(
        warning=settings.stall_warning_seconds,
        timeout=settings.timeout_seconds,
        print_warnings=settings.warns_of_stalls and settings.log_level <= logging.WARNING,
        idle_ranks_answer=idle_ranks_answer,
        silence=silence,
        drop=settings.drop_seconds if settings.is_elastic else None,
    )


@contextlib.contextmanager
def alarm(awaited: str, settings: Settings, abort: _core.Abort) -> Iterator[None]:
    """For calls that block outside the engine, and that only an abort can end."""
    ticking = _core.Alarm(awaited, limits_of(settings, False), "DISTOPT_TIMEOUT_SECONDS", abort)
    try:
        yield
    finally:
        ticking.stop()


class Stall:
    """For a wait that Python polls."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._begin, self._warnings = settings, time.monotonic(), 0

    def check(self, describe: Callable[[float], str | None]) -> None:
        """`describe` takes the seconds so far, and gives None if nobody is late."""
        settings, waited = self._settings, time.monotonic() - self._begin
        is_over = settings.timeout_seconds and waited > settings.timeout_seconds
        if not (is_over or waited > (self._warnings + 1) * settings.stall_warning_seconds):
            return
        if (message := describe(waited)) is None:
            self._begin, self._warnings = time.monotonic(), 0
            return
        if is_over:
            raise StallError(f"{message} If they are only slow, raise DISTOPT_TIMEOUT_SECONDS.")
        if settings.warns_of_stalls:
            logger.warning("%s", message)
        self._warnings += 1


def wait_for_init(
    look: Callable[[], T | None], rank: int, settings: Settings, advice: Callable[[], str] = str
) -> T:
    """Calls `look` until it returns something, which it does once all ranks have come."""
    stall = Stall(settings)
    while not (found := look()):
        stall.check(
            lambda s: f"rank {rank} has waited {s:.0f} s for all ranks to call init().{advice()}"
        )
    return found
