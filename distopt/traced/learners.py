"""What `join()` and `broadcast_variables()` need of Keras's optimizers and TensorFlow's tapes."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from distopt.collectives.objects import broadcast_object
from distopt.training import catch_up
from distopt.world.process_sets import ProcessSet, global_process_set


class Learner(catch_up.Learner):
    @abstractmethod
    def shared(self) -> list[Any]:
        """The variables that must be the same on every rank, or none if they lack their values."""

    def outline(self) -> list[Any]:
        return [tuple(variable.shape) for variable in self.shared()]

    def touched(self) -> list[Any]:
        """All variables that `join()` may change."""
        return self.shared()

    def before_broadcast(self) -> None:
        """The script is about to make some variables equal, perhaps after an error."""

    def trains_any(self, variables: Sequence[Any]) -> bool:
        return False

    def loaded(self) -> Any:
        """What came from a file with the variables, and is in none that a script can list."""

    def take_loaded(self, loaded: Any) -> None:
        """Takes the `loaded()` of another rank."""


def trained_learners() -> list[Learner]:
    return [each for each in catch_up.trained_learners() if isinstance(each, Learner)]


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
