"""A set of ranks, connected."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.world import communicators, mpi, topology
from distopt.world.segment import NO_SEGMENT, open_segment
from distopt.world.settings import Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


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
    comm: Intracomm | None
    settings: Settings
    backends: list[Backend] = field(default_factory=list)

    @staticmethod
    def alone(settings: Settings) -> Group:
        place, hosts = topology.place_alone()
        wiring = _core.Wiring(0, [0], None, NO_SEGMENT, False)
        engine = _core.Engine(wiring, hosts, mpi.limits_of(settings, True))
        return Group(place, engine, "none", None, settings)

    @staticmethod
    def connect(members: Intracomm, settings: Settings, crowded: bool | None = None) -> Group:
        """All of `members` call this.

        `crowded` says whether the host has more ranks than cores. By default, only `members` count.
        """
        if members.size == 1:
            return Group.alone(settings)
        comm = communicators.duplicate(members, settings)
        with mpi.alarm("all ranks to connect", settings):
            return Group._connect(comm, settings, crowded)

    @staticmethod
    def _connect(comm: Intracomm, settings: Settings, crowded: bool | None) -> Group:
        transports = comm.allgather(settings.transport)
        if len(set(transports)) > 1:
            other = next(rank for rank, name in enumerate(transports) if name != transports[0])
            comm.Free()
            raise DistoptError(
                f"DISTOPT_TRANSPORT is {transports[0]!r} on rank 0 but {transports[other]!r} on "
                f"rank {other}. Have the launcher pass the same value to every rank."
            )
        with topology.neighbours(comm) as local, contextlib.ExitStack() as until_mapped:
            place, hosts, host_of = topology.discover(comm, local)
            if settings.transport == "mpi":
                host_of, segment = [0] * place.size, NO_SEGMENT  # every rank talks to every other
            else:
                segment = until_mapped.enter_context(open_segment(comm, local))
            crowded = place.cores < 1 if crowded is None else crowded
            network = mpi.network_of(comm)
            wiring = _core.Wiring(place.rank, host_of, network, segment, crowded)
            limits = mpi.limits_of(settings, mpi.allows_concurrent_calls())
            engine = _core.Engine(wiring, hosts, limits)
        transport = "shared memory and mpi" if any(host_of) else "shared memory"
        if segment == NO_SEGMENT:
            transport = "mpi"
        return Group(place, engine, transport, comm, settings)

    @property
    def spans_hosts(self) -> bool:
        return self.place.local_size < self.place.size

    def flush(self) -> None:
        """Call this before the rank joins or leaves."""
        for backend in self.backends:
            backend.flush()

    def close(self) -> None:
        """Waits until the others know that this rank has left, and frees the communicator."""
        try:
            self.engine.wait_until_closed()
            if self.comm is not None and self.engine.closed:
                self.comm.Free()
        finally:
            while self.backends:
                self.backends.pop().close()
