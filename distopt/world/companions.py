"""What an adapter keeps beside a group's engine, and must wind up with it."""

from threading import Thread
from typing import Protocol

from distopt.world.group import Group


class Companion(Protocol):
    def settle(self) -> None:
        """Finishes the work that may still need the engine. Called before a join or leaving."""

    def close(self) -> None:
        """Called once the engine has closed or broken."""


_companions: dict[Group, list[Companion]] = {}
_still_closing: list[Thread] = []
_LAST_SECONDS = 30.0


def attach(group: Group, companion: Companion) -> None:
    _companions.setdefault(group, []).append(companion)


def settle(group: Group) -> None:
    for companion in _companions.get(group, ()):
        companion.settle()


def close(group: Group) -> None:
    for companion in _companions.pop(group, ()):
        companion.close()


def await_at_exit(thread: Thread) -> None:
    """For one that may finish closing only once the other ranks have closed too."""
    _still_closing.append(thread)


def finish_closing() -> None:
    """Once all ranks exit. A thread that leaves C++ while Python finalises aborts the process."""
    for thread in _still_closing:
        thread.join(_LAST_SECONDS)
