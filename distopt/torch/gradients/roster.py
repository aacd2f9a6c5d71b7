"""The process's wrapped optimizers: their numbers, and which exchanges each parameter."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet

if TYPE_CHECKING:
    from distopt.torch.gradients.member import Member

# Ranks may have had different pasts before an `init()`, so each group counts from zero. A rank
# outside a process set has no group, and counts for the set.
Scope = Group | ProcessSet
_counts: weakref.WeakKeyDictionary[Scope, int] = weakref.WeakKeyDictionary()
_live: list[weakref.ref[Member]] = []  # oldest first


def enrol(member: Member) -> None:
    _live.append(weakref.ref(member, _forget))


def live_members() -> list[Member]:
    return [member for reference in _live if (member := reference()) is not None]


def next_number(scope: Scope) -> int:
    number = _counts.get(scope, 0)
    _counts[scope] = number + 1
    return number


def numbered_in(group: Group) -> dict[int, Member]:
    return {member.numbers[group]: member for member in live_members() if group in member.numbers}


def count_numbered(group: Group) -> int:
    """Also those that are gone by now."""
    return _counts.get(group, 0)


def assign_parameters(changed: Member | None) -> None:
    """One that several optimizers hold goes to the newest whose process set includes this rank."""
    members = live_members()
    by_claim = sorted(members, key=lambda member: member.rule.is_member)
    owners = {id(tensor): member for member in by_claim for tensor in member.held}
    for member in members:
        member.take(owners, force=member is changed)


def _forget(reference: weakref.ref[Member]) -> None:
    _live.remove(reference)
    assign_parameters(changed=None)
