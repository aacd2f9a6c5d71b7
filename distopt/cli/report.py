"""`distopt report`: its arguments, and where its text and its plot go."""

import argparse
import io
import itertools
import sys
from pathlib import Path

from distopt.base.errors import DistoptError
from distopt.report.breakdown import Breakdown, break_down
from distopt.report.reading import LARGEST_FILE_BYTES, read_timeline
from distopt.report.text import format_report
from distopt.report.wording import shown

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_LONGEST_PATH = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    limit = f"up to {LARGEST_FILE_BYTES // 10**6} MB"
    parser.add_argument("timeline", type=Path, help=f"a file that DISTOPT_TIMELINE wrote, {limit}")
    parser.add_argument(
        "--step",
        metavar="NAME",
        help="the collective that comes once in each step (default: the optimizer's exchange, or "
        "the one that recurs with the most bytes)",
    )
    plot = parser.add_mutually_exclusive_group()
    plot.add_argument(
        "--plot",
        metavar="FILE",
        type=_plot_path,
        help="a .png, .svg or .pdf to write or replace (default: a new .png in this folder)",
    )
    plot.add_argument("--no-plot", action="store_true", help="print the text only")


def main(options: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        breakdown = break_down(read_timeline(options.timeline), options.step)
    except DistoptError as error:
        return _fail(f"{_shown(options.timeline)}: {error}")
    print(format_report(breakdown), flush=True)
    return 0 if options.no_plot else _plot(breakdown, options.plot, options.timeline)


def _plot(breakdown: Breakdown, path: Path | None, timeline: Path) -> int:
    try:
        from distopt.report.plot import render
    except ImportError as error:
        advice = f"The plot needs matplotlib ({error}): pip install 'distopt[report]'"
        if path:
            return _fail(advice)
        print(f"\n{advice}")
        return 0
    picture = render(breakdown, path.suffix[1:].lower() if path else "png")
    try:
        if path is None:
            path = _write_new(timeline.stem, picture)
        elif path.exists() and path.samefile(timeline):
            return _fail(f"{_shown(path)} is the timeline itself. Give --plot another file.")
        else:
            path.write_bytes(picture)
    except OSError as error:
        where = _shown(path) if path else "this folder"
        return _fail(
            f"The plot cannot be written to {where}: {error.strerror}. Give --plot another file."
        )
    print(f"\nThe plot is in {_shown(path)}")
    return 0


def _write_new(stem: str, picture: bytes) -> Path:
    for number in itertools.count(1):
        path = Path(f"{stem}-{number}.png" if number > 1 else f"{stem}.png")
        try:
            with path.open("xb") as file:
                file.write(picture)
            break
        except FileExistsError:
            continue
    return path


def _plot_path(text: str) -> Path:
    if Path(text).suffix.lower() not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in {', '.join(_PLOT_SUFFIXES)}")
    return Path(text)


def _shown(path: Path) -> str:
    return shown(str(path), _LONGEST_PATH)


def _fail(message: str) -> int:
    print(f"distopt report: {message}", file=sys.stderr)
    return 1
