"""Runs one host's ranks, and stands between them and the launcher.

It takes orders on its input and reports on its output, each a line of JSON, so it works alike over
ssh. When its input ends, as when the launcher is killed, it kills the ranks and all that they have
started. This file runs as a script of its own, without the package, so that it starts quickly.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

MARK = b"\x1edistopt "  # a remote shell's own files may print too
_VARIABLE = "_DISTOPT_AGENT"  # as in distopt/world/agent_line.py
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1
_LARGEST_PIPE_BYTES = 1 << 20
_reporting = threading.Lock()


def _report(*message: Any) -> None:
    line = MARK + json.dumps(message).encode() + b"\n"
    with _reporting, contextlib.suppress(OSError):
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


def _in_background(function: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _prepare_rank() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)


class _Rank:
    def __init__(
        self, rank: int, command: list[str], environment: dict[str, str], input: int
    ) -> None:
        self._rank = rank
        self._listener, name = socket.socket(socket.AF_UNIX), f"distopt-{os.urandom(16).hex()}"
        self._listener.bind(f"\0{name}")
        self._listener.listen()
        self._line: socket.socket | None = None
        self._lines: dict[socket.socket, threading.Thread] = {}  # each with its reader
        self._relaying = threading.Lock()
        self._process = subprocess.Popen(
            command,
            env={**environment, _VARIABLE: name},
            stdin=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=_prepare_rank,
        )
        outputs = self._process.stdout, self._process.stderr
        self._pipes = [pipe.fileno() for pipe in outputs if pipe]

    def watch(self) -> threading.Thread:
        """Only once all ranks have been forked, which is unsafe beside threads."""
        for stream, pipe in enumerate(self._pipes):
            os.set_blocking(pipe, False)
            _in_background(self._follow_output, stream)
        _in_background(self._accept)
        return _in_background(self._await_end)

    def answer(self, value: Any) -> None:
        if self._line:
            with contextlib.suppress(OSError):
                self._line.sendall(json.dumps(value).encode() + b"\n")

    def signal(self, number: int) -> None:
        """To its whole session, since a wrapper such as `timeout` makes a group of its own."""
        groups = set()
        for process in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if os.getsid(process) == self._process.pid:
                    groups.add(os.getpgid(process))
        for group in groups:
            with contextlib.suppress(OSError):
                os.killpg(group, number)

    def _follow_output(self, stream: int) -> None:
        (poller := select.poll()).register(self._pipes[stream], select.POLLIN)
        while poller.poll() and self._relay_output(stream):
            continue

    def _relay_output(self, stream: int) -> bool:
        """All that the pipe holds now. False at its end."""
        with self._relaying, contextlib.suppress(BlockingIOError):
            if not (data := os.read(self._pipes[stream], _LARGEST_PIPE_BYTES)):
                return False
            _report("output", self._rank, stream, data.decode("latin-1"))
        return True

    def _accept(self) -> None:
        while line := self._listener.accept()[0]:
            credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("iII", credentials)[1] == os.geteuid():
                self._lines[line] = _in_background(self._relay_messages, line)
            else:
                line.close()

    def _relay_messages(self, line: socket.socket) -> None:
        with line, line.makefile("rb") as messages, contextlib.suppress(OSError, ValueError):
            for message in messages:
                # An empty line is how the core unties a rank.
                kind, *values = json.loads(message.strip() or b'["untied"]')
                self._line = line
                _report(kind, self._rank, *values)

    def _await_end(self) -> None:
        # Not collected, so that no other process can get the number of its group.
        ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        assert ended
        self.drain()
        sign = 1 if ended.si_code == os.CLD_EXITED else -1
        _report("ended", self._rank, sign * ended.si_status)

    def drain(self) -> None:
        """Relays what has been written, without waiting for a child that holds the other end."""
        for stream in range(len(self._pipes)):
            self._relay_output(stream)
        for line, reader in list(self._lines.items()):
            with contextlib.suppress(OSError):
                line.shutdown(socket.SHUT_RD)
            reader.join()


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    orders = map(json.loads, sys.stdin.buffer)
    if not (order := next(orders, None)):
        return
    command, shared, own_variables, input = order
    ranks = {
        rank: _Rank(
            rank, command, {**os.environ, **shared, **own}, subprocess.DEVNULL if rank else input
        )
        for rank, own in own_variables
    }
    watchers = [rank.watch() for rank in ranks.values()]
    try:
        for kind, value, chosen in orders:
            for rank in ranks.values() if chosen is None else [ranks[chosen]]:
                (rank.signal if kind == "signal" else rank.answer)(value)
    finally:
        for rank in ranks.values():
            rank.signal(signal.SIGKILL)
        for watcher in watchers:
            watcher.join(5)
        for rank in ranks.values():
            rank.signal(signal.SIGKILL)  # for what was forked meanwhile
            rank.drain()
    os._exit(0)  # a reader may be in the middle of a report


if __name__ == "__main__":
    main()
