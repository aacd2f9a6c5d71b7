"""Keras's `Normalization` computes with constants that it has made from its weights."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from distopt import _core
from distopt.base.errors import MismatchError
from distopt.collectives.objects import allgather_object
from distopt.traced.keras_variables import is_layer
from distopt.traced.naming import label_of
from distopt.world.process_sets import ProcessSet

_WEIGHTS = ["mean", "variance", "count"]
DIFFERENT_STATISTICS = (
    "The ranks differ in the statistics of a Normalization layer, which would go on computing with "
    "its old ones. Nothing was broadcast. Pass the model itself, outside any tf.function, as in "
    "broadcast_variables(model, 0), or adapt the layer to the same data on all ranks."
)


def adapted_layers(model: Any) -> list[Any]:
    return [layer for layer in model._flatten_layers() if hasattr(layer, "adapt_mean")]


def refresh(model: Any) -> None:
    """Makes the constants anew, and the functions that hold the old ones."""
    layers = [layer for layer in adapted_layers(model) if layer.built]
    for layer in layers:
        layer.finalize_state()
    for name in ("train_function", "test_function", "predict_function") if layers else ():
        if getattr(model, name, None) is not None:
            getattr(model, f"make_{name}")(force=True)  # not None, since fit may be running


def model_and_variables(given: Any) -> tuple[Any, list[Any]]:
    """Takes a model, or variables without one."""
    return (given, list(given.weights)) if is_layer(given) else (None, list(given))


def places_of_statistics(variables: Sequence[Any]) -> list[int]:
    names = [re.sub(r".*/|:0$", "", label_of(variable)) for variable in variables]
    return [j for i in range(len(names)) if names[i : i + 3] == _WEIGHTS for j in (i, i + 1)]


@contextlib.contextmanager
def refreshing(model: Any, variables: Sequence[Any], process_set: ProcessSet) -> Iterator[None]:
    """A broadcast goes inside. A variable does not know its layer, so that takes the `model`."""
    if model is None and (places := places_of_statistics(variables)):
        own = [_core.fingerprint(variables[i].numpy().tolist()) for i in places]
        if any(each != own for each in allgather_object(own, "Normalization", process_set)):
            raise MismatchError(DIFFERENT_STATISTICS)
    yield
    if model is not None:
        refresh(model)
