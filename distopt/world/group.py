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

    @staticmethod
    def alone(settings: Settings) -> Group:
        place, hosts = topology.place_alone()
        engine = _core.Engine(0, hosts, None, NO_SEGMENT, False, mpi.limits_of(settings, True))
        return Group(place, engine, "none", None)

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
        shares_memory = settings.transport == "auto" and place.local_size == place.size
        limits = mpi.limits_of(settings, mpi.allows_concurrent_calls())
        with open_segment(comm) if shares_memory else contextlib.nullcontext(NO_SEGMENT) as segment:
            engine = _core.Engine(
                place.rank, hosts, mpi.handles_of(comm), segment, place.cores < 1, limits
            )
        return Group(place, engine, "mpi" if segment == NO_SEGMENT else "shared memory", comm)

    def close(self) -> None:
        """Waits until the others know that this rank has left, and frees the communicator."""
        self.engine.wait_until_closed()
        if self.comm is not None and self.engine.closed:
            self.comm.Free()
