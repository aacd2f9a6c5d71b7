"""distopt for TensorFlow: `DistributedGradientTape`, and differentiable collectives."""

import importlib as _importlib
from typing import Any as _Any

from distopt import common as _common
from distopt.common import *  # noqa: F403
from distopt.tensorflow.collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    broadcast_,
    broadcast_variables,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from distopt.tensorflow.compression import Compression
from distopt.tensorflow.tape import DistributedGradientTape
from distopt.tensorflow.threads import init

__all__ = [
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",  # noqa: F405
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_variables",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "init",
    "reducescatter",
]
__all__ += _common.__all__


def __getattr__(name: str) -> _Any:
    # Not at import, because distopt.keras builds on this package.
    if name in ("keras", "DistributedOptimizer"):
        keras = _importlib.import_module(f"{__name__}.keras")
        return keras if name == "keras" else keras.DistributedOptimizer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
