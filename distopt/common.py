"""The names that do not depend on a framework. `distopt` and every adapter export them."""

from distopt.batches.evaluation import WeightedMean, evaluation_split
from distopt.batches.plan import BatchPlan, plan_batches
from distopt.batches.sampler import BatchSampler
from distopt.clipping import Clip, ClipAdaptive, ClipNorm, ClipValue
from distopt.collectives.arguments import Average, Max, Min, Product, ReduceOp, Sum
from distopt.collectives.calls import barrier, poll, synchronize
from distopt.collectives.objects import allgather_object, broadcast_object
from distopt.errors import DistoptError, MismatchError, StallError
from distopt.loss_scale import LossScale
from distopt.world.lifecycle import init, is_initialized, shutdown
from distopt.world.process_sets import ProcessSet, global_process_set
from distopt.world.queries import (
    cross_rank,
    cross_size,
    is_homogeneous,
    local_rank,
    local_size,
    rank,
    size,
)

__all__ = [
    "Average",
    "BatchPlan",
    "BatchSampler",
    "Clip",
    "ClipAdaptive",
    "ClipNorm",
    "ClipValue",
    "DistoptError",
    "LossScale",
    "Max",
    "Min",
    "MismatchError",
    "ProcessSet",
    "Product",
    "ReduceOp",
    "StallError",
    "Sum",
    "WeightedMean",
    "allgather_object",
    "barrier",
    "broadcast_object",
    "cross_rank",
    "cross_size",
    "evaluation_split",
    "global_process_set",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "plan_batches",
    "poll",
    "rank",
    "shutdown",
    "size",
    "synchronize",
]
