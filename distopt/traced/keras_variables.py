"""What distopt asks of one variable or layer, and the marks that it leaves on them.

It reads Keras 3 and tf_keras by the names that they share, and imports neither.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from distopt.traced.checks import Variable

# In the attributes of a variable or a layer: the members of the set that trains it, or LOCAL.
TRAINED_BY, LOCAL = "_distopt_trained_by", "local"
_OWN_SEED = "_distopt_own_seed"
_NOT_NUMBERS = ("string", "variant", "resource")


def is_layer(thing: Any) -> bool:
    return hasattr(thing, "_flatten_layers")


def is_variable(thing: Any) -> bool:
    return hasattr(thing, "assign") and hasattr(thing, "trainable")


def is_numeric(variable: Variable) -> bool:
    """And of a fixed shape, so that it can travel."""
    holds_numbers = hasattr(variable, "assign") and dtype_of(variable) not in _NOT_NUMBERS
    return holds_numbers and getattr(variable.shape, "is_fully_defined", lambda: True)()


def keep_local(thing: Any) -> None:
    """Tells all optimizers and tapes that a layer, or a framework's variable, may differ."""
    vars(thing)[TRAINED_BY] = LOCAL


def is_marked_local(thing: Any) -> bool:
    return bool(getattr(thing, "__dict__", {}).get(TRAINED_BY) == LOCAL)


def note_own_seeds(model: Any, inner: Callable[[Variable], Any]) -> None:
    """Scripts broadcast `model.variables`, which in Keras 3 lists the states of its generators."""
    for layer in model._flatten_layers():
        for generator in vars(layer).get("_seed_generators", ()):
            vars(inner(generator.state))[_OWN_SEED] = True


def is_own_seed(variable: Any) -> bool:
    """Takes a framework's variable."""
    return _OWN_SEED in vars(variable)


def is_named(label: str, names: Iterable[str]) -> bool:
    """Whether a name is one or more whole parts of a variable's path."""
    path = f"/{label.removesuffix(':0')}/"
    return any(f"/{name.removesuffix(':0')}/" in path for name in names)


def check_names(names: Iterable[str], labels: Sequence[str]) -> None:
    for name in names:
        if not any(is_named(label, [name]) for label in labels):
            raise ValueError(
                f"local= has {name!r}, which names no layer or variable here. Their paths are "
                f"such as {', '.join(map(repr, labels[:3]))}."
            )


def batch_state(model: Any) -> list[Variable]:
    """The weights in which layers carry something from one of a rank's batches to the next."""
    return [variable for layer in model._flatten_layers() for variable in batch_state_of(layer)]


def weights_so_far(layer: Any) -> list[Variable]:
    try:
        return list(layer.weights)
    except ValueError:  # tf_keras's answer for a model that is not built
        return weights_of_layers(layer)


def weights_of_layers(model: Any) -> list[Variable]:
    return [weight for layer in model._flatten_layers() for weight in own_weights(layer)]


def own_weights(layer: Any, *kinds: str) -> list[Variable]:
    """Not those of its sublayers. A frozen layer's stay in the list for trainable ones."""
    own, suffix = vars(layer), "variables" if "_trainable_variables" in vars(layer) else "weights"
    kinds = kinds or ("trainable", "non_trainable")
    return [weight for kind in kinds for weight in own.get(f"_{kind}_{suffix}", ())]


def batch_state_of(layer: Any) -> list[Variable]:
    if hasattr(layer, "_window_variables") and layer.built:
        return list(layer._window_variables())
    is_stateful = vars(layer).get("stateful") or vars(layer).get("_stateful")
    return own_weights(layer, "non_trainable") if is_stateful else []


def dtype_of(variable: Variable) -> str:
    return str(getattr(variable.dtype, "name", variable.dtype))
