"""distopt for PyTorch: `DistributedOptimizer`, and differentiable collectives."""

import _distopt_torch
from distopt import common as _common
from distopt.collectives.asynchronous import Asynchronous as _Asynchronous
from distopt.collectives.compression import Compression
from distopt.common import *  # noqa: F403
from distopt.torch import elastic
from distopt.torch.accelerate_guard import watch_for_accelerate as _watch_for_accelerate
from distopt.torch.autograd import Differentiable as _Differentiable
from distopt.torch.batch_norm import SyncBatchNorm
from distopt.torch.compiling import untraced as _untraced
from distopt.torch.fused import AdamMathType, FusedAdamSWA
from distopt.torch.joining import join  # noqa: F401
from distopt.torch.max_batch import find_max_batch
from distopt.torch.optimizer import DistributedOptimizer
from distopt.torch.optimizer_state import broadcast_optimizer_state
from distopt.torch.sparse import sparse_allreduce_async
from distopt.torch.startup import init  # noqa: F401
from distopt.torch.state import broadcast_parameters
from distopt.torch.tensors import requests as _requests
from distopt.training.pickles import publish as _publish

_watch_for_accelerate()

_blocking = _Differentiable(_requests)
_asynchronous = _Asynchronous(_requests)

allreduce = _untraced(_blocking.allreduce)
allreduce_ = _untraced(_blocking.allreduce_)
grouped_allreduce = _untraced(_blocking.grouped_allreduce)
grouped_allreduce_ = _untraced(_blocking.grouped_allreduce_)
broadcast = _untraced(_blocking.broadcast)
broadcast_ = _untraced(_blocking.broadcast_)
allgather = _untraced(_blocking.allgather)
grouped_allgather = _untraced(_blocking.grouped_allgather)
reducescatter = _untraced(_blocking.reducescatter)
grouped_reducescatter = _untraced(_blocking.grouped_reducescatter)
alltoall = _untraced(_blocking.alltoall)

allreduce_async = _untraced(_asynchronous.allreduce_async)
allreduce_async_ = _untraced(_asynchronous.allreduce_async_)
grouped_allreduce_async = _untraced(_asynchronous.grouped_allreduce_async)
grouped_allreduce_async_ = _untraced(_asynchronous.grouped_allreduce_async_)
broadcast_async = _untraced(_asynchronous.broadcast_async)
broadcast_async_ = _untraced(_asynchronous.broadcast_async_)
allgather_async = _untraced(_asynchronous.allgather_async)
grouped_allgather_async = _untraced(_asynchronous.grouped_allgather_async)
reducescatter_async = _untraced(_asynchronous.reducescatter_async)
grouped_reducescatter_async = _untraced(_asynchronous.grouped_reducescatter_async)
alltoall_async = _untraced(_asynchronous.alltoall_async)

barrier = _untraced(_common.barrier)
poll = _untraced(_common.poll)
synchronize = _untraced(_common.synchronize)
broadcast_object = _untraced(_common.broadcast_object)
allgather_object = _untraced(_common.allgather_object)

__all__ = [
    "AdamMathType",
    "Compression",
    "DistributedOptimizer",
    "FusedAdamSWA",
    "SyncBatchNorm",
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
    "elastic",
    "find_max_batch",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "reducescatter",
    "reducescatter_async",
    "sparse_allreduce_async",
]
__all__ += _common.__all__  # some of which are this adapter's own forms

_publish(__name__)
_distopt_torch.register()  # torch 2.4 runs no entry points
