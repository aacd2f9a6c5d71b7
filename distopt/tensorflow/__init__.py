"""distopt for TensorFlow: `DistributedGradientTape`, and differentiable collectives."""

import pkgutil as _pkgutil
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

if _TYPE_CHECKING:  # mypy keeps the first definition of a name, and Python the last
    from distopt.tensorflow.queries import join as join
    from distopt.traced.sessions import allgather_object as allgather_object
    from distopt.traced.sessions import broadcast_object as broadcast_object

from distopt import common as _common
from distopt.base import not_offered as _not_offered
from distopt.collectives.compression import Compression
from distopt.common import *  # type: ignore[assignment]  # noqa: F403
from distopt.tensorflow import elastic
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
from distopt.tensorflow.queries import (
    join,  # noqa: F401
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from distopt.tensorflow.startup import init  # noqa: F401
from distopt.tensorflow.tape import DistributedGradientTape, PartialDistributedGradientTape
from distopt.traced.callbacks import PROCESS_SET_ERROR_INIT, PROCESS_SET_ERROR_UNKNOWN_SET
from distopt.traced.sessions import (
    allgather_object,  # noqa: F401
    broadcast_global_variables,
    broadcast_object,  # noqa: F401
    broadcast_object_fn,
)

BroadcastGlobalVariablesHook = _not_offered.placeholder(
    "BroadcastGlobalVariablesHook", _not_offered.SESSIONS
)

__all__ = [
    "PROCESS_SET_ERROR_INIT",
    "PROCESS_SET_ERROR_UNKNOWN_SET",
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",  # noqa: F405
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",  # noqa: F405
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object_fn",
    "broadcast_variables",
    "elastic",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]
__all__ += _common.__all__  # some of which are this adapter's own forms


# Horovod has these names here too. Nothing in this package uses them.
_ALIASES = {
    "DistributedOptimizer": "distopt.keras.tensorflow_optimizer:DistributedOptimizer",
    "SyncBatchNormalization": "distopt.keras.layers:SyncBatchNormalization",
    "keras": "distopt.tensorflow.keras:",
}


def __getattr__(name: str) -> _Any:
    if name not in _ALIASES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _pkgutil.resolve_name(_ALIASES[name])
