"""`ProcessSet`, and what it stands for once the ranks have agreed on it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from distopt.world import workers
from distopt.world.group import Group
from distopt.world.mpi.communicator import Comm, is_comm

MOST_RANKS = 1 << 20


@dataclass(eq=False)
class Registration:
    number: int
    ranks: tuple[int, ...]
    own_rank: int | None  # None outside the set
    batch: tuple[int, ...]  # the numbers of all parts of one split communicator
    group: Group | None = None  # None outside the set, in a worker, and once it has ended
    has_ended: bool = False


class ProcessSet:
    """Some of the job's ranks, given as a list or as an mpi4py communicator.

    Pass it to `init(process_sets=[...])` or `add_process_set` on every rank, and then as the
    `process_set` of collectives and optimizers. Until then, and after its removal,
    `process_set_id`, `size()`, `rank()` and `included()` are None.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Comm) -> None:
        self._comm = ranks_or_comm if is_comm(ranks_or_comm) else None
        self._ranks = sorted(check_ranks(ranks_or_comm)) if self._comm is None else None
        self._registration: Registration | None = None

    @property
    def mpi_comm(self) -> Any:
        """The communicator that was given, or None."""
        return self._comm

    @property
    def process_set_id(self) -> int | None:
        """0 for `global_process_set`, and else the lowest number that was free."""
        return known.number if (known := registration_of(self)) else None

    @property
    def ranks(self) -> Any:
        """The members, ascending. For a communicator, None until the set has been added."""
        return None if self._ranks is None else list(self._ranks)

    def size(self) -> Any:
        """The number of members."""
        return len(known.ranks) if (known := registration_of(self)) else None

    def rank(self) -> Any:
        """This rank's position in `ranks`. A `root_rank` is not such a position, but a rank."""
        if (known := registration_of(self)) is None:
            return None
        if known.own_rank is None:
            raise ValueError(f"This rank is not in {self}; test process_set.included() first.")
        return known.own_rank

    def included(self) -> Any:
        """Whether this rank is a member."""
        return known.own_rank is not None if (known := registration_of(self)) else None

    def __repr__(self) -> str:
        ranks = self.ranks
        if ranks and len(ranks) > 32:
            ranks = f"[{', '.join(map(str, ranks[:31]))}, ..., {ranks[-1]}]"
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )

    def __copy__(self) -> ProcessSet:
        return self

    def __deepcopy__(self, memo: object) -> ProcessSet:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        if known := registration_of(self):
            return ProcessSet._find, (self.ranks, known.number)
        return ProcessSet, (self.mpi_comm if self._ranks is None else self._ranks,)

    @classmethod
    def _find(cls, ranks: list[int], number: int) -> ProcessSet:
        """Pickles name this method and its arguments, so those must stay as they are."""
        return find_by_ranks(ranks, number)


# The sets of the present world by number, without the global one.
added: dict[int, ProcessSet] = {}


def registration_of(process_set: ProcessSet) -> Registration | None:
    """None for the global set, and for one that is not in use."""
    known = process_set._registration
    return None if known is None or known.has_ended else known


def bind(process_set: ProcessSet, registration: Registration) -> None:
    process_set._registration, process_set._ranks = registration, list(registration.ranks)


def find_by_ranks(ranks: Iterable[int], number: int | None = None) -> ProcessSet:
    """Pickles of the first release name this function and its arguments."""
    wanted = sorted(ranks)
    for process_set in added.values():
        if process_set.ranks == wanted:
            return process_set
    parent = workers.parents_place()
    if parent and number is not None and number not in added and wanted[-1] < parent.size:
        # A spawned worker has not run the lines under the `__main__` guard that added the set.
        own_rank = wanted.index(parent.rank) if parent.rank in wanted else None
        added[number] = ProcessSet(wanted)
        bind(added[number], Registration(number, tuple(wanted), own_rank, (number,)))
        return added[number]
    raise ValueError(
        f"This job has no process set of the ranks {wanted}. Call init() and add_process_set() "
        "before you load or run what was made with that set."
    )


def check_ranks(ranks: Any) -> list[int]:
    try:
        if not isinstance(ranks, str | bytes):
            numbers = list(map(operator.index, itertools.islice(ranks, MOST_RANKS + 1)))
            if len(numbers) <= MOST_RANKS:
                return numbers
    except TypeError:
        pass
    raise ValueError(
        f"Ranks must be given as a list of up to {MOST_RANKS} integers or as an mpi4py "
        f"communicator, not as {ranks!r:.80}."
    )


def check_members(ranks: list[int], size: int, what: str) -> None:
    if not ranks:
        raise ValueError(f"There must be at least one rank in {what}.")
    if outside := [rank for rank in ranks if not 0 <= rank < size]:
        raise ValueError(f"The ranks of {what} must be from 0 to {size - 1}, not {outside[0]}.")
    if len(set(ranks)) < len(ranks):
        repeated = next(a for a, b in itertools.pairwise(sorted(ranks)) if a == b)
        raise ValueError(f"Rank {repeated} is listed twice in {what}.")
