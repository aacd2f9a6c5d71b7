"""distopt for PyTorch: `DistributedOptimizer`, and differentiable collectives."""

from distopt import common as _common
from distopt.collectives.asynchronous import Asynchronous as _Asynchronous
from distopt.common import *  # noqa: F403
from distopt.torch.autograd import Differentiable as _Differentiable
from distopt.torch.compression import Compression
from distopt.torch.max_batch import find_max_batch
from distopt.torch.optimizer import DistributedOptimizer
from distopt.torch.state import broadcast_optimizer_state, broadcast_parameters
from distopt.torch.tensors import requests as _requests
from distopt.torch.threads import init

_blocking = _Differentiable(_requests)
_asynchronous = _Asynchronous(_requests)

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
    "DistributedOptimizer",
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
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "find_max_batch",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "reducescatter",
    "reducescatter_async",
]
__all__ += _common.__all__
