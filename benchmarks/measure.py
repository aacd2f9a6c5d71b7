"""Times contenders in turns, so that a machine's drift touches all of them alike."""

import contextlib
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mpi4py import MPI

from benchmarks.rows import Row, format_seconds

_TURN_SECONDS = 0.02
_FEWEST_ROUNDS = 15
_TRIAL_ROUNDS = 3


@dataclass
class Contender:
    call: Callable[[], object]
    pinned: bool = True  # each rank to a core of its own, which suits all but helper threads
    finish: Callable[[], object] = lambda: None  # waits for a device


def pin(pinned: bool) -> None:
    """Sets the affinity of every thread of this process."""
    cores = sorted(os.sched_getaffinity(os.getppid()))
    allowed = {cores[MPI.COMM_WORLD.rank % len(cores)]} if pinned else cores
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), allowed)


def then_barrier(step: Callable[[], object]) -> Callable[[], None]:
    """Ranks wait for each other once a step, as they must for any exchange, but send nothing."""

    def synchronous() -> None:
        step()
        MPI.COMM_WORLD.Barrier()

    return synchronous


def interleave(
    contenders: Mapping[str, Contender | Callable[[], object]],
    seconds: float,
    fewest_rounds: int = _FEWEST_ROUNDS,
) -> "Timings":
    """Names of the form "peer: setting" are variants of one peer, of which the fastest counts."""
    entries = {
        name: entry if isinstance(entry, Contender) else Contender(entry)
        for name, entry in contenders.items()
    }
    repeats = {}
    for name, entry in entries.items():
        _turn(entry, 2)
        repeats[name] = max(2, round(_TURN_SECONDS / _turn(entry, 3)))
    order, shuffler = _fastest_variants(entries, repeats), random.Random(0)
    times: dict[str, list[float]] = {name.split(":")[0]: [] for name in order}
    rounds, end = 0, time.monotonic() + seconds
    while rounds < fewest_rounds or MPI.COMM_WORLD.bcast(time.monotonic() < end):
        shuffler.shuffle(order)
        for name in order:
            times[name.split(":")[0]].append(_turn(entries[name], repeats[name]))
        rounds += 1
    return Timings(times)


def _fastest_variants(entries: dict[str, Contender], repeats: dict[str, int]) -> list[str]:
    trials: dict[str, list[float]] = {name: [] for name in entries if ":" in name}
    for _ in range(_TRIAL_ROUNDS):
        for name, times in trials.items():
            times.append(_turn(entries[name], repeats[name]))
    slowest_first = sorted(trials, key=lambda name: -statistics.median(trials[name]))
    winners = {name.split(":")[0]: name for name in slowest_first}
    return [name for name in entries if name not in trials or name in winners.values()]


def _turn(entry: Contender, repeats: int) -> float:
    """The slowest rank's seconds per call. One call beforehand warms the caches."""
    pin(entry.pinned)
    call = entry.call
    call()
    entry.finish()
    MPI.COMM_WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    entry.finish()
    slowest: float = MPI.COMM_WORLD.allreduce((time.perf_counter() - start) / repeats, MPI.MAX)
    return slowest


class Timings:
    def __init__(self, times: dict[str, list[float]]) -> None:
        self._times = times

    def best(self, peer: str) -> list[float]:
        return self._times[peer]

    def add_limit(self, computation: str, on_link: float) -> str:
        """Adds the peer "the limit", which is the longer of the two. Returns it as text."""
        limits = self._times["the limit"] = [max(t, on_link) for t in self._times[computation]]
        return f"limit {format_seconds(statistics.median(limits))}"

    def compare(
        self, case: str, peer: str, target: float | None = None, ours: str = "distopt"
    ) -> Row:
        """The peer's time over ours, round by round: above 1, distopt is faster."""
        own, other = self.best(ours), self.best(peer)
        low, ratio, high = statistics.quantiles(
            [theirs / mine for mine, theirs in zip(own, other, strict=True)], n=4
        )
        medians = (format_seconds(statistics.median(times)) for times in (own, other))
        return Row(case, peer, *medians, ratio, (low, high), target)
