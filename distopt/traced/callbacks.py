"""What the core asks of Python while a graph runs."""

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.collectives import joining
from distopt.traced.checks import look, sample
from distopt.traced.naming import set_of
from distopt.traced.routines import run_routine
from distopt.world import lifecycle, process_sets, queries
from distopt.world.process_sets import group_of, is_member

# By these names, in csrc/bindings/graphs.cpp.
__all__ = ["answer", "engine_of", "look", "run_routine", "sample"]

# What "included" answers in place of 0 or 1.
PROCESS_SET_ERROR_INIT, PROCESS_SET_ERROR_UNKNOWN_SET = -1, -2
# For the question "error". TensorFlow would turn what a Python op raises into an UnknownError.
unraised: list[Exception] = []


def answer(name: str, process_set_id: int) -> int:
    if name == "error":
        if unraised:
            raise unraised.pop()
        return 0
    if name == "join":
        return joining.join()
    if name not in ("size", "included"):
        return int(getattr(queries, name)())
    if name == "included" and not lifecycle.is_initialized():
        return PROCESS_SET_ERROR_INIT
    known = process_sets.registered()
    if name == "included":
        chosen = known.get(process_set_id)
        return PROCESS_SET_ERROR_UNKNOWN_SET if chosen is None else int(is_member(chosen))
    if process_set_id not in known:
        raise ValueError(f"process_set_id must be one of {list(known)}, not {process_set_id}.")
    return len(known[process_set_id].ranks)


def engine_of(members: str) -> _core.Engine:
    """For the core, when a graph first needs the set."""
    if not lifecycle.is_initialized():
        raise DistoptError("distopt is not initialised; call init() first.")
    return group_of(set_of(members)).engine
