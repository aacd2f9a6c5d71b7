"""Time for each unit of work, as ranks and tensors multiply.

The peer of a row is the case before it, so a ratio of 1 or more means that time has grown no faster
than the work.
"""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from mpi4py import MPI

import distopt
from benchmarks.measure import pin
from benchmarks.rows import Row, format_seconds
from distopt.world.lifecycle import current_world

RANKS = 16
_SIZES = (2, 4, 8, 16)
_COUNTS = (100, 1_000, 10_000)
_ROUNDS = 15


def _median_seconds(step: Callable[[], object]) -> float:
    times = []
    for _ in range(_ROUNDS):
        distopt.barrier()
        start = time.perf_counter()
        step()
        distopt.barrier()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _on_ranks(size: int, measure: Callable[[], float]) -> float:
    """Rank 0's figure. The ranks that take no part sleep."""
    world, figure = MPI.COMM_WORLD, None
    comm = world.Split(world.rank < size, world.rank)
    if world.rank < size:
        distopt.init(comm)
        figure, engine = measure(), current_world().engine
        distopt.shutdown()
        engine.wait_until_closed()
    arrival = world.Ibarrier()
    while not arrival.Test():
        time.sleep(0.1)
    result: float = world.bcast(figure)
    return result


def _one_tensor() -> float:
    """Seconds for each 16 MiB that some rank sends."""
    array, size = np.full(4 << 20, 0, np.float32), distopt.size()
    return _median_seconds(partial(distopt.allreduce_, array)) / (2 * (size - 1))


def _grouped(count: int) -> float:
    arrays = [np.zeros(256, np.float32) for _ in range(count)]
    return _median_seconds(partial(distopt.grouped_allreduce_, arrays)) / count


def _named(count: int) -> float:
    order = random.Random(distopt.rank()).sample(range(count), count)
    arrays = {str(number): np.zeros(256, np.float32) for number in order}

    def step() -> None:
        for handle in [distopt.allreduce_async_(each, name=name) for name, each in arrays.items()]:
            distopt.synchronize(handle)

    return _median_seconds(step) / count


def _rows(figures: dict[str, float], unit: str) -> Iterator[Row]:
    for (peer, before), (case, figure) in itertools.pairwise(figures.items()):
        times = (f"{format_seconds(seconds)} {unit}" for seconds in (figure, before))
        yield Row(case, peer, *times, before / figure)


def run() -> Iterator[Row]:
    pin(True)
    by_size = {f"16 MiB on {size} ranks": _on_ranks(size, _one_tensor) for size in _SIZES}
    yield from _rows(by_size, "per 16 MiB sent")
    for title, measure in (("grouped", _grouped), ("named", _named)):
        figures = {f"{n:,} tensors, {title}": _on_ranks(2, partial(measure, n)) for n in _COUNTS}
        yield from _rows(figures, "each")
