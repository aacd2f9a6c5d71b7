"""Divides each rank's time into compute, exchange and waiting.

The rank that waited least for a collective came last. Until it came, the others were *waiting* for
it; the rest is the *exchange*. Either counts only while the rank's program was blocked, and all
other time is *compute*.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from distopt.base.errors import DistoptError
from distopt.report import matching
from distopt.report.reading import Call, Timeline

PARTS = COMPUTE, EXCHANGE, WAITING, JOINED = "compute", "exchange", "waiting", "in join()"
_BUCKET = "allreduce.gradients of optimizer "


@dataclass
class Account:
    """Seconds, of a rank or of all ranks in the collectives of one name."""

    parts: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    waited_for: dict[int, float] = field(default_factory=lambda: defaultdict(float))  # by rank
    hidden: float = 0.0  # the exchange during compute


@dataclass
class Breakdown:
    timeline: Timeline
    step_name: str | None  # without one, all is one step
    edges: list[float]  # of the steps
    recorded: float  # the seconds from the first call to the last
    ranks: dict[int, Account] = field(default_factory=lambda: defaultdict(Account))
    names: dict[str, Account] = field(default_factory=lambda: defaultdict(Account))
    steps: dict[str, NDArray[np.float64]] = field(default_factory=dict)  # the ranks' mean, by part
    # The seconds that all together waited, by the awaited rank and the step.
    delays: dict[tuple[int, int], float] = field(default_factory=lambda: defaultdict(float))

    @property
    def seconds(self) -> float:
        return self.edges[-1] - self.edges[0]

    @property
    def step_count(self) -> int:
        return len(self.edges) - 1

    def share(self, part: str, ranks: Sequence[int] | None = None) -> float:
        chosen = self.ranks if ranks is None else ranks
        return sum(self.ranks[rank].parts[part] for rank in chosen) / len(chosen) / self.seconds


class _Stretch(NamedTuple):
    start: float
    end: float
    blocked_from: float
    part: str
    name: str
    awaited: int | None = None


def break_down(timeline: Timeline, step_name: str | None = None) -> Breakdown:
    collectives = matching.match_calls(timeline)
    matching.align_clocks(timeline, collectives)
    start = min((call.begun for each in collectives for call in each), default=0.0)
    end = max(map(matching.end_of, collectives), default=0.0)
    if step_ends := matching.find_step_ends(collectives, step_name):
        step_name, edges = matching.name_of(step_ends[0]), list(map(matching.end_of, step_ends))
    else:
        edges = [start, end]
    if edges[-1] <= edges[0]:
        raise DistoptError("Its collectives take no time. Record more steps.")

    for calls in timeline.calls.values():
        if any(call.blocked is None for call in calls):
            _estimate_blocking(calls)
    stretches: dict[int, list[_Stretch]] = {rank: [] for rank in timeline.calls}
    for collective in collectives:
        for rank, stretch in _stretches_of(collective, len(stretches)):
            stretches[rank].append(stretch)

    result = Breakdown(timeline, step_name, edges, end - start)
    spans: dict[str, list[tuple[float, float]]] = {part: [] for part in PARTS[1:]}
    for rank, own in stretches.items():
        _add_rank(result, rank, own, spans)
    for part, each in spans.items():
        result.steps[part] = np.diff(_time_before(edges, each)) / len(result.ranks)
    result.steps[COMPUTE] = np.diff(edges) - sum(result.steps.values())
    return result


def _estimate_blocking(calls: Sequence[Call]) -> None:
    """For files that lack it. Of calls that are under way together, the last is taken to block.

    An optimizer's buckets are always followed by the call that waits for them.
    """
    bursts: list[list[Call]] = []
    busy_until = -math.inf
    for call in sorted(calls, key=lambda call: call.submitted):
        if not bursts or (
            call.submitted >= busy_until and not bursts[-1][-1].tensor.startswith(_BUCKET)
        ):
            bursts.append([])
        bursts[-1].append(call)
        busy_until = max(busy_until, call.done)
    for burst in bursts:
        for call in burst:
            call.blocked = max(0.0, call.done - burst[-1].submitted)


def _stretches_of(collective: matching.Collective, size: int) -> Iterator[tuple[int, _Stretch]]:
    name = matching.name_of(collective)
    last = min(collective, key=lambda call: call.agreed - call.begun)
    lacks_others = len(collective) == 1 < size  # so that nobody can be named
    # A small allreduce sends its data while ranks agree, which the last rank's wait shows.
    latency = 0.0 if lacks_others else last.agreed - last.begun
    for call in collective:
        blocked_from = call.done - (call.blocked or 0.0)
        if call.tensor == "join":
            yield call.rank, _Stretch(call.begun, call.done, blocked_from, JOINED, "join")
            continue
        arrival, awaited = call.agreed - latency, None if call is last else last.rank
        if awaited is not None or lacks_others:
            yield call.rank, _Stretch(call.begun, arrival, blocked_from, WAITING, name, awaited)
        yield call.rank, _Stretch(arrival, call.done, blocked_from, EXCHANGE, name)


def _add_rank(
    result: Breakdown,
    rank: int,
    stretches: list[_Stretch],
    spans: dict[str, list[tuple[float, float]]],
) -> None:
    """Threads may be blocked in several process sets at once. Each moment counts for the first."""
    account, edges = result.ranks[rank], result.edges
    blocked_until = edges[0]
    for stretch in sorted(stretches, key=lambda each: max(each.start, each.blocked_from)):
        start = max(stretch.start, stretch.blocked_from, blocked_until)
        end = min(stretch.end, edges[-1])
        if stretch.part == EXCHANGE:
            hidden = min(end, stretch.blocked_from) - max(stretch.start, edges[0])
            account.hidden += max(0.0, hidden)
        if end <= start:
            continue
        blocked_until = end
        spans[stretch.part].append((start, end))
        for each in (account, result.names[stretch.name]):
            each.parts[stretch.part] += end - start
            if stretch.awaited is not None:
                each.waited_for[stretch.awaited] += end - start
        if stretch.awaited is not None:
            step = bisect.bisect_left(edges, (start + end) / 2, 1) - 1
            result.delays[stretch.awaited, step] += end - start
    account.parts[COMPUTE] = max(0.0, result.seconds - sum(account.parts.values()))


def _time_before(
    moments: Sequence[float], spans: Sequence[tuple[float, float]]
) -> NDArray[np.float64]:
    """For each moment, how much of all spans together lies before it."""
    times = np.array(moments) - moments[0]
    total = np.zeros(len(times))
    starts, ends = np.sort(np.reshape(spans, (-1, 2)) - moments[0], axis=0).T
    for sign, points in ((1, starts), (-1, ends)):
        passed = np.searchsorted(points, times)
        total += sign * (passed * times - np.append(0, np.cumsum(points))[passed])
    return total
