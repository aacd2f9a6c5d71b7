"""Many named requests, made in a different order on each rank."""

import random
import time
from collections.abc import Callable, Iterator

import numpy as np
from mpi4py import MPI

import distopt
from benchmarks.rows import Row

_COUNTS = (1_000, 10_000, 30_000)


def _all_at_once(names: list[str]) -> None:
    for handle in [distopt.allreduce_async_(np.ones(1), name=name) for name in names]:
        distopt.synchronize(handle)


def _one_by_one(names: list[str]) -> None:
    """Rank 0 has every request waiting, and the others make them in turn."""
    if distopt.rank() == 0:
        return _all_at_once(names)
    for name in names:
        distopt.allreduce_(np.ones(1), name=name)


def _microseconds_each(way: Callable[[list[str]], None], count: int) -> float:
    names = list(map(str, random.Random(distopt.rank()).sample(range(count), count)))
    times = []
    for _ in range(3):
        distopt.barrier()
        begin = time.perf_counter()
        way(names)
        times.append(MPI.COMM_WORLD.allreduce(time.perf_counter() - begin, MPI.MAX))
    return float(np.median(times)) / count * 1e6


def run() -> Iterator[Row]:
    distopt.init()
    for title, way in [("all at once", _all_at_once), ("one by one", _one_by_one)]:
        fewest, *others = (_microseconds_each(way, count) for count in _COUNTS)
        for count, each in zip(_COUNTS[1:], others, strict=True):
            case, peer = f"{count:,} names, {title}", f"{_COUNTS[0]:,} names"
            yield Row(case, peer, f"{each:.1f} µs each", f"{fewest:.1f} µs each")
