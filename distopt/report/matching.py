"""Finds what the file does not say: which calls are one collective, and where steps end."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from distopt.base.errors import DistoptError
from distopt.report.reading import Call, Timeline

Collective = list[Call]  # by rank

_NEW_SETS = "allgather.add_process_set"  # which may get the numbers of removed ones
_EXCHANGES = ("allreduce.gradients", "allreduce.distopt.tape")


def match_calls(timeline: Timeline) -> list[Collective]:
    """All members of a process set run its collectives in one order."""
    collectives: dict[tuple[int, int, int], Collective] = defaultdict(list)
    for calls in timeline.calls.values():
        counts: Counter[tuple[int, int]] = Counter()
        additions = 0
        for call in calls:
            additions += call.tensor == _NEW_SETS
            group = call.process_set, additions if call.process_set else 0
            counts[group] += 1
            if call.outcome == "unfinished":  # the others may be in any other collective
                collectives[-1, call.rank, len(collectives)].append(call)
            elif call.done:  # the file has 0 for all that a slow clock puts before the start
                collectives[(*group, counts[group])].append(call)
    return list(collectives.values())


def align_clocks(timeline: Timeline, collectives: Sequence[Collective]) -> None:
    """Moves other hosts' calls to the first rank's clock. Ranks agree at nearly one moment."""
    first_rank = min(timeline.calls)
    leads = defaultdict(list)
    for first, *others in collectives:
        for call in others if first.rank == first_rank else ():
            leads[timeline.hosts.get(call.rank)].append(call.agreed - first.agreed)
    leads.pop(timeline.hosts.get(first_rank), None)
    lead_of = {host: statistics.median(values) for host, values in leads.items()}
    for rank, calls in timeline.calls.items():
        if lead := lead_of.get(timeline.hosts.get(rank)):
            for call in calls:
                call.submitted -= lead
                call.begun -= lead
                call.agreed -= lead
                call.done -= lead


def name_of(collective: Collective) -> str:
    """A rank that stands in knows only of its join."""
    return next((call for call in collective if call.outcome != "stood in"), collective[0]).tensor


def size_of(collective: Collective) -> int:
    return max(call.nbytes for call in collective)


def end_of(collective: Collective) -> float:
    return max(call.done for call in collective)


def find_step_ends(collectives: Sequence[Collective], name: str | None) -> list[Collective]:
    """Those of that name, or else an optimizer's exchange, or else what recurs with most bytes."""
    done = [each for each in collectives if any(call.outcome == "done" for call in each)]
    series: dict[tuple[str, int, int, int], list[int]] = defaultdict(list)
    done.sort(key=end_of)
    for position, each in enumerate(done):
        tensor = name_of(each)
        if name in (None, tensor, tensor.partition(".")[2]):
            size = 0 if name else size_of(each)
            series[tensor, each[0].process_set, len(each), size].append(position)
    recurring = {key: positions for key, positions in series.items() if len(positions) > 1}
    if name is not None:
        if not (candidates := list(recurring.values())):
            known = [tensor for tensor, _ in Counter(map(name_of, done)).most_common(5)]
            raise DistoptError(
                f"It has no two collectives named {name!a:.200}. Its most frequent ones are "
                f"{', '.join(f'{tensor!a:.100}' for tensor in known) or 'unfinished'}."
            )
    elif exchanges := [each for key, each in recurring.items() if key[0] in _EXCHANGES]:
        # The first steps, and those that are out of the ordinary, send other tensors by that name.
        most = max(map(len, exchanges))
        candidates = [each for each in exchanges if len(each) > most / 3]
    else:
        candidates = [each for each in recurring.values() if each[-1] - each[0] >= len(done) // 3]

    def weight(positions: list[int]) -> tuple[int, int]:
        return sum(size_of(done[position]) for position in positions), len(positions)

    return [done[position] for position in max(candidates, key=weight, default=[])]
