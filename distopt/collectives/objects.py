"""Collectives for Python objects. They travel as pickles, so ranks must trust each other."""

from typing import Any

import numpy as np

from distopt.collectives.arguments import check_name
from distopt.collectives.arrays import ArrayRequests
from distopt.world import objects
from distopt.world.process_sets import ProcessSet, global_process_set, group_of, root_in

_requests = ArrayRequests()


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the object of `root_rank` on every rank. What the others pass is ignored."""
    group = group_of(process_set)
    is_root = group.place.rank == root_in(process_set, root_rank)
    name = check_name(name) or "broadcast_object"
    payload = objects.encode(group, obj) if is_root else np.empty(0, np.uint8)
    length = np.array(payload.size, np.int64)
    _requests.broadcast([length], True, root_rank, name, process_set).run()
    if not is_root:
        payload = np.empty(int(length), np.uint8)
    _requests.broadcast([payload], True, root_rank, name, process_set).run()
    objects.check(payload)
    return obj if is_root else objects.decode(payload)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns a list of every rank's object, by rank."""
    return objects.allgather(group_of(process_set), obj, check_name(name) or "allgather_object")
