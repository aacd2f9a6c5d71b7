"""A set of ranks, connected."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

from distopt import _core
from distopt.errors import DistoptError
from distopt.settings import Settings
from distopt.world import mpi, topology
from distopt.world.segment import NO_SEGMENT, open_segment

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


@dataclass(frozen=True, eq=False)
class Group:
    place: topology.Place
    engine: _core.Engine
    transport: str
    comm: Intracomm | None
    settings: Settings

    @staticmethod
    def alone(settings: Settings) -> Group:
        place, hosts = topology.place_alone()
        wiring = _core.Wiring(0, 1, None, NO_SEGMENT, False)
        engine = _core.Engine(wiring, hosts, mpi.limits_of(settings, True))
        return Group(place, engine, "none", None, settings)

    @staticmethod
    def connect(members: Intracomm, settings: Settings) -> Group:
        """All of `members` call this."""
        if members.size == 1:
            return Group.alone(settings)
        comm = mpi.duplicate(members, settings)
        transports = comm.allgather(settings.transport)
        if len(set(transports)) > 1:
            other = next(rank for rank, name in enumerate(transports) if name != transports[0])
            comm.Free()
            raise DistoptError(
                f"DISTOPT_TRANSPORT is {transports[0]!r} on rank 0 but {transports[other]!r} on "
                f"rank {other}. Have the launcher pass the same value to every rank."
            )
        place, hosts = topology.discover(comm)
        shares_memory = settings.transport != "mpi" and place.local_size == place.size
        limits = mpi.limits_of(settings, mpi.allows_concurrent_calls())
        with open_segment(comm) if shares_memory else contextlib.nullcontext(NO_SEGMENT) as segment:
            handles = mpi.handles_of(comm)
            wiring = _core.Wiring(place.rank, place.size, handles, segment, place.cores < 1)
            engine = _core.Engine(wiring, hosts, limits)
        transport = "mpi" if segment == NO_SEGMENT else "shared memory"
        return Group(place, engine, transport, comm, settings)

    @property
    def spans_hosts(self) -> bool:
        return self.place.local_size < self.place.size

    def close(self) -> None:
        """Waits until the others know that this rank has left, and frees the communicator."""
        self.engine.wait_until_closed()
        if self.comm is not None and self.engine.closed:
            self.comm.Free()
