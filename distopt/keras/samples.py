"""A fingerprint of the data that a rank trains on, which takes nothing away from `fit`."""

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from distopt import _core
from distopt.keras.objects import leaves
from distopt.keras.values import to_array

_ROWS = 32


def fingerprint(data: Any) -> int | None:
    """Of some rows of each array, or None if `data` has no dense arrays."""
    found: list[Any] = []
    for leaf in filter(_is_dense, leaves(data)):
        rows = to_array(getattr(leaf, "iloc", leaf)[:: max(1, leaf.shape[0] // _ROWS)])
        values = repr(rows.tolist()).encode() if rows.dtype.hasobject else rows.tobytes()
        found += [int(leaf.shape[0]), np.frombuffer(values, np.uint8)]
    return _core.fingerprint(found) if found else None


def is_empty(data: Any) -> bool:
    return any(leaf.shape[0] == 0 for leaf in filter(_is_dense, leaves(data)))


def counting_passes(dataset: Any) -> Any:
    """A `tf.data.Dataset` with the same elements, of which `passes_over` knows."""
    tf = importlib.import_module("tensorflow")
    passes, tick = tf.Variable(0, trainable=False), tf.data.Dataset.from_tensors(0)
    ticks = tick.map(lambda _: passes.assign_add(1)).concatenate(tick.repeat())
    counted = tf.data.Dataset.zip((ticks, dataset)).map(lambda _, element: element)
    counted._distopt_passes = passes
    return counted


def passes_over(data: Any) -> list[int]:
    counted = (stage for stage in stages_of(data) if hasattr(stage, "_distopt_passes"))
    return [int(stage._distopt_passes) for stage in counted]


def stages_of(data: Any) -> Iterator[Any]:
    """A `tf.data.Dataset` and all that it is made of. Anything else has none."""
    pending = [data] if hasattr(data, "_variant_tensor") else []
    while pending:
        yield (stage := pending.pop())
        pending += stage._inputs()


def _is_dense(leaf: Any) -> bool:
    is_array = hasattr(leaf, "__array__") and len(getattr(leaf, "shape", ())) > 0
    return is_array and not getattr(leaf, "is_sparse", False)
