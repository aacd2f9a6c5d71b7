"""Counts the collectives through which a gradient flows.

After one, a rank's gradients hold parts of the other ranks' losses.
"""

_count = 0


def note() -> None:
    global _count
    _count += 1


def count() -> int:
    return _count
