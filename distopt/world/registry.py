"""Adds and removes process sets.

Ranks first show each other what they were given, and then all judge the same reports, so that a
wrong set is an error on every rank.
"""

from __future__ import annotations

import contextlib
import itertools
import zlib
from collections.abc import Sequence
from typing import Any

from distopt.base.errors import MismatchError
from distopt.world import exits, membership, objects
from distopt.world.bootstrap import Bootstrap
from distopt.world.group import Group
from distopt.world.membership import ProcessSet, Registration
from distopt.world.mpi.communicator import ranks_of

Ranks = tuple[int, ...]
Report = tuple[bool, list[int]]  # whether it is a communicator, and its ranks

_inner: list[Registration] = []  # of the present world, once it has been asked for


def check_sets(process_sets: Any) -> list[ProcessSet]:
    if process_sets is None or (isinstance(process_sets, str) and process_sets == "dynamic"):
        return []
    if isinstance(process_sets, list | tuple) and all(
        isinstance(each, ProcessSet) for each in process_sets
    ):
        return [each for each in process_sets if each.process_set_id != 0]
    raise ValueError(
        f'process_sets must be a list of ProcessSet or "dynamic", not {process_sets!r:.80}.'
    )


def add(sets: Sequence[ProcessSet], world: Group, may_exist: bool) -> None:
    made = judge(objects.allgather(world, reports_of(sets, world), "add_process_set"), may_exist)
    with exits.connecting():
        register(sets, made, world.place.rank, world)


def add_in_worker(sets: Sequence[ProcessSet], rank: int) -> None:
    """A worker runs the script's top level again, and may ask the sets for their ranks."""
    listed = [each for each in sets if each.mpi_comm is None]
    register(listed, [[tuple(each.ranks)] for each in listed], rank, None)


def remove(registration: Registration, world: Group) -> None:
    if registration.group:
        registration.group.flush()
    wanted = objects.allgather(world, registration.batch[0], "remove_process_set")
    _require_alike(wanted, "the process_set_id to remove")
    for group in end(registration.batch):
        group.close()


def reports_of(sets: Sequence[ProcessSet], world: Group) -> list[Report]:
    return [
        (False, each.ranks)
        if each.mpi_comm is None
        else (True, sorted(ranks_of(each.mpi_comm, world.bootstrap)))
        for each in sets
    ]


def judge(by_rank: Sequence[list[Report]], may_exist: bool = False) -> list[list[Ranks]]:
    """For each given set, the sets that it makes: a split communicator makes one for each part."""
    size = len(by_rank)
    _require_alike([len(reports) for reports in by_rank], "the number of process sets")
    made = [_parts_of(reports) for reports in zip(*by_rank, strict=True)]
    taken = set() if may_exist else {tuple(each.ranks) for each in membership.added.values()}
    taken.add(tuple(range(size)))
    for ranks in itertools.chain(*made):
        if ranks in taken:
            twin = "global_process_set" if len(ranks) == size else "another process set"
            raise ValueError(
                f"A process set of the ranks {list(ranks)} would be a duplicate of {twin}. "
                "Use that one."
            )
        taken.add(ranks)
    return made


def _require_alike(values: Sequence[object], what: str) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise MismatchError(
                f"Ranks disagree on {what}: {values[0]!s:.200} on rank 0; {value!s:.200} on rank "
                f"{rank}. Every rank must add and remove the same process sets, in the same order, "
                "also those that it is not in."
            )


def _parts_of(reports: Sequence[Report]) -> list[Ranks]:
    size, lists = len(reports), [ranks for _, ranks in reports]
    if not any(is_comm for is_comm, _ in reports):
        _require_alike(lists, "the ranks of a process set")
        membership.check_members(lists[0], size, "a process set")
        return [tuple(lists[0])]
    parts = sorted({tuple(ranks) for ranks in lists if ranks})
    if not parts:
        raise ValueError("The communicator of a process set is MPI.COMM_NULL on every rank.")
    for part in parts:
        if part[0] < 0 or part[-1] >= size:
            raise ValueError(
                "The communicator of a process set must be an intracommunicator, and all its "
                "members must be in the job that init() made."
            )
        membership.check_members(list(part), size, "a process set")  # a rank may have given a list
        if other := [rank for rank in part if tuple(lists[rank]) != part]:
            raise MismatchError(
                f"Ranks disagree on the communicator of a process set: one holds the ranks "
                f"{list(part)}, but that of rank {other[0]} holds {lists[other[0]]}. All members "
                "must pass the same communicator."
            )
    return parts


def register(
    sets: Sequence[ProcessSet], made: list[list[Ranks]], rank: int, world: Group | None
) -> None:
    """All ranks call this with what `judge` returned. A worker has no world."""
    for given, parts in zip(sets, made, strict=True):
        known = {each.ranks: each for each in _registrations()}
        unknown = [part for part in parts if part not in known]
        free = (number for number in itertools.count(1) if number not in membership.added)
        batch = tuple(itertools.islice(free, len(unknown)))
        new = {
            part: Registration(number, part, part.index(rank) if rank in part else None, batch)
            for number, part in zip(batch, unknown, strict=True)
        }
        own = next((part for part in parts if rank in part), parts[0])
        if world is not None and new:  # first, since it can fail
            _connect(new.get(own) if rank in own else None, world)
        for part, registration in new.items():
            membership.added[registration.number] = given if part == own else ProcessSet(part)
            membership.bind(membership.added[registration.number], registration)
        membership.bind(given, (known | new)[own])


def _connect(registration: Registration | None, world: Group) -> None:
    assert world.bootstrap  # a job of one has no set but the global one
    part = registration.number if registration else None
    with contextlib.ExitStack() as stack:
        with world.bootstrap.deadline(world.settings):
            members = stack.enter_context(world.bootstrap.split(part))
        if registration and members:
            group = Group.connect(members, world.settings, world)
            group.engine.belong_to(world.engine, registration.number, registration.ranks)
            registration.group = group


def unlisted(ranks: Ranks, world: Group, purpose: str = "") -> Registration:
    """Of a group that only its own ranks know. Its number is no process set's."""
    number = -1 - zlib.crc32(f"{ranks}{purpose}".encode()) // 4
    return Registration(number, ranks, ranks.index(world.place.rank), ())


def connect_unlisted(registration: Registration, everyone: Bootstrap, world: Group) -> Group:
    """All of its ranks call this."""
    with everyone.subset(list(registration.ranks), world.settings, "the group") as members:
        group = Group.connect(members, world.settings, world)
    group.engine.belong_to(world.engine, registration.number, registration.ranks)
    registration.group = group
    return group


def inner_registration(world: Group) -> Registration:
    """This rank's host or, in a job on one host, this rank alone."""
    if not _inner:
        ranks = world.neighbours if world.spans_hosts else (world.place.rank,)
        _inner.append(unlisted(ranks, world, "inner steps"))
    return _inner[0]


def inner_group(world: Group) -> Group:
    """It is connected when its ranks first need it."""
    registration = inner_registration(world)
    if registration.group is None and world.bootstrap and len(registration.ranks) > 1:
        with exits.connecting():
            return connect_unlisted(registration, world.bootstrap, world)
    registration.group = registration.group or Group.alone(world.settings, world.own_rank)
    return registration.group


def _registrations() -> list[Registration]:
    return list(filter(None, map(membership.registration_of, membership.added.values())))


def groups() -> list[Group]:
    """Those of the sets that this rank is in."""
    return [each.group for each in (*_registrations(), *_inner) if each.group]


def end_all() -> None:
    end(list(membership.added))
    _inner.clear()


def end(numbers: Sequence[int]) -> list[Group]:
    """Makes sets invalid, and returns the groups that this rank has yet to leave."""
    left = []
    for number in numbers:
        registration = membership.registration_of(membership.added.pop(number))
        assert registration
        if registration.group:
            left.append(registration.group)
        registration.group, registration.has_ended = None, True
    return left
