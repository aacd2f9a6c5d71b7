"""Who is in a job, and how they reach each other before they have an engine."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from distopt import _core
from distopt.world.settings import Settings

T = TypeVar("T")


class Bootstrap(ABC):
    """The job, or a part of it. All of its ranks make each call that involves the others."""

    rank: int
    size: int

    @abstractmethod
    def allgather(self, own: T) -> list[T]:
        """For a few bytes of plain data."""

    @abstractmethod
    def begin_barrier(self) -> Callable[[], bool]:
        """Returns what tells, without waiting, whether all ranks have begun it."""

    @abstractmethod
    def duplicate(self, settings: Settings) -> Bootstrap:
        """The same ranks, with messages of their own. This is where a rank waits for the others."""

    @abstractmethod
    def split(self, part: int | None) -> contextlib.AbstractContextManager[Bootstrap | None]:
        """The ranks that pass the same `part`, in their order, or None for None."""

    @abstractmethod
    def on_this_host(self) -> contextlib.AbstractContextManager[Bootstrap]:
        """The ranks that can share memory with this one, in their order."""

    @abstractmethod
    def network(self) -> _core.Network:
        """For one engine."""

    @property
    @abstractmethod
    def allows_threads(self) -> bool:
        """Whether the engine may use the network while another thread of this process does."""

    @abstractmethod
    def aborter(self) -> _core.Abort:
        """What ends every process of the whole job, also from a thread without the GIL."""

    @abstractmethod
    def drop_messages(self) -> None:
        """Those that have arrived for an engine that is broken."""

    @abstractmethod
    def close(self) -> None: ...
