"""Loads, starts, finalises and aborts MPI."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.world import lifeline
from distopt.world.aborting import abort_announcement, command_to_end_step, leaves_others_waiting
from distopt.world.deadlines import alarm
from distopt.world.launcher import Launcher, is_on_one_host
from distopt.world.mpi.matching import check_before_start, check_world_size
from distopt.world.settings import Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_started_here = False
_finalize_is_watched = False


@functools.cache
def can_load() -> bool:
    """Tried in another process: loading it here would decide whether a later import starts MPI."""
    trial = [sys.executable, "-c", "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI"]
    return subprocess.run(trial, capture_output=True).returncode == 0


def is_imported() -> bool:
    return "mpi4py.MPI" in sys.modules


def mpi() -> Any:
    """mpi4py's module, once it is imported."""
    return sys.modules["mpi4py.MPI"]


def is_running() -> bool:
    return is_imported() and mpi().Is_initialized() and not mpi().Is_finalized()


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
    if mpi().Is_finalized():
        raise DistoptError(
            "MPI was finalised, and cannot start again in this process. "
            "Remove the call to MPI.Finalize(), or call it last."
        )
    library = version()
    if not mpi().Is_initialized():
        if launcher:
            check_before_start(launcher, library)
        with alarm("all ranks to call init()", settings, aborter()), _closed_on_one_host():
            mpi().Init_thread(mpi().THREAD_MULTIPLE)
        _started_here = True
    if launcher:
        check_world_size(launcher, library, mpi().COMM_WORLD.size)
    if mpi().Query_thread() < mpi().THREAD_SERIALIZED:
        raise DistoptError(
            "MPI was started for a single thread, but distopt needs MPI_THREAD_SERIALIZED or "
            "MPI_THREAD_MULTIPLE. Leave mpi4py.rc.threads and mpi4py.rc.thread_level at their "
            "defaults, and use an MPI library with thread support."
        )
    if not _finalize_is_watched:
        # MPI_Finalize deletes the attributes of COMM_SELF before it does anything else.
        key = mpi().Comm.Create_keyval(delete_fn=lambda *_: before_finalize())
        mpi().COMM_SELF.Set_attr(key, None)
        _finalize_is_watched = True


@contextlib.contextmanager
def _closed_on_one_host() -> Iterator[None]:
    """Left to themselves, the libraries listen on every interface, whoever can reach them."""
    closing = {"UCX_TLS": "^tcp", "FI_TCP_IFACE": "lo", "OMPI_MCA_btl": "self,vader"}
    unset = [name for name in closing if is_on_one_host() and name not in os.environ]
    os.environ.update({name: closing[name] for name in unset})
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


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


def version() -> str:
    return str(mpi().Get_library_version())


def allows_threads() -> bool:
    return bool(mpi().Query_thread() == mpi().THREAD_MULTIPLE)


def network_of(comm: Intracomm) -> _core.Network:
    return _core.mpi_network(
        module_path=mpi().__file__,
        handle_bytes=mpi()._sizeof(mpi().Comm),
        communicator=comm.handle,
        byte_type=mpi().BYTE.handle,
        any_source=mpi().ANY_SOURCE,
    )


def was_started_here() -> bool:
    """Otherwise it is mpi4py or the program that finalises it."""
    return _started_here


def aborter() -> _core.Abort:
    """What ends every process of the job, also from a thread without the GIL."""
    network = network_of(mpi().COMM_WORLD) if is_running() else None
    by_signal = network is None and leaves_others_waiting()
    return _core.Abort(network, by_signal, abort_announcement(), lifeline.descriptor())


def abort(status: int) -> NoReturn:
    """Ends every process of the job at once, even before MPI has started."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    if not is_running() and (scancel := command_to_end_step()):
        _core.await_output()
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(scancel, timeout=30)
    aborter()(status)
