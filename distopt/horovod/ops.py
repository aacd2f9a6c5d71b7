"""The ops, by Horovod's numbers."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any, Final

from distopt.collectives import arguments


class ReduceOp(arguments.RenumberedOp):
    """How the ranks' values are combined."""

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Horovod's are plain numbers, which load without it."""
        return int, (self.value,)


NAMES: Final = {"ReduceOp": ReduceOp, **ReduceOp.__members__}


def takes_op(thing: Any) -> bool:
    return inspect.isfunction(thing) and "op" in inspect.signature(thing).parameters


def with_op_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `op` be a plain number, which distopt's own functions refuse."""
    names = list(inspect.signature(function).parameters)
    at = names.index("op") if "op" in names else None

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if "op" in kwargs:
            kwargs["op"] = _op_of(kwargs["op"])
        elif at is not None and at < len(args):
            args = (*args[:at], _op_of(args[at]), *args[at + 1 :])
        return function(*args, **kwargs)

    return wrapper


def _op_of(op: Any) -> Any:
    if isinstance(op, (ReduceOp, arguments.ReduceOp, bool)) or not isinstance(op, numbers.Integral):
        return op
    if op not in list(ReduceOp):
        known = ", ".join(f"{each.name} ({each.value})" for each in ReduceOp)
        raise ValueError(f"op must be one of {known}, not {op}.")
    return ReduceOp(int(op))
