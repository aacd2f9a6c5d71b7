"""Checks the arguments that TensorFlow's tape and Keras's optimizer share."""

from typing import Any

from distopt.checks import check_integer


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


def check_layers(local_layers: Any) -> list[Any]:
    if local_layers is None:
        return []
    layers = list(local_layers) if isinstance(local_layers, list | tuple) else [local_layers]
    for layer in layers:
        if not (hasattr(layer, "weights") and hasattr(layer, "trainable_weights")):
            raise TypeError(f"local_layers must be Keras layers, not {type(layer).__name__}.")
    return layers
