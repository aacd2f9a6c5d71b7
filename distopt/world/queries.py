"""A rank's place in the job. A rank's worker processes get their parent's answers."""

from distopt.world.lifecycle import current_place


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return current_place().rank


def size() -> int:
    """The number of ranks in the job."""
    return current_place().size


def local_rank() -> int:
    """This process's number among the ranks on its host."""
    return current_place().local_rank


def local_size() -> int:
    """The number of ranks on this host."""
    return current_place().local_size


def cross_rank() -> int:
    """This process's number among the ranks that have its `local_rank()`."""
    return current_place().cross_rank


def cross_size() -> int:
    """The number of ranks that have this process's `local_rank()`."""
    return current_place().cross_size


def is_homogeneous() -> bool:
    """Whether all hosts run the same number of ranks."""
    return current_place().homogeneous
