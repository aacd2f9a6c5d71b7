"""Horovod's TensorFlow functions that take a `session`, or need one. This loads no framework."""

from collections.abc import Callable
from typing import Any

from distopt.base.not_offered import SESSIONS, NotOfferedError
from distopt.collectives import objects
from distopt.world.process_sets import ProcessSet, global_process_set


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the object of `root_rank` on every rank. What the others pass is ignored."""
    return broadcast_object_fn(root_rank, session, name, process_set)(obj)


def broadcast_object_fn(
    root_rank: int = 0,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """`broadcast_object` as a function of the object alone."""
    _refuse(session)
    return lambda obj: objects.broadcast_object(obj, root_rank, name, process_set)


def allgather_object(
    obj: Any,
    session: None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Returns a list of every rank's object, by rank."""
    _refuse(session)
    return objects.allgather_object(obj, name, process_set)


def broadcast_global_variables(root_rank: int) -> None:
    """Refuses, as in Horovod under eager execution: only TensorFlow 1 has global variables."""
    raise NotOfferedError(
        "There are no global variables outside TensorFlow 1, whose sessions distopt does not "
        "offer. Call broadcast_variables(model.weights, root_rank)."
    )


def _refuse(session: object) -> None:
    if isinstance(session, str):
        raise TypeError(f"session must be None, not {session!r}; pass name by keyword.")
    if session is not None:
        raise NotOfferedError(f"distopt does not offer {SESSIONS}")
