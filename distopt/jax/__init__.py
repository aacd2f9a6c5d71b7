"""distopt for JAX, Optax and Flax. Importing it loads JAX, and no other framework."""

from distopt import common as _common
from distopt.collectives.compression import Compression
from distopt.common import *  # noqa: F403
from distopt.jax import elastic
from distopt.jax.collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    broadcast_parameters,
    reducescatter,
)
from distopt.jax.merging import merge
from distopt.jax.optimizer import DistributedOptimizer
from distopt.jax.startup import init  # noqa: F401
from distopt.jax.state import DistributedState
from distopt.training import pickles as _pickles

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "DistributedState",
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_parameters",
    "elastic",
    "merge",
    "reducescatter",
]
__all__ += _common.__all__  # of which `init` is this adapter's own

_pickles.publish(__name__)
