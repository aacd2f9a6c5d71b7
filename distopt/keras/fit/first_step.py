"""Looks at the first batch of a `fit`, and still lets its step have it."""

import importlib
import itertools
from collections.abc import Callable
from typing import Any

from distopt.keras.samples import fingerprint
from distopt.traced.keras_library import backend_of, library_of

_JAX_STATE = ("trainable", "non_trainable", "optimizer", "metrics")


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
