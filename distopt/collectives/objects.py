"""Collectives for Python objects. They travel as pickles, so ranks must trust each other."""

import importlib.util
import pickle
from typing import Any

import numpy as np

from distopt.base.errors import DistoptError
from distopt.collectives.arguments import check_name
from distopt.collectives.arrays import Array, ArrayRequests
from distopt.world.process_sets import ProcessSet, global_process_set, group_of, root_in

_requests = ArrayRequests()


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the object of `root_rank` on every rank. What the others pass is ignored."""
    is_root = group_of(process_set).place.rank == root_in(process_set, root_rank)
    name = check_name(name) or "broadcast_object"
    payload = _encode(obj) if is_root else np.empty(0, np.uint8)
    length = np.array(payload.size, np.int64)
    _requests.broadcast([length], True, root_rank, name, process_set).run()
    if not is_root:
        payload = np.empty(int(length), np.uint8)
    _requests.broadcast([payload], True, root_rank, name, process_set).run()
    if is_root and payload[0] == _PICKLED:
        return obj
    return _decode(payload)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns a list of every rank's object, by rank."""
    name = check_name(name) or "allgather_object"
    payload = _encode(obj)
    [(joined, lengths)] = _requests.allgather([payload], name, process_set).run()
    return [_decode(part) for part in np.split(joined, np.cumsum(lengths)[:-1])]


# A payload's first byte. A failure is sent too, so that all ranks raise and none is left waiting.
_PICKLED, _FAILED = 0, 1


def _encode(obj: Any) -> Array:
    rank = global_process_set.rank()
    try:
        status, data = _PICKLED, _dump(obj)
    except Exception as error:
        message = (
            f"The object of rank {rank} cannot be pickled ({error!r}). Send plain data; for "
            "lambdas and local classes, install cloudpickle."
        )
        status, data = _FAILED, message.encode(errors="backslashreplace")
    return np.concatenate([np.array([status], np.uint8), np.frombuffer(data, np.uint8)])


def _dump(obj: Any) -> bytes:
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        if not importlib.util.find_spec("cloudpickle"):
            raise
    data: bytes = importlib.import_module("cloudpickle").dumps(obj)
    return data


def _decode(payload: Array) -> Any:
    if payload[0] == _FAILED:
        raise DistoptError(payload[1:].tobytes().decode())
    return pickle.loads(payload[1:].data)
