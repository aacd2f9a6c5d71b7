"""Finds the optimizers that train a model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from distopt.keras.families.base import Distributed

if TYPE_CHECKING:
    from distopt.keras.update.pipeline import Pipeline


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
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        for part in (optimizer, *getattr(optimizer, "optimizers", ())):
            if isinstance(part, Distributed):
                found[id(part._distopt)] = part._distopt
    return list(found.values())


def shared_weights(model: Any, weights: list[Any]) -> list[Any]:
    """Those that none of the model's optimizers keeps local."""
    for pipeline in pipelines_of(model):
        weights = pipeline.start.shared_weights(weights)
    return weights
