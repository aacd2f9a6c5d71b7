"""The report as tables and sentences."""

import textwrap
from collections.abc import Sequence

from distopt.base.wording import counted
from distopt.report.breakdown import COMPUTE, JOINED, PARTS, Account, Breakdown
from distopt.report.verdict import delays_by_rank, notes, verdict
from distopt.report.wording import duration, shown, title_of

_MOST_RANKS, _MOST_NAMES, _WIDTH = 16, 4, 100


def summary(breakdown: Breakdown) -> str:
    ranks, count = counted(len(breakdown.ranks), "rank"), breakdown.step_count
    if breakdown.step_name is None:
        return f"{ranks}, {duration(breakdown.seconds)} in which no collective recurs"
    return (
        f"{ranks}, {counted(count, 'step')} of {duration(breakdown.seconds / count)}, "
        f"from one {title_of(breakdown.step_name)} to the next"
    )


def shown_ranks(breakdown: Breakdown) -> list[int]:
    """Of many, those that are waited for most, and those that compute least."""
    delays = delays_by_rank(breakdown)
    awaited = sorted(delays, key=lambda rank: -delays[rank])
    rest = sorted(awaited[_MOST_RANKS // 2 :], key=lambda rank: breakdown.share(COMPUTE, [rank]))
    return sorted(awaited[: _MOST_RANKS // 2] + rest[: _MOST_RANKS // 2])


def shown_parts(breakdown: Breakdown) -> list[str]:
    return [part for part in PARTS if part != JOINED or breakdown.share(JOINED)]


def format_report(breakdown: Breakdown) -> str:
    parts, ranks = shown_parts(breakdown), shown_ranks(breakdown)
    size, seconds = len(breakdown.ranks), breakdown.seconds

    by_rank = [["rank", "host", *parts, "mostly for"]]
    for rank in ranks:
        host = shown(breakdown.timeline.hosts.get(rank, ""), 30)
        by_rank.append([str(rank), host, *_cells(breakdown.ranks[rank], parts, seconds)])
    label = "all" if len(ranks) == size else f"all {size}"
    by_rank.append([label, "", *(f"{breakdown.share(part):.0%}" for part in parts), ""])

    by_name = [["collective", *parts[1:], "mostly for"]]
    costliest = sorted(breakdown.names.items(), key=lambda item: -sum(item[1].parts.values()))
    for position, (name, account) in enumerate(costliest[:_MOST_NAMES]):
        if not position or sum(account.parts.values()) >= 0.005 * size * seconds:
            by_name.append([title_of(name), *_cells(account, parts[1:], size * seconds)])

    heading = f"{summary(breakdown)}."
    if seconds < 0.9 * breakdown.recorded:
        heading += f"\nThey cover {duration(seconds)} of the file's {duration(breakdown.recorded)}."
    sentences = [textwrap.fill(each, _WIDTH) for each in verdict(breakdown) + notes(breakdown)]
    return "\n\n".join([heading, _table(by_rank, 2), _table(by_name, 1), "\n".join(sentences)])


def _cells(account: Account, parts: Sequence[str], seconds: float) -> list[str]:
    waits = account.waited_for
    is_notable = sum(waits.values()) >= 0.005 * seconds
    awaited = f"rank {max(waits, key=waits.__getitem__)}" if is_notable else ""
    return [*(f"{account.parts[part] / seconds:.0%}" for part in parts), awaited]


def _table(rows: Sequence[Sequence[str]], labels: int) -> str:
    """The first `labels` columns and the last are text, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if labels <= column < len(row) - 1 else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )
