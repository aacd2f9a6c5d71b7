"""What a breakdown means, in plain words."""

import itertools
from collections import defaultdict

from distopt.base.wording import abridged, counted
from distopt.report.breakdown import COMPUTE, EXCHANGE, JOINED, WAITING, Breakdown
from distopt.report.wording import duration, shown, title_of

NOTABLE_SHARE = 0.1
_SHORT_CALL_SECONDS = 300e-6


def delays_by_rank(breakdown: Breakdown) -> dict[int, float]:
    delays = dict.fromkeys(breakdown.ranks, 0.0)
    for (rank, _), seconds in breakdown.delays.items():
        delays[rank] += seconds
    return delays


def slow_ranks(breakdown: Breakdown) -> list[int]:
    """Those that are waited for, and wait much less. One that passes a delay on waits as much."""
    size, delays = len(breakdown.ranks), delays_by_rank(breakdown)
    all_waiting = size * breakdown.share(WAITING)

    def is_slow(rank: int) -> bool:
        own = breakdown.share(WAITING, [rank])
        lost = (all_waiting - own) / (size - 1) - own - breakdown.share(JOINED, [rank])
        return lost >= NOTABLE_SHARE and delays[rank] / breakdown.seconds >= all_waiting / size / 2

    return list(filter(is_slow, breakdown.ranks)) if size > 1 else []


def verdict(breakdown: Breakdown) -> list[str]:
    """The greatest loss comes first."""
    shares = {part: breakdown.share(part) for part in (WAITING, EXCHANGE, JOINED)}
    findings = {}
    if slow := slow_ranks(breakdown):
        findings[WAITING] = _blame(breakdown, slow)
    elif shares[WAITING] >= NOTABLE_SHARE:
        findings[WAITING] = (
            f"Ranks wait {shares[WAITING]:.0%} of the time, and no one of them stands out as the "
            "cause. Make their steps equally long, as with batches of similar lengths, and give "
            "each rank cores of its own."
        )
    if shares[EXCHANGE] >= NOTABLE_SHARE:
        findings[EXCHANGE] = (
            f"The exchange holds the ranks up for {shares[EXCHANGE]:.0%} of the time. Compute more "
            "for each exchange, send less, or have `distopt doctor` check the network."
        )
    if shares[JOINED] >= NOTABLE_SHARE:
        findings[JOINED] = (
            f"Ranks spend {shares[JOINED]:.0%} of the time in join(), with no work left. Divide "
            "the data more evenly."
        )
    return [findings[part] for part in sorted(findings, key=lambda part: -shares[part])] or [
        f"Compute takes {breakdown.share(COMPUTE):.0%} of the time, so there is little to gain "
        "from the exchange or from the ranks' balance."
    ]


def notes(breakdown: Breakdown) -> list[str]:
    """What else the file shows, and where it falls short."""
    timeline, found = breakdown.timeline, []
    calls = list(itertools.chain.from_iterable(timeline.calls.values()))
    hidden = sum(account.hidden for account in breakdown.ranks.values()) / len(breakdown.ranks)
    if (share := hidden / breakdown.seconds) >= 0.005:
        found.append(f"For {share:.0%} of the time, the exchange is hidden behind compute.")
    if stuck := [call for call in calls if call.outcome == "unfinished"]:
        first = max(stuck, key=lambda call: call.done - call.begun)
        found.append(
            f"The job failed when rank {first.rank} had waited "
            f"{duration(first.done - first.begun)} for {title_of(first.tensor)}."
        )
    if timeline.is_cut_short:
        found.append("The file ends abruptly, as when a job is killed. All before that is used.")
    if timeline.dropped:
        found.append(
            f"The file lacks {counted(timeline.dropped, 'call')}, for which ranks had no room. "
            "Their time counts as compute, and later waits may be put down to the wrong rank."
        )
    if unseen := list(map(str, sorted(timeline.untimed))):
        found.append(
            "The first calls of these ranks have no times, and count as compute: "
            f"{abridged(unseen)}. Their host's clock is behind rank 0's; synchronize the clocks."
        )
    if any(call.is_external for call in calls):
        found.append("Transfers by NCCL or Gloo are not in the timeline, and count as compute.")
    if breakdown.recorded / max(map(len, timeline.calls.values())) < _SHORT_CALL_SECONDS:
        found.append(
            "The collectives come so fast that recording them takes a notable part of the time. "
            "That counts as compute, and most of it falls to rank 0."
        )
    return found


def _blame(breakdown: Breakdown, slow: list[int]) -> str:
    by_host = defaultdict(list)
    for rank in slow:
        by_host[breakdown.timeline.hosts.get(rank)].append(str(rank))
    who = abridged(
        [
            f"rank{'s' * (len(ranks) > 1)} {abridged(ranks)}"
            + (f" on {shown(host)}" if host else "")
            for host, ranks in by_host.items()
        ],
        most=4,
    )
    who = who[0].upper() + who[1:]
    others = sorted(breakdown.ranks.keys() - slow)
    loss = f"the others wait {breakdown.share(WAITING, others):.0%} of the time"
    are, hold, their = ("is", "holds", "its") if len(slow) == 1 else ("are", "hold", "their")

    by_step: dict[int, float] = defaultdict(float)
    named = set(slow)
    for (rank, step), seconds in breakdown.delays.items():
        by_step[step] += seconds * (rank in named)
    sums = list(itertools.accumulate(sorted(by_step.values(), reverse=True)))
    worst = 1 + sum(seconds < 0.8 * sums[-1] for seconds in sums)
    if worst <= breakdown.step_count / 4:
        return (
            f"{who} {hold} up the job now and then: {loss}, mostly in {worst} of the "
            f"{breakdown.step_count} steps. Look for work that not all ranks do, such as "
            "evaluating or saving."
        )
    return f"{who} {are} slow: {loss}. Look at {their} data loading and {their} host."
