"""A rank's connection to distopt's own launcher, by way of the agent on its host.

Each message is a line of JSON. distopt/launching/job.py has their meanings.
"""

import contextlib
import functools
import json
import os
import select
import socket
import threading
from typing import Any

from distopt.base.errors import DistoptError

VARIABLE = "_DISTOPT_AGENT"  # the name of its socket, as in distopt/launching/agent.py

_sending = threading.Lock()


def exists() -> bool:
    return VARIABLE in os.environ


def send(kind: str, *values: Any) -> None:
    message = json.dumps([kind, *values]).encode() + b"\n"
    with _sending:  # a long one leaves in parts, and an elastic rank's heartbeat has its own thread
        connection().sendall(message)


def receive(seconds: float | None) -> Any:
    """The answer to the last message, or None if it has not come in time."""
    poller = select.poll()  # select() fails in a script that has over 1,024 files open
    poller.register(connection(), select.POLLIN)
    if not poller.poll(None if seconds is None else seconds * 1000):
        return None
    with connection().makefile("rb") as lines:
        return json.loads(lines.readline())


def ask(*question: Any) -> Any:
    """Of an elastic job's coordinator."""
    send("ask", *question)
    return receive(None)


def report_failure(text: str, follows_from_others: bool) -> None:
    """So that the launcher can name the first cause last."""
    if exists():
        with contextlib.suppress(OSError, DistoptError):
            send("failed", text, follows_from_others)


@functools.cache
def connection() -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    try:
        line.connect(f"\0{os.environ[VARIABLE]}")
    except OSError as error:
        line.close()
        raise DistoptError(
            f"This process was started by distoptrun, but cannot reach it ({error.strerror}). A "
            "container that it starts must share the host's network, and run as the same user."
        ) from error
    return line


def _let_go_in_child() -> None:
    global _sending
    _sending = threading.Lock()
    if connection.cache_info().currsize:
        connection().close()
        connection.cache_clear()


os.register_at_fork(after_in_child=_let_go_in_child)
