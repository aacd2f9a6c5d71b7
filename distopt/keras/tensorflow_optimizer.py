"""`distopt.tensorflow.DistributedOptimizer`, whose arguments Horovod orders in another way."""

from typing import Any

import tensorflow as tf

from distopt.base.not_offered import SESSIONS, NotOfferedError
from distopt.collectives.arguments import Average, ReduceOp
from distopt.collectives.compression import Compressor, NoCompression
from distopt.keras import optimizers
from distopt.world.process_sets import ProcessSet, global_process_set


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    broadcast: bool = True,
    **options: Any,
) -> Any:
    """`distopt.keras.DistributedOptimizer`. `use_locking` changes nothing."""
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        raise NotOfferedError(f"distopt does not offer {SESSIONS}")
    return optimizers.DistributedOptimizer(
        *(optimizer, name, device_dense, device_sparse, compression, sparse_as_dense),
        *(gradient_predivide_factor, op, backward_passes_per_step, average_aggregated_gradients),
        *(num_groups, groups, process_set, scale_local_gradients),
        broadcast=broadcast,
        **options,
    )
