"""Where the ranks run."""

import math
import os
import socket
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from distopt.world.bootstrap import Bootstrap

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
    host: int = 0  # hosts are numbered in the order of their first ranks


def cpu_quota(path: Path = _CPU_LIMIT) -> float:
    """The cores' worth of time that a container allows, however many cores it shows."""
    try:
        allowed, period = path.read_text().split()
        return int(allowed) / int(period)
    except (OSError, ValueError):  # no such file, or "max"
        return math.inf


def place_alone() -> tuple[Place, list[str]]:
    return Place(cores=min(len(os.sched_getaffinity(0)), cpu_quota())), [socket.gethostname()]


def discover(job: Bootstrap, local: Bootstrap) -> tuple[Place, list[str], list[int]]:
    """This rank's place, and the name and number of every rank's host. All ranks call it."""
    own_cores = os.sched_getaffinity(0)
    local_rank, local_size = local.rank, local.size
    users = Counter(core for cores in local.allgather(own_cores) for core in cores)
    share = float(sum(Fraction(1, users[core]) for core in own_cores))

    own = (socket.gethostname(), local.allgather(job.rank)[0], local_rank, local_size)
    hosts, leaders, local_ranks, local_sizes = zip(*job.allgather(own), strict=True)
    numbers = {leader: number for number, leader in enumerate(dict.fromkeys(leaders))}
    place = Place(
        rank=job.rank,
        size=job.size,
        local_rank=local_rank,
        local_size=local_size,
        cross_rank=local_ranks[: job.rank].count(local_rank),
        cross_size=local_ranks.count(local_rank),
        homogeneous=len(set(local_sizes)) == 1,
        cores=min(share, cpu_quota() / local_size),
        host=numbers[leaders[job.rank]],
    )
    return place, list(hosts), [numbers[leader] for leader in leaders]
