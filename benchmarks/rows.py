"""One line of a benchmark's table."""

import os
from dataclasses import dataclass

LINK = "BENCHMARKS_LINK"  # a variable: which of a suite's LINKS this job has, in bits a second


@dataclass
class Row:
    """`ratio` is the peer's figure over distopt's, so more is better."""

    case: str
    peer: str
    ours: str
    theirs: str
    ratio: float | None = None
    quartiles: tuple[float, float] | None = None
    target: float | None = None


def seconds_on_link(nbytes: float) -> float:
    return 8 * nbytes / float(os.environ[LINK])


def link_speed() -> str:
    megabits = float(os.environ[LINK]) / 1e6
    return f"{megabits:g} Mbit/s" if megabits < 1000 else f"{megabits / 1000:g} Gbit/s"


def format_seconds(seconds: float) -> str:
    for unit, scale in (("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds:.3g} s"
