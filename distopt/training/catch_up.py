"""After `join()`, gives every rank what the last rank has learned.

Ranks must first pair up their optimizers and tapes, though one may have loaded a model alone, not
yet have collected a dead one, or have joined before it trained at all.
"""

import gc
import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from distopt.base.log import logger
from distopt.collectives import joining
from distopt.collectives.objects import allgather_object
from distopt.training.numbering import Number, taken_in
from distopt.world.process_sets import ProcessSet, group_of

_UNPAIRED = (
    "join() could not give every rank the weights of rank %d, because some rank has not trained "
    "them yet, or holds them outside their variables. Make and build the optimizer on every rank "
    "before training, or broadcast from that rank now."
)

_learners: "weakref.WeakValueDictionary[int, Learner]" = weakref.WeakValueDictionary()
_created = itertools.count()


class Learner(ABC):
    """What the ranks of a process set train together: an optimizer's replica, or a tape's."""

    def __init__(self, process_set: ProcessSet, number: Number | None = None) -> None:
        self.process_set, self.number = process_set, number or Number(process_set)
        _learners[next(_created)] = self

    @abstractmethod
    def outline(self) -> list[Any]:
        """Plain data that its twins on other ranks have too. Empty if it cannot catch up."""

    @abstractmethod
    def broadcast(self, root_rank: int) -> None: ...

    def owner(self) -> object:
        """What must stay alive while it catches up."""
        return self

    def progress(self) -> object:
        """If that is not None, and the same on all ranks, none has missed anything."""
        return None

    def before_join(self) -> None:  # noqa: B027
        """Hands in what this rank has computed but not yet sent."""

    def after_join(self, is_paired: bool) -> None:  # noqa: B027
        """Unless `is_paired`, some rank has yet to meet it."""


class _Entry(NamedTuple):
    number: int | None
    outline: list[Any]
    progress: object


class _Report(NamedTuple):
    """Of one rank."""

    taken: set[int]
    entries: list[_Entry]

    def place_of(self, wanted: _Entry) -> int | None:
        """A rank that joined before it trained at all may still have just one learner that fits."""
        number = wanted.number if wanted.number in self.taken else None
        fitting = [i for i, each in enumerate(self.entries) if each[:2] == (number, wanted.outline)]
        return fitting[0] if len(fitting) == 1 else None

    def has_dropped(self, number: int) -> bool:
        return number in self.taken and all(each.number != number for each in self.entries)


def trained_learners() -> list[Learner]:
    """Those that this rank has trained in the present job, in the order of their steps."""
    included = (each for each in list(_learners.values()) if each.process_set.included())
    numbered = ((each.number.within(), each) for each in included)
    trained = [(number, each) for number, each in numbered if number is not None]
    return [each for _, each in sorted(trained, key=lambda pair: pair[0])]


def _prepare() -> None:
    for learner in trained_learners():
        learner.before_join()


def _catch_up(last: Mapping[ProcessSet, int]) -> None:
    for process_set in sorted(last, key=lambda each: each.process_set_id or 0):
        if process_set.size() > 1:
            _catch_up_in(process_set, last[process_set])


def _catch_up_in(process_set: ProcessSet, last: int) -> None:
    taken, own_rank = taken_in(group_of(process_set)), process_set.rank()
    if any(each != taken for each in allgather_object(taken, "join", process_set)):
        gc.collect()  # or a dropped learner could pass for one that some rank has yet to train
    owned = [(each, each.owner()) for each in list(_learners.values())]
    learners = [each for each, owner in owned if owner and each.process_set is process_set]
    entries = [_Entry(each.number.within(), each.outline(), each.progress()) for each in learners]
    reports = allgather_object(_Report(taken, entries), "what is trained", process_set)

    unpaired = set()
    for wanted in list(reports[process_set.ranks.index(last)].entries):
        if wanted.number is None:
            continue
        places = [report.place_of(wanted) for report in reports]
        if wanted.outline and None not in places:
            pairs = list(zip(reports, places, strict=True))
            is_level = all(report.entries[at].progress == wanted.progress for report, at in pairs)
            for report, at in pairs:
                report.entries[at] = wanted
            learners[places[own_rank]].number.take(wanted.number)
            if wanted.progress is None or not is_level:
                learners[places[own_rank]].broadcast(last)
        elif not any(report.has_dropped(wanted.number) for report in reports):
            unpaired.add(wanted.number)
    for learner in learners:
        learner.after_join(learner.number.within() not in unpaired)
    # A rank that trains the unpaired later must give them the numbers that the others did.
    taken |= set().union(*(report.taken for report in reports)) - unpaired
    if unpaired and own_rank == 0:
        logger.warning(_UNPAIRED, last)


joining.before_join(_prepare)
joining.after_join(_catch_up)
