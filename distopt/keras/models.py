"""Looks into a model: for the optimizers that train it, and for what is Keras's own in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from distopt.keras.families.base import Distributed
from distopt.keras.update.pipeline import Pipeline
from distopt.traced.keras_library import MODULES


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
    """Those that none of the model's optimizers keeps local, and that have a fixed shape."""
    weights = [weight for weight in weights if None not in tuple(getattr(weight, "shape", ()))]
    for pipeline in pipelines_of(model):
        weights = pipeline.replica.shared_weights(weights)
    return weights


def has_local_variables(model: Any) -> bool:
    weights = [weight for layer in model._flatten_layers() for weight in own_trainables(layer)]
    return any(
        pipeline.variables.local_layers or any(map(pipeline.variables.is_local, weights))
        for pipeline in pipelines_of(model)
    )


def own_trainables(layer: Any) -> list[Any]:
    """Not those of its sublayers. Unlike `weights` in tf_keras, it works before a build."""
    return list(vars(layer).get("_trainable_variables", vars(layer).get("_trainable_weights", ())))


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
