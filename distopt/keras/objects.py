"""Reads and changes what a script hands to Keras: its nested data, models and callbacks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from distopt.traced.keras_library import MODULES


def is_keras_own(thing: Any) -> bool:
    """For a class or a method, which a user's subclass may have overridden."""
    return thing.__module__.partition(".")[0] in MODULES


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, dict | list | tuple):
        for entry in nested.values() if isinstance(nested, dict) else nested:
            yield from leaves(entry)
    elif nested is not None:
        yield nested


def shadow(owner: Any, name: str, value: Any) -> Callable[[], None]:
    """Sets an attribute without Keras tracking it, and returns what undoes that."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value

    def restore() -> None:
        attributes.pop(name, None)
        attributes.update(before)

    return restore
