"""Ranks know an optimizer by its number: they begin to use the same ones in the same order."""

import itertools
import weakref

from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, group_of

# Ranks may have had different pasts before an `init()`, so each group counts from zero. A rank
# outside a process set has no group, and counts for the set.
Scope = Group | ProcessSet
_taken: weakref.WeakKeyDictionary[Scope, set[int]] = weakref.WeakKeyDictionary()


class Number:
    """It is drawn at the first call, since one rank alone may load or copy an optimizer."""

    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = process_set
        self._numbers: weakref.WeakKeyDictionary[Scope, int] = weakref.WeakKeyDictionary()

    def __call__(self) -> int:
        if (number := self._numbers.get(scope := self._scope())) is None:
            number = next(itertools.filterfalse(taken_in(scope).__contains__, itertools.count()))
            self.take(number)
        return number

    def take(self, number: int) -> None:
        self._numbers[scope := self._scope()] = number
        taken_in(scope).add(number)

    def within(self, scope: Scope | None = None) -> int | None:
        """The one that it has there, or in its own process set, if it has one yet."""
        return self._numbers.get(self._scope() if scope is None else scope)

    def _scope(self) -> Scope:
        return group_of(self._process_set) if self._process_set.included() else self._process_set


def taken_in(scope: Scope) -> set[int]:
    """Also by those that are gone by now."""
    return _taken.setdefault(scope, set())
