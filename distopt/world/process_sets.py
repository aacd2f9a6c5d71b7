"""The ranks that a collective runs over."""

from distopt.world.group import Group
from distopt.world.lifecycle import current_place, current_world


class ProcessSet:
    """The type of `global_process_set`, which holds every rank."""

    process_set_id = 0

    @property
    def ranks(self) -> list[int]:
        return list(range(self.size()))

    def size(self) -> int:
        return current_place().size

    def rank(self) -> int:
        return current_place().rank

    def included(self) -> bool:
        return True

    def __reduce__(self) -> str:
        return "global_process_set"


global_process_set = ProcessSet()


def group_of(process_set: ProcessSet) -> Group:
    if process_set is not global_process_set:
        raise TypeError(
            f"process_set must be global_process_set, not {process_set!r}. "
            "To work with fewer ranks, pass their communicator to init()."
        )
    return current_world()
