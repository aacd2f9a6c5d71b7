"""distopt for Keras 3 and tf_keras. Importing it loads no framework."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

if _TYPE_CHECKING:  # mypy keeps the first definition of a name, and Python the last
    from distopt.traced.sessions import allgather_object as allgather_object
    from distopt.traced.sessions import broadcast_object as broadcast_object

from distopt import common as _common
from distopt.collectives.compression import Compression
from distopt.common import *  # type: ignore[assignment]  # noqa: F403
from distopt.keras import elastic
from distopt.keras.loading import load_model
from distopt.keras.metrics import evaluate
from distopt.keras.optimizers import DistributedOptimizer, PartialDistributedOptimizer
from distopt.keras.splitting import split
from distopt.keras.startup import init  # noqa: F401
from distopt.keras.values import (
    allgather,
    allreduce,
    broadcast,
    broadcast_variables,
    reducescatter,
)
from distopt.keras.wrapping import _restore_optimizer  # noqa: F401
from distopt.traced.sessions import (
    allgather_object,  # noqa: F401
    broadcast_global_variables,
    broadcast_object,  # noqa: F401
)

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_variables",
    "elastic",
    "evaluate",
    "load_model",
    "reducescatter",
    "split",
]
__all__ += _common.__all__  # some of which are this adapter's own forms


def __getattr__(name: str) -> _Any:
    if name in ("callbacks", "layers"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
