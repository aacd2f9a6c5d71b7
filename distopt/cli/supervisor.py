"""Runs mpirun, and passes on its output, the signals and its exit status."""

import ctypes
import math
import os
import select
import signal
import subprocess
import time
from pathlib import Path

import psutil

from distopt.base.errors import DistoptError
from distopt.cli.mpirun import Invocation
from distopt.launching.foreground import is_in_background
from distopt.launching.hosts import descendants_of, kill_all
from distopt.launching.output import standard_streams
from distopt.launching.signals import CLOSING_SECONDS, Signals
from distopt.launching.starter import SUBSTITUTES

_PR_SET_PDEATHSIG = 1


class Supervisor:
    def __init__(self, invocation: Invocation, size: int, folders: list[Path], timed: bool) -> None:
        self.timed_out = False
        self._invocation = invocation
        self._size = size
        self._streams = standard_streams(invocation.tag, folders, timed)
        self._signals = Signals(self._pass_on, self._end_job)
        self._is_starting = True
        self._have_all_vanished = False
        self._start_by = self._abort_by = self._kill_at = math.inf
        self._descendants: set[psutil.Process] = set()
        self._mpirun: subprocess.Popen[bytes] | None = None

    def run(self, start_timeout: float) -> int:
        """The job's exit status."""
        self._signals.listen()
        self._mpirun = mpirun = self._start()
        if self._signals.status:
            self._end_job()
        assert mpirun.stdout and mpirun.stderr
        pipes = dict(zip((mpirun.stdout, mpirun.stderr), self._streams, strict=True))
        self._start_by = time.monotonic() + (start_timeout or math.inf)
        while True:
            has_ended = mpirun.poll() is not None
            # An ssh that stays behind for later logins keeps the pipes open.
            ready = select.select(list(pipes), [], [], 0 if has_ended else 0.1 if pipes else 0.005)
            for pipe in ready[0]:
                if data := os.read(pipe.fileno(), 2**16):
                    pipes[pipe].feed(data)
                else:
                    del pipes[pipe]
            if has_ended and not ready[0]:
                break
            for stream in self._streams:
                stream.show_half_lines()
            if self._is_starting and not ready[0]:
                self._watch_start(mpirun)
            self._watch_end(mpirun)
        for stream in self._streams:
            stream.close()
        if status := self._status(mpirun.returncode):
            kill_all(self._descendants)  # launchers leave behind an ssh that hangs
        return status

    def _watch_start(self, mpirun: "subprocess.Popen[bytes]") -> None:
        if not self.not_started():
            self._is_starting = False
            self._descendants |= descendants_of(mpirun.pid)
        elif time.monotonic() > self._start_by:
            self._is_starting, self.timed_out = False, True
            self._end_job()

    def _watch_end(self, mpirun: "subprocess.Popen[bytes]") -> None:
        now = time.monotonic()
        if any(stream.tells_of_abort for stream in self._streams):
            # Open MPI would wait for a host that is cut off, until TCP gives up.
            self._abort_by = min(self._abort_by, now + CLOSING_SECONDS)
        vanished = sum(len(stream.vanished) for stream in self._streams)
        if vanished == self._size and not self._have_all_vanished:
            self._have_all_vanished = True
            self._send(signal.SIGTERM)  # which ends a grace that no rank is left to use
        if now > self._abort_by:
            self._kill_at = 0
        if not all(stream.has_reader for stream in self._streams):
            self._end_job()
        if now > self._kill_at:
            mpirun.kill()

    def _start(self) -> "subprocess.Popen[bytes]":
        prctl = ctypes.CDLL(None).prctl
        # What makes the launcher end the ranks, whatever signals they handle.
        fatal = signal.SIGTERM if self._invocation.is_open_mpi else signal.SIGKILL
        try:
            return subprocess.Popen(
                self._invocation.command,
                env=self._invocation.environment,
                stdin=subprocess.DEVNULL if is_in_background() else None,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                # A terminal's Ctrl-C would otherwise reach mpirun twice, which means "at once".
                start_new_session=True,
                # No job outlives a distoptrun that is killed.
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(fatal)),
            )
        except OSError as error:
            program = self._invocation.command[0]
            raise DistoptError(f"cannot run {program}: {error.strerror}.") from error

    def not_started(self) -> list[int]:
        return sorted(set(range(self._size)).difference(*(one.started for one in self._streams)))

    def _pass_on(self, number: int) -> None:
        if self._signals.status and self.not_started():
            self._end_job()
        else:
            self._send(number)

    def _send(self, number: int) -> None:
        if self._mpirun:
            substitutes = SUBSTITUTES if self._invocation.is_open_mpi else {}
            self._mpirun.send_signal(substitutes.get(number, number))

    def _end_job(self) -> None:
        if self._mpirun and self._kill_at == math.inf:
            self._kill_at = time.monotonic() + CLOSING_SECONDS
            self._descendants |= descendants_of(self._mpirun.pid)
            self._mpirun.terminate()

    def _status(self, status: int) -> int:
        if not all(stream.has_reader for stream in self._streams):
            return 128 + signal.SIGPIPE
        if self._signals.status and (status or self._kill_at < math.inf):
            return self._signals.status
        if self._kill_at < math.inf:
            return 1
        return status if status >= 0 else 128 - status
