"""What an adapter keeps beside a group's engine, and must wind up with it."""

from typing import Protocol

from distopt.world.group import Group


class Companion(Protocol):
    def settle(self) -> None:
        """Finishes the work that may still need the engine. Called before a join or leaving."""

    def close(self) -> None:
        """Called once the engine has closed or broken."""


_companions: dict[Group, list[Companion]] = {}


def attach(group: Group, companion: Companion) -> None:
    _companions.setdefault(group, []).append(companion)


def settle(group: Group) -> None:
    for companion in _companions.get(group, ()):
        companion.settle()


def close(group: Group) -> None:
    for companion in _companions.pop(group, ()):
        companion.close()
