"""A snapshot's tree as JSON. A list is a list, and an object has one key that names its type."""

import base64
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distopt.elastic.snapshots import MAPPINGS, Slot

_COLLECTIONS: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset"}


def encode(value: Any, path: str = "") -> Any:
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is Slot:
        return {"array": value.index}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return {"number": [value.dtype.name, encode(value.item())]}
    if kind in MAPPINGS:
        pairs = value.items()
        return {MAPPINGS[kind]: [[encode(k, path), encode(v, f"{path}/{k}")] for k, v in pairs]}
    if kind is list or kind in _COLLECTIONS:
        items = [encode(each, f"{path}/{index}") for index, each in enumerate(value)]
        return items if kind is list else {_COLLECTIONS[kind]: items}
    raise TypeError(
        f"The state has a {kind.__name__} at {path}, which a checkpoint cannot hold without "
        "running code. Keep numbers, text, arrays, lists and dicts there, or an object with "
        "state_dict() and load_state_dict()."
    )


def _mapping(kind: type) -> Callable[[Any], Any]:
    return lambda pairs: kind({decode(key): decode(value) for key, value in pairs})


def _collection(kind: type) -> Callable[[Any], Any]:
    return lambda items: kind(map(decode, items))


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "array": Slot,
    "bytes": base64.b64decode,
    "number": lambda pair: np.dtype(pair[0]).type(decode(pair[1])),
    **{name: _mapping(kind) for kind, name in MAPPINGS.items()},
    **{name: _collection(kind) for kind, name in _COLLECTIONS.items()},
}


def decode(value: Any) -> Any:
    if isinstance(value, dict):
        [(name, content)] = value.items()
        return _DECODERS[name](content)
    return list(map(decode, value)) if isinstance(value, list) else value
