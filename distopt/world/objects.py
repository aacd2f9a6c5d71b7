"""Python objects as a collective's bytes. They are pickles, so ranks must trust each other."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLGATHER
from distopt.world.group import Group

T = TypeVar("T")
Bytes = NDArray[np.uint8]

# A payload's first byte. A failure is sent too, so that all ranks raise and none is left waiting.
_PICKLED, _FAILED = 0, 1


def allgather(
    group: Group, own: T, name: str, run: Callable[[_core.Request], object] | None = None
) -> list[T]:
    """Every rank's object, in the group's order."""
    request = gather_request(group, own, name)
    (run or group.engine.run)(request)
    return list(gathered(request).values())


def gather_request(group: Group, own: Any, name: str) -> _core.Request:
    return _core.Request(ALLGATHER, [encode(group, own)], None, name)


def gathered(request: _core.Request) -> dict[int, Any]:
    """By position in the group. A rank in `join()` has no entry."""
    [(joined, lengths)] = request.results()
    parts = np.split(joined, np.cumsum(lengths)[:-1])
    return {position: decode(part) for position, part in enumerate(parts) if len(part)}


def encode(group: Group, value: Any) -> Bytes:
    try:
        status, data = _PICKLED, _dump(value)
    except Exception as error:
        message = (
            f"The object of rank {group.own_rank} cannot be pickled ({error!r}). Send plain data."
        )
        status, data = _FAILED, message.encode(errors="backslashreplace")
    return np.concatenate([np.array([status], np.uint8), np.frombuffer(data, np.uint8)])


def check(payload: Bytes) -> None:
    if payload[0] == _FAILED:
        raise DistoptError(payload[1:].tobytes().decode())


def decode(payload: Bytes) -> Any:
    check(payload)
    return pickle.loads(payload[1:].data)


def _dump(value: Any) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):  # a lambda, or a local class
        import cloudpickle

        return bytes(cloudpickle.dumps(value))
