"""One line of a benchmark's table."""

from dataclasses import dataclass

LINK_BITS_PER_SECOND = 1e9  # between the hosts of a suite that sets HOSTS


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


def format_seconds(seconds: float) -> str:
    for unit, scale in (("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds:.3g} s"
