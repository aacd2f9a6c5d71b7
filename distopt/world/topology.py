"""Where the ranks run."""

from __future__ import annotations

import os
import socket
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


@dataclass(frozen=True)
class Place:
    """This rank's place in the job."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cross_rank: int = 0
    cross_size: int = 1
    homogeneous: bool = True
    cores: float = 1.0  # a core that k ranks may use counts as 1/k


def place_alone() -> tuple[Place, list[str]]:
    return Place(cores=len(os.sched_getaffinity(0))), [socket.gethostname()]


def discover(comm: Intracomm) -> tuple[Place, list[str]]:
    """This rank's place, and every rank's host name. All ranks call it."""
    from mpi4py import MPI

    own_cores = os.sched_getaffinity(0)
    local = comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank)
    local_rank, local_size = local.rank, local.size
    users = Counter(core for cores in local.allgather(own_cores) for core in cores)
    local.Free()

    hosts, local_ranks, local_sizes = zip(
        *comm.allgather((socket.gethostname(), local_rank, local_size)), strict=True
    )
    place = Place(
        rank=comm.rank,
        size=comm.size,
        local_rank=local_rank,
        local_size=local_size,
        cross_rank=local_ranks[: comm.rank].count(local_rank),
        cross_size=local_ranks.count(local_rank),
        homogeneous=len(set(local_sizes)) == 1,
        cores=float(sum(Fraction(1, users[core]) for core in own_cores)),
    )
    return place, list(hosts)
