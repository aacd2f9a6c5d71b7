"""A set of ranks, connected."""

from __future__ import annotations

import collections
import contextlib
from dataclasses import dataclass, field
from typing import Protocol

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.world import deadlines, topology
from distopt.world.bootstrap import Bootstrap
from distopt.world.segment import NO_SEGMENT, open_segment
from distopt.world.settings import Settings

# ZeroMQ drops what is unread when a connection ends, and others may have yet to read this rank's
# last message. So a closed group's connections last until the exit, or until many more have closed.
_lingering: collections.deque[_core.Network] = collections.deque(maxlen=16)


class Backend(Protocol):
    """What moves some of a group's tensors in place of the core, such as torch.distributed."""

    def flush(self) -> None:
        """Finishes the work that may still need the engine."""

    def close(self) -> None:
        """Called once the engine has closed or broken."""


@dataclass(frozen=True, eq=False)
class Group:
    place: topology.Place
    engine: _core.Engine
    transport: str
    bootstrap: Bootstrap | None  # None for a group of one
    settings: Settings
    own_rank: int  # in the whole job
    neighbours: tuple[int, ...] = (0,)  # the group's ranks on this host
    mesh: _core.Network | None = None  # if the group has connections of its own
    backends: list[Backend] = field(default_factory=list)

    @staticmethod
    def alone(settings: Settings, own_rank: int = 0) -> Group:
        place, hosts = topology.place_alone()
        wiring = _core.Wiring(0, [0], None, NO_SEGMENT, False)
        engine = _core.Engine(wiring, hosts, deadlines.limits_of(settings, True))
        return Group(place, engine, "none", None, settings, own_rank)

    @staticmethod
    def connect(members: Bootstrap, settings: Settings, world: Group | None = None) -> Group:
        """All of `members` call this. A process set has the whole job as its `world`."""
        own_rank = world.own_rank if world else members.rank
        if members.size == 1:
            return Group.alone(settings, own_rank)
        bootstrap = members.duplicate(settings)
        with bootstrap.deadline(settings):
            place, engine, transport, neighbours, mesh = _connect(bootstrap, settings, world)
        return Group(place, engine, transport, bootstrap, settings, own_rank, neighbours, mesh)

    @property
    def spans_hosts(self) -> bool:
        return self.place.local_size < self.place.size

    def flush(self) -> None:
        """Call this before the rank joins or leaves."""
        for backend in self.backends:
            backend.flush()

    def close(self) -> None:
        """Waits until the others know that this rank has left, and closes the bootstrap."""
        try:
            self.engine.wait_until_closed()
            if self.bootstrap and self.engine.closed:
                self.bootstrap.close()
                _lingering.extend(filter(None, [self.mesh]))
        finally:
            while self.backends:
                self.backends.pop().close()


def _connect(
    bootstrap: Bootstrap, settings: Settings, world: Group | None
) -> tuple[topology.Place, _core.Engine, str, tuple[int, ...], _core.Network | None]:
    by_rank = bootstrap.allgather({"TRANSPORT": settings.transport, "NETWORK": settings.network})
    for name, first in by_rank[0].items():
        if others := [rank for rank, each in enumerate(by_rank) if each[name] != first]:
            bootstrap.close()
            raise DistoptError(
                f"DISTOPT_{name} is {first!r} on rank 0 but {by_rank[others[0]][name]!r} on "
                f"rank {others[0]}. Have the launcher pass the same value to every rank."
            )
    with bootstrap.on_this_host() as local, contextlib.ExitStack() as until_mapped:
        place, hosts, host_of = topology.discover(bootstrap, local)
        neighbours = tuple(rank for rank, host in enumerate(host_of) if host == place.host)
        if settings.transport == "mpi":
            host_of, segment = [0] * place.size, NO_SEGMENT  # every rank talks to every other
        else:
            segment = until_mapped.enter_context(open_segment(bootstrap, local))
        crowded = (world.place if world else place).cores < 1
        network, library = _network_of(bootstrap, settings)
        wiring = _core.Wiring(place.rank, host_of, network, segment, crowded)
        limits = deadlines.limits_of(settings, bootstrap.allows_threads)
        engine = _core.Engine(wiring, hosts, limits)
    transport = f"shared memory and {library}" if any(host_of) else "shared memory"
    mesh = None if library == bootstrap.library else network
    return place, engine, library if segment == NO_SEGMENT else transport, neighbours, mesh


def _network_of(bootstrap: Bootstrap, settings: Settings) -> tuple[_core.Network, str]:
    if settings.network in ("auto", bootstrap.library):
        return bootstrap.network(), bootstrap.library
    from distopt.world.zeromq import mesh  # which an MPI job does not otherwise pay for

    own, _ = mesh.connect(bootstrap.allgather, bootstrap.rank, settings)
    return own.channel(1, list(range(bootstrap.size))), "zeromq"
