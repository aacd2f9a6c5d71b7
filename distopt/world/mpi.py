"""Starts, finalises and aborts MPI, through mpi4py."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from distopt import _core
from distopt.errors import DistoptError
from distopt.settings import Settings
from distopt.world.launcher import (
    Launcher,
    announce_abort,
    check_before_start,
    check_world_size,
    end_other_ranks,
    leaves_others_waiting,
)

_started_here = False
_finalize_is_watched = False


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
    if cause := load():
        raise DistoptError(
            f"This process was started by {launcher.name if launcher else 'a launcher'}, but no "
            f"MPI library could be loaded ({cause}). Load your cluster's MPI module, or install "
            "distopt's `mpich` extra and start the job with its mpirun."
        )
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
        with alarm("all ranks to call init()", settings):
            MPI.Init_thread(MPI.THREAD_MULTIPLE)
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


def load() -> str | None:
    """Loads the library without starting MPI. If that fails, returns the cause."""
    if is_imported():
        return None
    try:
        import mpi4py

        # mpi4py would otherwise finalise in forked children too, and after a failure.
        mpi4py.rc.initialize = False
        mpi4py.rc.finalize = False
        from mpi4py import MPI  # noqa: F401
    except (ImportError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        chosen = os.environ.get("MPI4PY_LIBMPI")
        return f"{cause}; MPI4PY_LIBMPI is {chosen!r}" if chosen else cause
    return None


def allows_concurrent_calls() -> bool:
    from mpi4py import MPI

    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


def limits_of(settings: Settings, idle_ranks_answer: bool) -> _core.Limits:
    return _core.Limits(
        warning=settings.stall_warning_seconds,
        timeout=settings.timeout_seconds,
        print_warnings=settings.warns_of_stalls and settings.log_level <= logging.WARNING,
        idle_ranks_answer=idle_ranks_answer,
    )


@contextlib.contextmanager
def alarm(awaited: str, settings: Settings) -> Iterator[None]:
    """Gives stall warnings and the deadline to calls that block inside MPI."""
    by_signal = not is_running() and leaves_others_waiting()
    ticking = _core.Alarm(awaited, limits_of(settings, False), by_signal)
    try:
        yield
    finally:
        ticking.stop()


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
