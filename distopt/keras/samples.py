"""A fingerprint of the data that a rank trains on, which takes nothing away from `fit`."""

import importlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from distopt import _core
from distopt.keras.models import leaves
from distopt.keras.values import to_array
from distopt.traced.keras_library import backend_of, library_of

_ROWS = 32
_JAX_STATE = ("trainable", "non_trainable", "optimizer", "metrics")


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


def passes_over(dataset: Any) -> list[int]:
    own = [int(dataset._distopt_passes)] if hasattr(dataset, "_distopt_passes") else []
    inputs = dataset._inputs() if hasattr(dataset, "_variant_tensor") else ()
    return own + [passes for stage in inputs for passes in passes_over(stage)]


def _is_dense(leaf: Any) -> bool:
    is_array = hasattr(leaf, "__array__") and len(getattr(leaf, "shape", ())) > 0
    return is_array and not getattr(leaf, "is_sparse", False)


def around_first_step(
    model: Any, data: Any, before: Callable[[int | None], None], after: Callable[[], None]
) -> Callable[[], None]:
    """`before` gets the fingerprint of `data`, or else that of its first batch. Returns an undo."""
    plain, backend = model.train_function, backend_of(library_of(model))

    def train_function(*arguments: Any) -> Any:
        model.train_function = plain
        *state, batches = arguments
        if (found := fingerprint(data)) is None:
            first, batches = _peek(model, batches, backend)
            found = fingerprint(first)
        try:
            before(found)
        except BaseException:
            if state:  # which JAX's fit has taken out of the variables, and restores from here
                names = (f"{name}_variables" for name in _JAX_STATE)
                model._jax_state = dict(zip(names, state[0], strict=True))
            raise
        result = plain(*state, batches)
        after()
        return result

    def undo() -> None:
        if model.train_function is train_function:
            model.train_function = plain

    model.train_function = train_function
    return undo


def _peek(model: Any, batches: Any, backend: str) -> tuple[Any, Any]:
    """The first batch, and what gives this step the same batches as `batches` would have."""
    if isinstance(batches, list):
        return batches[0], batches
    if backend == "jax":
        first = list(itertools.islice(batches, 1))
        return first, itertools.chain(first, batches)
    steps = getattr(model, "_steps_per_execution", None)
    if int(model.steps_per_execution if steps is None else steps) > 1:
        return None, batches
    if (batch := next(batches, None)) is None:
        return None, batches
    data = importlib.import_module("tensorflow").data
    # With the batch's own shapes in place of the dataset's, the step would be traced twice.
    variant = data.experimental.to_variant(data.Dataset.from_tensors(batch))
    return batch, iter(data.experimental.from_variant(variant, batches.element_spec))
