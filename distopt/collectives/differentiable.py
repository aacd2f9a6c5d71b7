"""Counts the present job's collectives through which a gradient may flow.

After one, a rank's gradients hold parts of the other ranks' losses.
"""

import weakref

from distopt.world.group import Group
from distopt.world.lifecycle import current_world

_counts: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()


def note() -> None:
    _counts[current_world()] = count() + 1


def count() -> int:
    return _counts.get(current_world(), 0)
