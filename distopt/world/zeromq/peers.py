"""A bootstrap over the ranks' ZeroMQ sockets."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pickle
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

from distopt import _core
from distopt.world import deadlines, lifeline
from distopt.world.aborting import abort_announcement
from distopt.world.bootstrap import Bootstrap
from distopt.world.settings import Settings

T = TypeVar("T")

# Engines use the tags from 0 on, and the core -1.
_GATHER_TAG, _BARRIER_TAG, _EXCHANGE_TAG, _NOTE_TAG = -2, -3, -4, -5
_ANYONE = -1
_SECONDS_BETWEEN_SIGNALS = 0.05


class Peers(Bootstrap):
    library = "zeromq"
    allows_threads = True
    is_open = True

    def __init__(
        self, mesh: _core.Mesh, hosts: Sequence[str], own: int, ranks: list[int], name: str = ""
    ) -> None:
        """`own`, `ranks` and the positions in `hosts` are ranks of the whole mesh."""
        self.rank, self.size = ranks.index(own), len(ranks)
        self._mesh, self._hosts, self._own, self._ranks, self._name = mesh, hosts, own, ranks, name
        self._channel = mesh.channel(channel_named(name), ranks)
        self._offspring = Counter[tuple[int, ...]]()

    def allgather(self, own: T) -> list[T]:
        steps = self._gather(own, _GATHER_TAG, _SECONDS_BETWEEN_SIGNALS)
        return next(filter(None, steps))

    def begin_barrier(self) -> Callable[[], bool]:
        steps = self._gather(None, _BARRIER_TAG, 0.001)
        return lambda: next(steps, True) is not None

    def duplicate(self, settings: Settings) -> Peers:
        deadlines.wait_for_init(self.begin_barrier(), self.rank, settings)
        return self._part(range(self.size))

    @contextlib.contextmanager
    def split(self, part: int | None) -> Iterator[Peers | None]:
        members = [rank for rank, each in enumerate(self.allgather(part)) if each == part]
        yield None if part is None else self._part(members)

    @contextlib.contextmanager
    def on_this_host(self) -> Iterator[Peers]:
        hosts = enumerate(self._hosts[rank] for rank in self._ranks)
        yield self._part([rank for rank, host in hosts if host == self._hosts[self._own]])

    def post(self, note: object, rank: int, topic: int) -> None:
        self._channel.post(pickle.dumps(note), rank, _NOTE_TAG - topic)

    def take(self, topic: int) -> Any:
        data = self._channel.take(_ANYONE, _NOTE_TAG - topic, 0)
        return None if data is None else pickle.loads(data)

    def network(self) -> _core.Channel:
        return self._channel

    def aborter(self) -> _core.Abort:
        whole = self._mesh.channel(channel_named(""), list(range(len(self._hosts))))
        return _core.Abort(whole, False, abort_announcement(), lifeline.descriptor())

    def drop_messages(self) -> None:
        self._channel.drop_messages()

    def close(self) -> None:
        self.drop_messages()

    def _exchange(self, own: T, ranks: list[int]) -> list[T]:
        for rank in ranks:
            if rank != self.rank:
                self._channel.post(pickle.dumps(own), rank, _EXCHANGE_TAG)
        given = []
        for rank in ranks:
            take = functools.partial(self._channel.take, rank, _EXCHANGE_TAG)
            while rank != self.rank and (data := take(_SECONDS_BETWEEN_SIGNALS)) is None:
                continue
            given.append(own if rank == self.rank else pickle.loads(data or b""))
        return given

    def _part(self, ranks: Sequence[int]) -> Peers:
        """The members count alike how often they have made it, and so agree on a new name."""
        self._offspring[key := tuple(ranks)] += 1
        name = f"{channel_named(self._name)} {key} {self._offspring[key]}"
        return Peers(self._mesh, self._hosts, self._own, [self._ranks[r] for r in ranks], name)

    def _gather(self, own: T, tag: int, seconds: float) -> Generator[list[T] | None, None, None]:
        """Bruck's allgather. Yields None after each wait of `seconds`, and at last the result."""
        held: list[Any] = [own]  # of this rank and those after it
        while (count := len(held)) < self.size:
            sent = pickle.dumps(held[: self.size - count])
            self._channel.post(sent, (self.rank - count) % self.size, tag)
            while (
                data := self._channel.take((self.rank + count) % self.size, tag, seconds)
            ) is None:
                yield None
            held += pickle.loads(data)
        yield held[self.size - self.rank :] + held[: self.size - self.rank]


def channel_named(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little") | 1
