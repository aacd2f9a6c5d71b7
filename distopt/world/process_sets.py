"""The ranks that a collective runs over."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from distopt.base.checks import check_integer
from distopt.world import lifecycle, membership, registry
from distopt.world.group import Group
from distopt.world.lifecycle import current_place, current_world
from distopt.world.membership import ProcessSet as ProcessSet
from distopt.world.membership import Registration, registration_of


class _AllRanks(ProcessSet):
    """The set of all ranks, which every collective uses unless it is given another."""

    __module__ = "distopt"  # where pickles look for `global_process_set`

    def __init__(self) -> None:
        self._registration = None

    @property
    def mpi_comm(self) -> Any:
        return lifecycle.given_communicator()

    @property
    def process_set_id(self) -> int:
        return 0

    @property
    def ranks(self) -> Any:
        return list(range(self.size())) if lifecycle.is_initialized() else None

    def size(self) -> int:
        return current_place().size

    def rank(self) -> int:
        return current_place().rank

    def included(self) -> bool:
        return True

    def __reduce__(self) -> str:
        return "global_process_set"


class _InnerRanks(ProcessSet):
    """The ranks that make DiLoCo's inner steps together. Like `_AllRanks`, it follows the job."""

    def __init__(self) -> None:
        self._comm = None

    @property
    def _registration(self) -> Registration:  # type: ignore[override]
        rank = current_place().rank
        if lifecycle.is_newcomer() or lifecycle.is_worker():
            return Registration(-1, (rank,), 0, ())
        return registry.inner_registration(current_world())

    @property
    def ranks(self) -> Any:
        return list(self._registration.ranks)


global_process_set: ProcessSet = _AllRanks()
inner_set: ProcessSet = _InnerRanks()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Makes a process set usable, and returns it. Every rank of the job calls this, member or not.

    No other set may have the same ranks. An error is raised on all ranks, and adds nothing.
    """
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    lifecycle.add_sets([added], may_exist=False)
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Frees a process set, after its pending collectives. Every rank of the job calls this.

    Returns False, and does nothing, for the global set and for one that is not in use.
    """
    if (registration := registration_of(check_process_set(process_set))) is None:
        return False
    if lifecycle.is_worker():  # the groups are its parent's to leave
        registry.end(registration.batch)
    else:
        lifecycle.run_leaving_hooks()
        registry.remove(registration, current_world())
    return True


def registered() -> dict[int, ProcessSet]:
    """All sets of the job by `process_set_id`, also those that this rank is not in."""
    current_place()
    return {0: global_process_set, **dict(sorted(membership.added.items()))}


def with_ranks(ranks: Iterable[int]) -> ProcessSet:
    """The set that has exactly these ranks."""
    wanted = sorted(ranks)
    is_global = wanted == list(range(current_place().size))
    return global_process_set if is_global else membership.find_by_ranks(wanted)


def is_member(process_set: ProcessSet) -> bool:
    """`process_set.included()`, which refuses anything but a set that is in use."""
    check_process_set(process_set)
    current_place()
    if process_set.process_set_id is None:
        raise ValueError(
            f"{process_set} was never added, or has been removed. Pass it to add_process_set() or "
            "to init(process_sets=[...]) on every rank."
        )
    return bool(process_set.included())


def group_of(process_set: ProcessSet) -> Group:
    if process_set is global_process_set:
        return current_world()
    if process_set is inner_set:
        return registry.inner_group(current_world())
    if not is_member(process_set):
        raise ValueError(
            f"Rank {current_place().rank} is not in {process_set}, so it cannot take part in that "
            "set's collectives. Make the call only where process_set.included() is True."
        )
    current_world()  # a worker is a member, but cannot communicate
    registration = registration_of(process_set)
    assert registration and registration.group
    return registration.group


def root_in(process_set: ProcessSet, root_rank: Any) -> int:
    """The position in the set of `root_rank`, which is a rank of the whole job."""
    is_member(process_set)
    root = check_integer("root_rank", root_rank, 0, current_place().size - 1)
    if (registration := registration_of(process_set)) is None:
        return root
    if root not in registration.ranks:
        raise ValueError(
            f"root_rank must be in {process_set}, but is {root}. It is a rank of the whole job, "
            "as rank() gives it, and not a position in the set."
        )
    return registration.ranks.index(root)


def check_process_set(process_set: object) -> ProcessSet:
    if not isinstance(process_set, ProcessSet):
        raise TypeError(
            f"process_set must be a ProcessSet, not {process_set!r:.80}; add_process_set() makes "
            "one from a list of ranks."
        )
    return process_set
