"""A commit in memory: a copy of a tree of values, with its arrays in a list of their own."""

from __future__ import annotations

import copy
import functools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from distopt.elastic.arrays import KINDS, Form, Kind, kind_of
from distopt.world.objects import Bytes

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered", Counter: "counter"}


@dataclass(frozen=True)
class Slot:
    """Stands in the tree for an array."""

    index: int


@dataclass(frozen=True)
class Snapshot:
    tree: Any
    kinds: list[Kind]
    arrays: list[Any]

    @staticmethod
    def view(tree: Any) -> Snapshot:
        """Its arrays are still the tree's own."""
        kinds, arrays, slots = list[Kind](), list[Any](), dict[Hashable, Slot]()

        def take(leaf: Any) -> Any:
            if (kind := kind_of(leaf)) is None:
                return _copy_of(leaf)
            slot = slots.setdefault(kind.identity(leaf), Slot(len(arrays)))
            if slot.index == len(arrays):
                kinds.append(kind)
                arrays.append(leaf)
            return slot

        return Snapshot(_mapped(tree, take), kinds, arrays)

    @staticmethod
    def of_bytes(tree: Any, forms: Sequence[Form], data: Sequence[Bytes]) -> Snapshot:
        kinds = [KINDS[form.kind] for form in forms]
        arrays = [KINDS[f.kind].from_bytes(each, f) for f, each in zip(forms, data, strict=True)]
        return Snapshot(tree, kinds, arrays)

    def copied(self, spares: Sequence[Any]) -> Snapshot:
        """Into the memory of `spares`, an earlier snapshot's arrays, where that fits."""
        spares, arrays = [*spares, *[None] * len(self.arrays)], self.arrays.copy()
        positions = defaultdict(list)
        for index, kind in enumerate(self.kinds):
            positions[kind].append(index)
        for kind, own in positions.items():
            copies = kind.copy([arrays[i] for i in own], [spares[i] for i in own])
            for index, each in zip(own, copies, strict=True):
                arrays[index] = each
        return Snapshot(self.tree, self.kinds, arrays)

    def filled(self, branch: Any, shares_memory: bool = False) -> Any:
        """A part of the tree as it was, for the caller to keep unless it `shares_memory`."""

        def give(leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return _copy_of(leaf)
            array = self.arrays[leaf.index]
            return array if shares_memory else self.kinds[leaf.index].copy([array], [None])[0]

        return _mapped(branch, give)

    @functools.cached_property
    def forms(self) -> list[Form]:
        return [kind.form(array) for kind, array in zip(self.kinds, self.arrays, strict=True)]

    def bytes_of(self, index: int) -> Bytes:
        return self.kinds[index].to_bytes(self.arrays[index])


def _mapped(value: Any, on_leaf: Callable[[Any], Any]) -> Any:
    if (kind := type(value)) in _ATOMS:
        return value
    if kind in MAPPINGS:
        return kind({key: _mapped(each, on_leaf) for key, each in value.items()})
    if kind is list or kind is tuple:
        return kind([_mapped(each, on_leaf) for each in value])
    return on_leaf(value)


def _copy_of(leaf: Any) -> Any:
    if any(hasattr(leaf, name) for name in ("load_state_dict", "set_weights", "assign_add")):
        raise TypeError(
            f"The state holds a {type(leaf).__name__} where it can only be copied, so the script's "
            "own would not be restored. Give it as a value of its own, to its framework's state."
        )
    return leaf if hasattr(leaf, "__self__") else copy.deepcopy(leaf)  # a method keeps its object
