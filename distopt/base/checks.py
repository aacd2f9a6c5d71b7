"""Checks of the numbers that users pass."""

import numbers
import operator
from typing import Any


def check_real(argument: str, value: Any) -> float:
    if type(value) is float:
        return value
    is_scalar_tensor = getattr(value, "shape", None) == () and "complex" not in str(value.dtype)
    if not (isinstance(value, numbers.Real) or is_scalar_tensor):
        raise TypeError(f"{argument} must be a real number, not {value!r}.")
    try:
        return float(value)
    except (OverflowError, ValueError) as error:
        raise ValueError(f"{argument} must be a finite real number ({error}).") from None


def check_integer(argument: str, value: Any, lowest: int, highest: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, not {value!r}.") from None
    if number < lowest or (highest is not None and number > highest):
        valid = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise ValueError(f"{argument} must be {valid}, not {number}.")
    return number
