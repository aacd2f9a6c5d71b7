"""The launcher's end of the agent on each host."""

import contextlib
import json
import math
import queue
import shlex
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import psutil

from distopt.base.errors import DistoptError
from distopt.launching import agent
from distopt.launching.signals import PASSED_ON

_LAST_WORDS_BYTES = 200
_SILENT_SECONDS = 600  # as the core allows a rank

Events = queue.Queue[list[Any]]


class Host:
    """Its agent's reports join `events`, as do "said" for what ssh prints, and at last "gone"."""

    def __init__(
        self,
        name: str,
        ranks: range,
        ssh: Sequence[str],
        environment: Mapping[str, str],
        input: int | None,
    ) -> None:
        """`input` is a descriptor for rank 0, if that runs here."""
        self.name, self.ranks = name, ranks
        self.is_local = _is_local(name)
        command = [sys.executable, "-I", "-S", agent.__file__]
        if not self.is_local:
            command = ["ssh", *ssh, name, f"exec {shlex.join(command)}"]
        self._input = input if self.is_local and 0 in ranks else None
        # A scheduler signals every process, and the ranks would die with their agent or its ssh.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=() if self._input is None else [self._input],
                start_new_session=True,  # a terminal's Ctrl-C is the launcher's to pass on
            )
        except OSError as error:
            raise DistoptError(f"cannot run {command[0]} for {name}: {error.strerror}.") from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # An ssh that hangs takes no orders, which must not hold up the other hosts.
        self._orders = queue.SimpleQueue[bytes]()
        threading.Thread(target=self._write, args=[self._process.stdin], daemon=True).start()

    def start(
        self, command: list[str], shared: Mapping[str, str], own: list[Any], events: Events
    ) -> None:
        """The environment travels here, and so never stands on a command line."""
        self.order(command, shared, own, subprocess.DEVNULL if self._input is None else self._input)
        threading.Thread(
            target=self._read, args=[self._process.stdout, events], daemon=True
        ).start()

    def order(self, *order: Any) -> None:
        self._orders.put(json.dumps(order).encode() + b"\n")

    def stop(self) -> None:
        """The agent kills what is left, and ends."""
        self._orders.put(b"")

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        kill_with_descendants(self._process)

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:
            while order := self._orders.get():
                pipe.write(order)
                pipe.flush()

    def _read(self, pipe: IO[bytes], events: Events) -> None:
        with pipe:
            for line in pipe:
                said, mark, report = line.partition(agent.MARK)
                if said:
                    events.put(["said", self.ranks[0], said])
                if not mark:
                    continue
                try:
                    events.put(json.loads(report))
                except ValueError:  # the host was lost in mid-line, and ssh may have said why
                    events.put(["said", self.ranks[0], report[-_LAST_WORDS_BYTES:]])
        events.put(["gone", self.ranks[0]])


def ssh_options(timeout_seconds: float | None) -> list[str]:
    """A terminal would echo the environment. A host that is lost with all ranks tells nobody."""
    interval = math.ceil((timeout_seconds or _SILENT_SECONDS) / 10)
    return ["-T", "-o", f"ServerAliveInterval={interval}", "-o", "ServerAliveCountMax=10"]


def kill_with_descendants(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        kill_all(descendants_of(process.pid))
        process.kill()
    process.wait()


def descendants_of(pid: int) -> set[psutil.Process]:
    try:
        return set(psutil.Process(pid).children(recursive=True))
    except psutil.NoSuchProcess:
        return set()


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _is_local(name: str) -> bool:
    own = socket.gethostname().lower()
    addresses = {each.address for found in psutil.net_if_addrs().values() for each in found}
    return name.lower() in ("localhost", own, own.partition(".")[0], *addresses)
