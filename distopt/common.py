"""The names that do not depend on a framework. `distopt` and every adapter export them."""

from distopt.base.errors import (
    DistoptError,
    HorovodInternalError,
    MismatchError,
    PeerLostError,
    StallError,
)
from distopt.collectives.arguments import Adasum, Average, Max, Min, Product, ReduceOp, Sum
from distopt.collectives.calls import barrier, poll, synchronize
from distopt.collectives.compression import Compressor
from distopt.collectives.joining import join
from distopt.collectives.objects import allgather_object, broadcast_object
from distopt.training import catch_up as _catch_up  # noqa: F401  (which takes part in join)
from distopt.training.batches.evaluation import WeightedMean, evaluation_split
from distopt.training.batches.plan import BatchPlan, plan_batches
from distopt.training.batches.sampler import BatchSampler
from distopt.training.clipping import Clip, ClipAdaptive, ClipNorm, ClipValue, Gradients
from distopt.training.diloco import DiLoCo
from distopt.training.loss_scale import LossScale
from distopt.world.capabilities import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from distopt.world.lifecycle import init, is_initialized, shutdown
from distopt.world.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from distopt.world.queries import (
    cross_rank,
    cross_size,
    is_homogeneous,
    local_rank,
    local_size,
    rank,
    size,
)
from distopt.world.timeline import start_timeline, stop_timeline

__all__ = [
    "Adasum",
    "Average",
    "BatchPlan",
    "BatchSampler",
    "Clip",
    "ClipAdaptive",
    "ClipNorm",
    "ClipValue",
    "Compressor",
    "DiLoCo",
    "DistoptError",
    "Gradients",
    "HorovodInternalError",
    "LossScale",
    "Max",
    "Min",
    "MismatchError",
    "PeerLostError",
    "ProcessSet",
    "Product",
    "ReduceOp",
    "StallError",
    "Sum",
    "WeightedMean",
    "add_process_set",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "evaluation_split",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "plan_batches",
    "poll",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]
