"""Reads and changes the learning rate of any Keras optimizer, from a callback."""

from typing import Any

from distopt.keras.library import library_of


def check_settable(optimizer: Any) -> None:
    inner = _inner(optimizer)
    rate = getattr(inner, "_hyper", {}).get("learning_rate", getattr(inner, "_learning_rate", None))
    if callable(rate) or hasattr(inner, "optimizers"):
        raise ValueError(
            "A callback cannot set the rate of an optimizer that has a schedule, or several rates. "
            "Create the optimizer with a number as its learning_rate, or leave out the callback."
        )


def get(optimizer: Any) -> float:
    return float(_inner(optimizer).learning_rate.numpy())


def change(optimizer: Any, rate: float, corrects_momentum: bool) -> None:
    optimizer, old = _inner(optimizer), get(optimizer)
    optimizer.learning_rate.assign(rate)
    new = get(optimizer)
    # A traced step holds `momentum` as a constant, so the velocities are scaled instead.
    if corrects_momentum and old > 0 and new != old:
        for velocity in _velocities(optimizer):
            velocity.assign(velocity * (new / old))


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _velocities(optimizer: Any) -> list[Any]:
    """The sums of past gradients that are already multiplied by their rates."""
    if not {"SGD", "RMSprop"} & {kind.__name__ for kind in type(optimizer).__mro__}:
        return []
    if library_of(optimizer) == "tf_keras" and hasattr(optimizer, "get_slot"):
        return [slots["momentum"] for slots in optimizer._slots.values() if "momentum" in slots]
    slots = getattr(optimizer, "momentums", getattr(optimizer, "_momentums", ()))
    return [slot for slot in slots if slot is not None] if optimizer.momentum else []
