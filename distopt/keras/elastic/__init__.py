"""Elastic training for Keras. Importing it loads no framework."""

import importlib
from typing import Any

from distopt.elastic import HostsUpdatedInterrupt, ObjectState, State, export_weights, run
from distopt.keras.elastic.state import KerasState

_CALLBACKS = ("CommitStateCallback", "UpdateBatchStateCallback", "UpdateEpochStateCallback")

__all__ = [
    "CommitStateCallback",
    "HostsUpdatedInterrupt",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "export_weights",
    "run",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name in _CALLBACKS:
        return getattr(importlib.import_module(f"{__name__}.callbacks"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
