"""Who is in a job, and how they reach each other before they have an engine."""

from __future__ import annotations

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from distopt import _core
from distopt.base.errors import MismatchError
from distopt.world.deadlines import alarm, limits_of
from distopt.world.settings import Settings

T = TypeVar("T")


class Bootstrap(ABC):
    """The job, or a part of it. All of its ranks make each call that involves the others.

    Of those, the ones that take no `Settings` would wait for ever, so make them in a `deadline`.
    """

    rank: int
    size: int
    library: str  # that its `network` is made of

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

    def deadline(
        self, settings: Settings, awaited: str = "all ranks to connect"
    ) -> contextlib.AbstractContextManager[None]:
        """For calls to which all ranks are known to have come, so that a late one has stopped."""
        seconds = settings.timeout_seconds or limits_of(settings, False).silence
        limited = dataclasses.replace(settings, timeout_seconds=seconds)
        return alarm(awaited, limited, self.aborter())

    @contextlib.contextmanager
    def subset(self, ranks: list[int], settings: Settings, what: str) -> Iterator[Bootstrap]:
        """These ranks call this, and the others need not. The script has given them as `what`."""
        with alarm(f"all ranks in {what} to come", settings, self.aborter()):
            self._require_one_list(ranks, what)
            chosen = self if ranks == list(range(self.size)) else self._part(ranks)
        try:
            yield chosen
        finally:
            if chosen is not self:
                chosen.close()

    @abstractmethod
    def post(self, note: object, rank: int, topic: int) -> None:
        """Leaves a few bytes for one rank, without waiting. `topic` is 0 or 1."""

    @abstractmethod
    def take(self, topic: int) -> Any:
        """A note from any rank, or None if none has arrived."""

    @abstractmethod
    def network(self) -> _core.Network:
        """For one engine."""

    @property
    @abstractmethod
    def allows_threads(self) -> bool:
        """Whether the engine may use the network while another thread of this process does."""

    @property
    @abstractmethod
    def is_open(self) -> bool:
        """False once the program has ended the library."""

    @abstractmethod
    def aborter(self) -> _core.Abort:
        """What ends every process of the whole job, also from a thread without the GIL."""

    @abstractmethod
    def drop_messages(self) -> None:
        """Those that have arrived for an engine that is broken."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _exchange(self, own: T, ranks: list[int]) -> list[T]:
        """An allgather among `ranks`, by a message from each to each."""

    @abstractmethod
    def _part(self, ranks: list[int]) -> Bootstrap:
        """Only these ranks call this."""

    def _require_one_list(self, ranks: list[int], what: str) -> None:
        """The ranks would otherwise hang, or number each other inconsistently."""
        own = f"{ranks!s:.200}", hash(tuple(ranks))
        for rank, given in zip(ranks, self._exchange(own, ranks), strict=True):
            if given != own:
                raise MismatchError(
                    f"Ranks disagree on {what}: {own[0]} on rank {self.rank}; {given[0]} on rank "
                    f"{rank}. All that are listed must pass the same list, in the same order."
                )
