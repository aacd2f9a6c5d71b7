"""Adasum in a framework's own operations, so that the framework can differentiate it."""

from collections.abc import Callable
from typing import Any


def adasum_of(tensors: list[Any], total: Callable[..., Any], where: Callable[..., Any]) -> Any:
    """What csrc/collectives/adasum.cpp computes from the ranks' tensors, which should be float64.

    `total` and `where` are the framework's `sum` and `where`.
    """

    def share(own: Any, other: Any) -> Any:
        square = total(own * own)
        return own * (1 - total(own * other) / (2 * where(square == 0, square + 1, square)))

    if len(tensors) == 1:
        return tensors[0]
    half = 1 << ((len(tensors) - 1).bit_length() - 1)
    a, b = adasum_of(tensors[:half], total, where), adasum_of(tensors[half:], total, where)
    return share(a, b) + share(b, a)
