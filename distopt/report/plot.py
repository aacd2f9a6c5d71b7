"""The report as a picture. Only this file needs matplotlib."""

import io
import textwrap
import warnings

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from distopt.report.breakdown import PARTS, Breakdown
from distopt.report.text import shown_parts, shown_ranks, summary
from distopt.report.verdict import verdict
from distopt.report.wording import in_units

_COLOURS = dict(zip(PARTS, ("#9ecae1", "#08519c", "#e6550d", "#969696"), strict=True))
_MOST_COLUMNS = 300
# Without parse_math, a name with dollar signs would be read as a formula.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "axes.titlelocation": "left"}


def render(breakdown: Breakdown, file_format: str) -> bytes:
    picture = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(12, 6.5), layout="constrained")
        axes = figure.subplot_mosaic("rs;rd", width_ratios=(2, 3), height_ratios=(3, 2))
        figure.suptitle(f"{summary(breakdown)}\n{textwrap.fill(verdict(breakdown)[0], 130)}")
        steps = breakdown.step_count
        cuts = np.append(np.arange(0, steps, -(-steps // _MOST_COLUMNS)), steps)
        _draw_ranks(axes["r"], breakdown)
        _draw_steps(axes["s"], breakdown, cuts)
        _draw_delays(axes["d"], breakdown, cuts)
        figure.legend(*axes["r"].get_legend_handles_labels(), loc="outside lower center", ncols=4)
        figure.savefig(picture, format=file_format, dpi=110)
    return picture.getvalue()


def _draw_ranks(axes: Axes, breakdown: Breakdown) -> None:
    ranks, steps = shown_ranks(breakdown), breakdown.step_count
    scale, unit = in_units(breakdown.seconds / steps)
    labels, left = list(map(str, ranks)), np.zeros(len(ranks))
    for part in shown_parts(breakdown):
        widths = np.array([breakdown.ranks[rank].parts[part] for rank in ranks]) / steps / scale
        axes.barh(labels, widths, left=left, color=_COLOURS[part], label=part)
        left += widths
    some = "" if len(ranks) == len(breakdown.ranks) else f" ({len(ranks)} of them)"
    axes.set(title=f"The mean step of each rank{some}", xlabel=unit, ylabel="rank")
    axes.set(xlim=(0, left.max()), ylim=(len(ranks) - 0.5, -0.5))


def _draw_steps(axes: Axes, breakdown: Breakdown, cuts: np.ndarray) -> None:
    scale, unit = in_units(breakdown.seconds / breakdown.step_count)
    bottom = np.zeros(len(cuts) - 1)
    for part in shown_parts(breakdown):
        top = bottom + np.add.reduceat(breakdown.steps[part], cuts[:-1]) / np.diff(cuts) / scale
        axes.stairs(top, cuts + 0.5, baseline=bottom, fill=True, color=_COLOURS[part])
        bottom = top
    each = "Each step" if cuts[1] == 1 else f"Means of {cuts[1]} steps"
    axes.set(title=f"{each}, averaged over the ranks", ylabel=unit, ylim=(0, None))
    _label_steps(axes, cuts)


def _draw_delays(axes: Axes, breakdown: Breakdown, cuts: np.ndarray) -> None:
    rows = {rank: row for row, rank in enumerate(shown_ranks(breakdown))}
    delays = np.zeros((len(rows), len(cuts) - 1))
    for (rank, step), seconds in breakdown.delays.items():
        if rank in rows:
            delays[rows[rank], step // cuts[1]] += seconds
    lengths = np.diff(np.array(breakdown.edges)[cuts]) * max(1, len(breakdown.ranks) - 1)
    shares = 100 * np.divide(delays, lengths, where=lengths > 0, out=np.zeros_like(delays))
    borders = np.arange(len(rows) + 1) - 0.5
    mesh = axes.pcolormesh(cuts + 0.5, borders, shares, cmap="Oranges", vmin=0, vmax=100)
    axes.figure.colorbar(mesh, label="% of the step")
    axes.set_yticks(range(len(rows)), map(str, rows), fontsize=10 if len(rows) <= 8 else 7)
    axes.set(title="For whom the others wait", xlabel="step", ylabel="rank")
    axes.invert_yaxis()
    _label_steps(axes, cuts)


def _label_steps(axes: Axes, cuts: np.ndarray) -> None:
    axes.set_xlim(0.5, cuts[-1] + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
