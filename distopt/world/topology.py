"""Where the ranks run."""

from __future__ import annotations

import contextlib
import math
import os
import socket
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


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


def cpu_quota(path: Path = _CPU_LIMIT) -> float:
    """The cores' worth of time that a container allows, however many cores it shows."""
    try:
        allowed, period = path.read_text().split()
        return int(allowed) / int(period)
    except (OSError, ValueError):  # no such file, or "max"
        return math.inf


def place_alone() -> tuple[Place, list[str]]:
    return Place(cores=min(len(os.sched_getaffinity(0)), cpu_quota())), [socket.gethostname()]


@contextlib.contextmanager
def neighbours(comm: Intracomm) -> Iterator[Intracomm]:
    """The ranks of `comm` on this host, in their order. All ranks call it."""
    from mpi4py import MPI

    local = MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, key=comm.rank))
    yield local
    local.Free()  # not after an error, when the others may never do the same


def discover(comm: Intracomm, local: Intracomm) -> tuple[Place, list[str], list[int]]:
    """This rank's place, and the name and number of every rank's host. All ranks call it."""
    own_cores = os.sched_getaffinity(0)
    local_rank, local_size = local.rank, local.size
    users = Counter(core for cores in local.allgather(own_cores) for core in cores)
    share = float(sum(Fraction(1, users[core]) for core in own_cores))

    own = (socket.gethostname(), local.bcast(comm.rank), local_rank, local_size)
    hosts, leaders, local_ranks, local_sizes = zip(*comm.allgather(own), strict=True)
    numbers = {leader: number for number, leader in enumerate(dict.fromkeys(leaders))}
    place = Place(
        rank=comm.rank,
        size=comm.size,
        local_rank=local_rank,
        local_size=local_size,
        cross_rank=local_ranks[: comm.rank].count(local_rank),
        cross_size=local_ranks.count(local_rank),
        homogeneous=len(set(local_sizes)) == 1,
        cores=min(share, cpu_quota() / local_size),
    )
    return place, list(hosts), [numbers[leader] for leader in leaders]
