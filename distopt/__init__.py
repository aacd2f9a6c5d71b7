"""Data-parallel training by wrapping the optimizer.

This module has the collectives for NumPy arrays; `distopt.torch` has those for PyTorch, and its
optimizer. Importing it loads no framework, and does not start MPI.
"""

from distopt import common as _common
from distopt import elastic
from distopt.collectives.arrays import ArrayRequests as _ArrayRequests
from distopt.collectives.asynchronous import Asynchronous as _Asynchronous
from distopt.collectives.blocking import Blocking as _Blocking
from distopt.collectives.compression import Compression
from distopt.common import *  # noqa: F403
from distopt.launching import spawn as _spawn
from distopt.launching.functions import launch
from distopt.training import pickles as _pickles

__version__ = "0.1.0"

_blocking = _Blocking(_ArrayRequests())
_asynchronous = _Asynchronous(_ArrayRequests())

allreduce = _blocking.allreduce
allreduce_ = _blocking.allreduce_
grouped_allreduce = _blocking.grouped_allreduce
grouped_allreduce_ = _blocking.grouped_allreduce_
broadcast = _blocking.broadcast
broadcast_ = _blocking.broadcast_
allgather = _blocking.allgather
grouped_allgather = _blocking.grouped_allgather
reducescatter = _blocking.reducescatter
grouped_reducescatter = _blocking.grouped_reducescatter
alltoall = _blocking.alltoall

allreduce_async = _asynchronous.allreduce_async
allreduce_async_ = _asynchronous.allreduce_async_
grouped_allreduce_async = _asynchronous.grouped_allreduce_async
grouped_allreduce_async_ = _asynchronous.grouped_allreduce_async_
broadcast_async = _asynchronous.broadcast_async
broadcast_async_ = _asynchronous.broadcast_async_
allgather_async = _asynchronous.allgather_async
grouped_allgather_async = _asynchronous.grouped_allgather_async
reducescatter_async = _asynchronous.reducescatter_async
grouped_reducescatter_async = _asynchronous.grouped_reducescatter_async
alltoall_async = _asynchronous.alltoall_async

__all__ = [
    "Compression",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "elastic",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "launch",
    "reducescatter",
    "reducescatter_async",
]
__all__ += _common.__all__

_pickles.publish(__name__)
_pickles.register_former_modules()
_spawn.watch_for_spawn()
