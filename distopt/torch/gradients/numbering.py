"""Ranks know an optimizer by its number: they wrap the same ones, in the same order."""

import weakref

from distopt.torch.gradients.rule import Rule
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet

# Ranks may have had different pasts before an `init()`, so each group counts from zero. A rank
# outside a process set has no group, and counts for the set.
Scope = Group | ProcessSet
_counts: weakref.WeakKeyDictionary[Scope, int] = weakref.WeakKeyDictionary()


class Number:
    def __init__(self, rule: Rule, is_copy: bool) -> None:
        """One rank alone may copy or unpickle an optimizer, so a copy gets one when it is used."""
        self._rule = rule
        self._numbers: weakref.WeakKeyDictionary[Scope, int] = weakref.WeakKeyDictionary()
        self.is_unused_copy = is_copy
        if not is_copy:
            self()

    def __call__(self) -> int:
        if (number := self._numbers.get(scope := self._scope())) is None:
            number = self._numbers[scope] = count_in(scope)
            _counts[scope], self.is_unused_copy = number + 1, False
        return number

    def within(self, scope: Scope | None = None) -> int | None:
        """The one that it has there, or in its own process set, if it has one yet."""
        return self._numbers.get(self._scope() if scope is None else scope)

    def _scope(self) -> Scope:
        return self._rule.group if self._rule.is_member else self._rule.process_set


def count_in(scope: Scope) -> int:
    """Also of those that are gone by now."""
    return _counts.get(scope, 0)
