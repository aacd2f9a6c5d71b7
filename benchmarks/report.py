"""Turns a suite's rows into a table and a plot, and puts them into docs/performance.md."""

import re
from pathlib import Path
from typing import Any

from benchmarks.rows import Row

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
IS_PUBLISHING = "BENCHMARKS_PUBLISH"  # a variable, for the suites that have plots of their own


def table(rows: list[Row]) -> str:
    lines = [
        "| Case | Peer | distopt | Peer's | Ratio | Quartiles | Target |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        ratio = "" if row.ratio is None else f"**{row.ratio:.2f}**"
        spread = " to ".join(f"{bound:.2f}" for bound in row.quartiles or ())
        target = "" if row.target is None else f"{row.target:.3g}"
        if row.ratio is not None and row.target is not None and row.ratio < row.target:
            target += " (missed)"
        cells = (row.case, row.peer, row.ours, row.theirs, ratio, spread, target)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(title: str, rows: list[Row], name: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(8, 1.3 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for position, row in enumerate(rows):
        assert row.ratio is not None
        axes.barh(position, row.ratio - 1, left=1, height=0.6, color="tab:blue")
        if row.quartiles:
            axes.plot(row.quartiles, [position] * 2, color="black", linewidth=1)
        if row.target:
            axes.plot(row.target, position, "|", color="tab:red", markersize=14, markeredgewidth=2)
    axes.set_yticks(range(len(rows)), [f"{row.case}, against {row.peer}" for row in rows])
    axes.set_xscale("log", base=2)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(2, (1,) if high > 8 * low else (1, 1.25, 1.5, 1.75)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("the peer's figure over distopt's (red: target)")
    figure.suptitle(title)
    save(figure, name)


def save(figure: Any, name: str) -> None:
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "distopt"}):
        figure.savefig(PAGE.parent / "plots" / f"{name}.svg", metadata={"Date": None})


def has_place(place: str) -> bool:
    return f"<!-- {place} -->" in PAGE.read_text()


def publish(place: str, title: str, rows: list[Row], hardware: str) -> None:
    """Replaces what stands between the page's two markers for `place`."""
    start, end = f"<!-- {place} -->", f"<!-- end of {place} -->"
    page = PAGE.read_text()
    if not (old := re.search(f"{start}.*{end}", page, re.DOTALL)):
        raise SystemExit(f"Add the lines {start} and {end} to {PAGE}, where the table belongs.")
    text = f"{table(rows)}\n\n{hardware}"
    if ratios := [row for row in rows if row.ratio is not None]:
        plot(title, ratios, place)
        text += f"\n\n![{title}](plots/{place}.svg)"
    PAGE.write_text(page.replace(old[0], f"{start}\n{text}\n{end}"))
