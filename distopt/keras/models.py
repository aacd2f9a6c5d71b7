"""Looks into a model for the optimizers that train it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from distopt.keras.families.base import Distributed
from distopt.keras.update.pipeline import Pipeline
from distopt.traced.keras_library import inner_of
from distopt.traced.keras_variables import own_weights


def optimizers_of(model: Any) -> Iterator[tuple[str, Any]]:
    """The optimizers that a model holds, as a GAN does, each with a name that says where."""
    for attribute, value in sorted(vars(model).items()):
        entries = {attribute: value}
        if isinstance(value, dict | list | tuple) and not attribute.startswith("_"):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            entries = {f"{attribute}/{key}": entry for key, entry in items}
        for name, entry in entries.items():
            if hasattr(type(entry), "apply_gradients"):
                yield name, entry


def pipelines_of(model: Any) -> list[Pipeline]:
    found = {}
    for _, optimizer in optimizers_of(model):
        optimizer = inner_of(optimizer)
        for part in (optimizer, *getattr(optimizer, "optimizers", ())):
            if isinstance(part, Distributed):
                found[id(part._distopt)] = part._distopt
    return list(found.values())


def shared_weights(model: Any, weights: list[Any]) -> list[Any]:
    """Those that none of the model's optimizers keeps local, and that have a fixed shape."""
    weights = [weight for weight in weights if None not in tuple(getattr(weight, "shape", ()))]
    for pipeline in pipelines_of(model):
        weights = pipeline.replica.shared_weights(weights)
    return weights


def has_local_variables(model: Any) -> bool:
    weights = [
        weight for layer in model._flatten_layers() for weight in own_weights(layer, "trainable")
    ]
    return any(
        pipeline.variables.local_layers or any(map(pipeline.variables.is_local, weights))
        for pipeline in pipelines_of(model)
    )
