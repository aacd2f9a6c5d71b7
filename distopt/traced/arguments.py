"""Checks the arguments that TensorFlow's tape and Keras's optimizer share."""

from typing import Any, NamedTuple

from distopt.base.checks import check_integer
from distopt.traced.keras_variables import is_layer, is_variable


class Local(NamedTuple):
    layers: list[Any]
    variables: list[Any]
    names: list[str]
    is_copied: bool = False  # from another optimizer, whose model may have other layers


def check_groups(num_groups: Any, groups: Any) -> None:
    """Any groups are honoured, since all gradients are reduced together."""
    check_integer("num_groups", num_groups, 0)
    if groups is None:
        return
    if isinstance(groups, list):
        is_valid = all(isinstance(group, list | tuple) for group in groups)
    else:
        is_valid = hasattr(groups, "__index__") and groups >= 0
    if not is_valid:
        raise ValueError(
            f"groups must be a number of at least 0, or a list of lists of variables, not "
            f"{groups!r:.80}."
        )


def check_attached(attach: Any) -> list[Any]:
    things = _flatten(attach)
    for thing in things:
        if not (is_variable(thing) or hasattr(type(thing), "variables")):
            raise TypeError(
                "attach must list models, layers, optimizers or variables, not "
                f"{type(thing).__name__}."
            )
    return things


def check_local(local: Any) -> Local:
    things = _flatten(local)
    tests = (is_layer, is_variable, lambda thing: isinstance(thing, str))
    for thing in things:
        if not any(test(thing) for test in tests):
            raise TypeError(
                f"local must list layers, variables or their names, not {type(thing).__name__}."
            )
    layers, variables, names = (list(filter(test, things)) for test in tests)
    return Local(layers, variables, names)


def _flatten(things: Any) -> list[Any]:
    if isinstance(things, list | tuple):
        return [thing for each in things for thing in _flatten(each)]
    return [] if things is None else [things]


def check_layers(local_layers: Any) -> list[Any]:
    if local_layers is None:
        return []
    layers = list(local_layers) if isinstance(local_layers, list | tuple) else [local_layers]
    for layer in layers:
        if not (hasattr(layer, "weights") and hasattr(layer, "trainable_weights")):
            raise TypeError(f"local_layers must be Keras layers, not {type(layer).__name__}.")
    return layers
