"""Keras's `Normalization` computes with constants that it has made from its weights."""

import gc
import sys
from collections.abc import Sequence
from typing import Any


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


def refresh_owners(variables: Sequence[Any]) -> None:
    """A variable does not know its layer, so a likely one starts a search of all objects."""
    names = (str(getattr(v, "name", "")).rpartition("/")[2].partition(":")[0] for v in variables)
    if not (means := {id(v) for v, name in zip(variables, names, strict=True) if name == "mean"}):
        return
    libraries = filter(None, map(sys.modules.get, ("keras", "tf_keras")))
    kinds = tuple(kind for each in libraries for kind in (each.layers.Normalization, each.Model))
    for owner in [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]:
        if vars(owner).get("built") and any(
            id(layer.adapt_mean) in means for layer in adapted_layers(owner)
        ):
            refresh(owner)
