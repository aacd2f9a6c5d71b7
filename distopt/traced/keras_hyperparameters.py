"""Finds the hyper-parameters of a Keras optimizer, by its constructor's arguments."""

import functools
import inspect
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

from distopt.traced.checks import Item, setting
from distopt.traced.keras_variables import is_variable

_PLAIN = {type(None), bool, int, float, str}
_NOT_SETTINGS = {"self", "args", "kwargs", "name", "jit_compile"}
_CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")  # which legacy optimizers take as **kwargs


def hyperparameters(
    optimizers: Sequence[Any], is_synced: bool
) -> tuple[dict[str, Any], list[Item]]:
    """The plain ones by their labels, and those that are variables."""
    plain, items = {}, []
    for number, optimizer in enumerate(optimizers):
        for name, value in _arguments_of(optimizer, 2):
            label = _label_of_setting(name, number)
            if type(value) in _PLAIN:
                plain[label] = value
            elif len(value.shape) == 0:
                items.append(setting(label, value, is_synced))
    return plain, items


def plain_attributes(optimizer: Any) -> dict[str, Any]:
    """The hyper-parameters that a script can set, and that are no variables."""
    own = vars(optimizer)
    names = _argument_names(optimizer.__class__)
    return {name: own[name] for name in names if isinstance(own.get(name), float | int)}


def _arguments_of(thing: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """The attributes that are named after its constructor's arguments, and those of schedules."""
    own = getattr(thing, "__dict__", {})
    values = {name: own.get(name, own.get(f"_{name}")) for name in _argument_names(thing.__class__)}
    for name, value in (values | dict(own.get("_hyper", ()))).items():
        if type(value) in _PLAIN or is_variable(value):
            yield name, value
        elif isinstance(value, numbers.Real):
            yield name, float(value)
        elif isinstance(value, list | tuple):
            yield name, repr([float(each) for each in value if isinstance(each, numbers.Real)])
        elif callable(value) and depth:
            yield name, f"a {type(value).__name__}"
            yield from ((f"{name}.{key}", each) for key, each in _arguments_of(value, depth - 1))


@functools.lru_cache(64)
def _argument_names(kind: type) -> list[str]:
    makers = [vars(base).get("__init__") for base in kind.__mro__]
    names = [n for m in makers if inspect.isfunction(m) for n in inspect.signature(m).parameters]
    return [name for name in dict.fromkeys([*names, *_CLIPS]) if name not in _NOT_SETTINGS]


@functools.cache
def _label_of_setting(name: str, number: int) -> str:
    what = "the learning rate" if name.startswith("learning_rate") else "the hyper-parameter"
    return f"{what} ({name})" + f" of optimizer {number}" * bool(number)
