"""The arguments that collectives share, and their checks."""

import enum
import math
from typing import Any, Final

import numpy as np

from distopt.base.checks import check_integer, check_real


class ReduceOp(enum.IntEnum):
    """How the ranks' values are combined."""

    # The values of ReduceOp in csrc/kernels/dtype.h.
    Average = 0
    Sum = 1
    Min = 2
    Max = 3
    Product = 4
    Adasum = 5


Average: Final = ReduceOp.Average
Sum: Final = ReduceOp.Sum
Min: Final = ReduceOp.Min
Max: Final = ReduceOp.Max
Product: Final = ReduceOp.Product
Adasum: Final = ReduceOp.Adasum


class RenumberedOp(enum.IntEnum):
    """The base for another library's numbers. Each member stands for the op of its name."""


def check_op(op: object, average: object = None) -> ReduceOp:
    """The op that is meant, where `average` is the older way to choose Average or Sum."""
    if average is not None:
        if type(average) not in (bool, np.bool_, int) or average not in (True, False):
            raise TypeError(
                f"average must be True or False, not {average!r}; pass op and name by keyword."
            )
        if op is not None:
            raise ValueError("Pass op or average, not both.")
        return Average if average else Sum
    if op is None:
        return Average
    if type(op) is ReduceOp:
        return op
    if isinstance(op, RenumberedOp):
        return ReduceOp[op.name]
    raise TypeError(f"op must be distopt's Average, Sum, Min, Max, Product or Adasum, not {op!r}.")


def check_name(name: object) -> str:
    if name is None:
        return ""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string or None, not {type(name).__name__}.")
    # File names can hold lone surrogates, which have no UTF-8 form.
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def check_splits(splits: Any, rows: int, size: int) -> list[int]:
    if splits is None:
        if rows % size:
            raise ValueError(
                f"The tensor's {rows} rows do not divide evenly among {size} ranks; pass splits."
            )
        return [rows // size] * size
    values = splits.tolist() if hasattr(splits, "tolist") else splits
    if not isinstance(values, list | tuple):
        raise ValueError(f"splits must be a list or 1-d tensor of integers, not {splits!r}.")
    try:
        return [check_integer("each of splits", value, 0, rows) for value in values]
    except TypeError as error:
        raise ValueError(str(error)) from None


def check_list(tensors: Any) -> list[Any]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(
            f"tensors must be a list or tuple of tensors, not {type(tensors).__name__}."
        )
    return list(tensors)


def check_predivide(value: Any, op: ReduceOp) -> float:
    factor = check_real("gradient_predivide_factor", value)
    if not (0 < factor < math.inf and 1 / factor < math.inf):
        raise ValueError(f"gradient_predivide_factor must be positive and finite, not {factor}.")
    if factor != 1 and op is not Average:
        raise ValueError(f"gradient_predivide_factor needs op=Average, not op={op.name}.")
    return factor
