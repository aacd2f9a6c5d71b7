"""Rank processes that run one test after another, since starting them takes seconds."""

import socket
import subprocess
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle

from harness.launchers import kill_tree

SIZE = 4
_START_SECONDS = 60


class RanksFailed(Exception):
    pass


class Pool:
    def __init__(self, launcher, env):
        self.env = env
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        address = str(Path(self._folder.name, "socket"))
        self._output = open(Path(self._folder.name, "output"), "ab+")  # noqa: SIM115
        self._output_seen = 0
        self._connections = {}
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(address)
            server.listen(SIZE)
            server.settimeout(_START_SECONDS)
            self._process = launcher.start(
                SIZE,
                ["-m", "harness.rank", address],
                env,
                stdout=self._output,
                stderr=subprocess.STDOUT,
            )
            try:
                for _ in range(SIZE):
                    connection = Connection(server.accept()[0].detach())
                    self._connections[connection.recv()] = connection
            except (TimeoutError, EOFError):
                self._give_up("The ranks did not start.")

    @property
    def is_alive(self):
        return not self._output.closed

    def run(self, function, arguments, size, transport, timeout):
        """Calls `function(**arguments)` on the first `size` ranks."""
        where = (function.__module__, function.__name__)
        task = (where, cloudpickle.dumps(arguments), size, transport, timeout)
        waiting = {self._connections[rank]: rank for rank in range(size)}
        for connection in waiting:
            connection.send(task)
        failures, must_restart = [], False
        deadline = time.monotonic() + timeout + 2
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            if not ready:
                self._give_up(*failures, f"Ranks {sorted(waiting.values())} took over {timeout} s.")
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    failure, is_broken = connection.recv()
                except (EOFError, ConnectionError):
                    self._give_up(*failures, f"Rank {rank} died.")
                must_restart |= is_broken
                if failure:
                    failures.append(f"On rank {rank}:\n{failure}")
        print(self._new_output(), end="")
        if must_restart:
            self._kill()
        if failures:
            raise RanksFailed("\n".join(failures))

    def close(self):
        if not self.is_alive:
            return
        for connection in self._connections.values():
            connection.close()
        try:
            status = self._process.wait(60)
        except subprocess.TimeoutExpired:
            status = "none in 60 s"
        if status != 0:
            self._give_up(f"The ranks ended with status {status}.")
        self._kill()

    def _new_output(self):
        self._output.seek(self._output_seen)
        data = self._output.read()
        self._output_seen += len(data)
        return data.decode(errors="replace")

    def _give_up(self, *reasons):
        output = self._new_output()
        self._kill()
        raise RanksFailed("\n".join([*reasons, output]))

    def _kill(self):
        kill_tree(self._process)
        for connection in self._connections.values():
            connection.close()
        self._output.close()
        self._folder.cleanup()
