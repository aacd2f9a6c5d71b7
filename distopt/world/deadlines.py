"""When a rank that waits warns of a stall, and when it gives up."""

import contextlib
import logging
from collections.abc import Iterator

from distopt import _core
from distopt.world.settings import Settings


def limits_of(
    settings: Settings, idle_ranks_answer: bool, silence: float | None = None
) -> _core.Limits:
    return _core.Limits(
        warning=settings.stall_warning_seconds,
        timeout=settings.timeout_seconds,
        print_warnings=settings.warns_of_stalls and settings.log_level <= logging.WARNING,
        idle_ranks_answer=idle_ranks_answer,
        silence=silence,
    )


@contextlib.contextmanager
def alarm(awaited: str, settings: Settings, abort: _core.Abort) -> Iterator[None]:
    """For calls that block outside the engine, and that only an abort can end."""
    ticking = _core.Alarm(awaited, limits_of(settings, False), "DISTOPT_TIMEOUT_SECONDS", abort)
    try:
        yield
    finally:
        ticking.stop()
