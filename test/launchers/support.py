"""What these tests share."""

import contextlib
import itertools
import os
import socket
import sys

from harness.launchers import NO_MPI, Launcher

SUM = "import distopt; distopt.init(); print('sum', distopt.allreduce(1, op=distopt.Sum))"
# With this, `jobs.run(program, None)` starts a plain process in which MPI cannot load.
PLAIN = Launcher("plain", (), NO_MPI.environment)
# Below those that Linux hands out, which another test's ranks could get before the job listens.
_ports = itertools.count(10000 + os.getpid() % 97 * 100)


def free_port():
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port := next(_ports))),
        ):
            return port


def variables(rank, size, port, host="localhost"):
    given = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": host, "MASTER_PORT": port}
    return {name: str(value) for name, value in given.items()}


def module_launcher(*words, prefix=()):
    """One that takes a script, to which `jobs` would give "-n N" and the interpreter too."""
    drop = ("sh", "-c", 'shift 3; exec $0 "$@"', " ".join(map(str, [sys.executable, "-m", *words])))
    return Launcher(words[0], (*prefix, *drop), NO_MPI.environment)
