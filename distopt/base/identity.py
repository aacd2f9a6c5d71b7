"""Tells objects apart by identity, since tensors compare by their elements."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def distinct(things: Iterable[T], without: Iterable[object] = ()) -> list[T]:
    known = set(map(id, without))
    return list({id(thing): thing for thing in things if id(thing) not in known}.values())
