"""A function on its way to a rank, and its result or its exception on the way back."""

import base64
import pickle
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cloudpickle

from distopt.base.errors import DistoptError


class RemoteTraceback(Exception):
    """The cause of an exception that a rank has raised, which shows where it did."""


def pack(value: Any) -> str:
    return base64.b64encode(cloudpickle.dumps(value)).decode()


def unpack(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))


def pack_call(
    function: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any] | None
) -> str:
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}.")
    if isinstance(args, str | bytes) or not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple, as in args=(value,), not {type(args).__name__}.")
    try:
        return pack((function, tuple(args), dict(kwargs or {})))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"The function, its arguments or a global that it uses cannot be pickled ({error}). "
            "Make such an object inside the function."
        ) from error


def pack_error(error: BaseException) -> list[str]:
    """The exception and its traceback. One that would not survive becomes a `DistoptError`."""
    trace = "".join(traceback.format_exception(error))
    try:
        unpack(packed := pack(error))
    except Exception:
        packed = pack(DistoptError(traceback.format_exception_only(error)[-1].strip()))
    return [packed, trace]


def unpack_error(rank: int, packed: str, trace: str) -> BaseException:
    error: BaseException = unpack(packed)
    error.__cause__ = RemoteTraceback(f"on rank {rank}:\n\n{trace}")
    return error
