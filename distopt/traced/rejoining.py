"""After `join()`, gives every rank what the last rank has learned, in Keras and TensorFlow.

Ranks must pair up their optimizers and tapes, though one may have loaded a model alone, or not yet
have collected a dead one. So each gets its number when it first trains, which ranks do together.
"""

import gc
import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from distopt.base.log import logger
from distopt.collectives import joining
from distopt.collectives.objects import allgather_object, broadcast_object
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, global_process_set, group_of

# A learner's number, if it has trained, and the shapes of its variables.
_Entry = tuple[int | None, list[tuple[int, ...]]]

_NAME = "what the last rank has learned"
_UNPAIRED = (
    "join() could not give every rank the weights of rank %d, because some rank has not trained "
    "them yet, or holds them outside their variables. Call optimizer.build() on every rank before "
    "training, or broadcast_variables() with that rank now."
)

_learners: "weakref.WeakValueDictionary[int, Learner]" = weakref.WeakValueDictionary()
_created = itertools.count()
# The numbers that this rank has given out, or knows to be taken.
_met: weakref.WeakKeyDictionary[Group, set[int]] = weakref.WeakKeyDictionary()


class Learner(ABC):
    """Variables that the ranks of a process set train together."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        self.numbers: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()
        _learners[next(_created)] = self

    @abstractmethod
    def shared(self) -> list[Any]:
        """The variables that must be the same on every rank, or none if they lack their values."""

    @abstractmethod
    def broadcast(self, root_rank: int) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Hands in what this rank has computed but not yet sent."""

    def touched(self) -> list[Any]:
        """All variables that `finish` and `broadcast` may change."""
        return self.shared()

    def note_unpaired(self) -> None:  # noqa: B027
        """Some rank could not catch up, and will take its next pass for the first."""

    def before_broadcast(self) -> None:  # noqa: B027
        """The script is about to make some variables equal, perhaps after an error."""

    def trains_any(self, variables: Sequence[Any]) -> bool:
        return False

    def loaded(self) -> Any:  # noqa: B027
        """What came from a file with the variables, and is in none that a script can list."""

    def take_loaded(self, loaded: Any) -> None:  # noqa: B027
        """Takes the `loaded()` of another rank."""

    def note_training(self) -> None:
        group = group_of(self.process_set)
        if group not in self.numbers:
            met = _met.setdefault(group, set())
            self.numbers[group] = next(n for n in itertools.count() if n not in met)
            met.add(self.numbers[group])

    def number(self) -> int | None:
        is_in_use = self.process_set.included()
        return self.numbers.get(group_of(self.process_set)) if is_in_use else None


def trained_learners() -> list[Learner]:
    """Those that have trained in the present job, in the order in which they take their steps."""
    trained = [learner for learner in list(_learners.values()) if learner.number() is not None]
    return sorted(trained, key=lambda learner: learner.number() or 0)


def prepare_broadcast(variables: Sequence[Any], root_rank: int, process_set: ProcessSet) -> None:
    """Lets what belongs to the variables follow them, such as a loss scale. All ranks call this."""
    learners = [each for each in trained_learners() if each.process_set is process_set]
    for learner in learners:
        learner.before_broadcast()
    chosen = {each.number(): each for each in learners if each.trains_any(variables)}
    is_root = global_process_set.rank() == root_rank
    own = {number: each.loaded() for number, each in chosen.items() if is_root}
    for number, loaded in broadcast_object(own, root_rank, "what is loaded", process_set).items():
        if number in chosen and not is_root:
            chosen[number].take_loaded(loaded)


def _finish() -> None:
    for learner in trained_learners():
        learner.finish()


def _catch_up(last: Mapping[ProcessSet, int]) -> None:
    for process_set in sorted(last, key=lambda chosen: chosen.process_set_id or 0):
        if process_set.size() > 1:
            _catch_up_within(process_set, last[process_set])


def _catch_up_within(process_set: ProcessSet, last: int) -> None:
    group, own_rank = group_of(process_set), process_set.rank()
    met = allgather_object(_met.get(group, set()), _NAME, process_set)
    if any(numbers != met[0] for numbers in met):
        gc.collect()  # or a dropped learner could pass for one that some rank has yet to train
    learners = [each for each in list(_learners.values()) if each.process_set is process_set]
    own = [(each.number(), [tuple(v.shape) for v in each.shared()]) for each in learners]
    lists = allgather_object(own, _NAME, process_set)
    unpaired = set()
    for number, shapes in lists[process_set.ranks.index(last)]:
        if number is None:
            continue
        places = [_find(number, shapes, *rank) for rank in zip(met, lists, strict=True)]
        if shapes and None not in places:
            for entries, place in zip(lists, places, strict=True):
                entries[place] = (number, shapes)
            chosen = learners[places[own_rank] or 0]
            chosen.numbers[group] = number
            chosen.broadcast(last)
        elif not any(_is_gone(number, *rank) for rank in zip(met, lists, strict=True)):
            unpaired.add(number)
            for each in learners:
                if each.number() == number:
                    each.note_unpaired()
    # A rank that trains those later must give them the numbers that the others did.
    _met[group] = met[own_rank] | (set().union(*met) - unpaired)
    if unpaired and own_rank == 0:
        logger.warning(_UNPAIRED, last)


def _find(number: int, shapes: Any, met: set[int], entries: list[_Entry]) -> int | None:
    """A rank that joined before it trained at all may still have just one learner that fits."""
    wanted = (number if number in met else None, shapes)
    return entries.index(wanted) if entries.count(wanted) == 1 else None


def _is_gone(number: int, met: set[int], entries: list[_Entry]) -> bool:
    return number in met and all(known != number for known, _ in entries)


joining.before_join(_finish)
joining.after_join(_catch_up)
