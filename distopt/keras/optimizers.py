"""`DistributedOptimizer` for Keras 3 and tf_keras."""

from typing import Any

from distopt.collectives.arguments import Average, ReduceOp
from distopt.collectives.compression import Compressor, NoCompression
from distopt.keras.families.conversion import family_of
from distopt.keras.settings import Settings
from distopt.keras.wrapping import distribute
from distopt.traced.arguments import check_attached, check_groups, check_layers, check_local
from distopt.traced.keras_variables import is_layer
from distopt.training.clipping import Clip
from distopt.training.diloco import DiLoCo
from distopt.training.loss_scale import LossScale
from distopt.world.process_sets import ProcessSet, global_process_set, is_member


def DistributedOptimizer(
    optimizer: Any,
    name: Any = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    accumulate: int = 1,
    clip: Clip | None = None,
    loss_scale: LossScale | str | float | None = None,
    broadcast: bool = True,
    attach: Any = None,
    local: Any = None,
    local_steps: DiLoCo | None = None,
) -> Any:
    """Makes a Keras optimizer data-parallel, and returns it. This never communicates.

    It stays the same object, and an instance of its own class, with the state that it has.

    >>> model.compile(DistributedOptimizer(keras.optimizers.AdamW()), "mse")
    >>> model.fit(x[rank() :: size()], y[rank() :: size()])

    Args:
        optimizer: Of Keras 3 or tf_keras (new or legacy), or a `LossScaleOptimizer` around one.
        name: Tells optimizers apart in error messages. A model in its place is attached.
        device_dense, device_sparse, num_groups, groups: Accepted for Horovod's sake. distopt
            groups the gradients by itself.
        compression: How dense gradients travel, such as `Compression.fp16` or `Compression.int8`.
        sparse_as_dense: Makes `IndexedSlices` dense, rather than gathering their rows.
        gradient_predivide_factor: With `Average`, divides before the sum and multiplies after it.
        op: `Average` or `Sum` of the ranks' gradients, or `Adasum` of their own updates.
        backward_passes_per_step: Horovod's accumulation, in which `iterations` counts passes.
        average_aggregated_gradients: Averages those passes, rather than summing them.
        process_set: The ranks that train together. Any other trains alone.
        scale_local_gradients: With `Average`, divides local variables' gradients by the ranks.
        accumulate: The passes of one update, which equals that of one large batch.
        clip: Limits the whole batch's gradient, such as `ClipNorm(1.0)`.
        loss_scale: `"dynamic"`, a `LossScale` or a number.
        broadcast: Gives every rank the weights and optimizer state of rank 0 when training begins.
        attach: Models, layers and variables that must be equal on all ranks too. `fit` adds its
            model by itself.
        local: Layers, variables or their names, of which each rank has and trains its own.
        local_steps: A `DiLoCo`, with which hosts exchange no gradients, and their weights seldom.
    """
    is_member(process_set)
    check_groups(num_groups, groups)
    attached, own = check_attached(attach), check_local(local)
    if is_layer(name):
        name, attached = None, [name, *attached]
    unchecked: dict[str, Any] = {"name": name, "clip": clip, "loss_scale": loss_scale}
    settings = Settings(
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        scale_local_gradients=scale_local_gradients,
        accumulate=accumulate,
        broadcast=broadcast,
        process_set=process_set,
        local_steps=local_steps,
        **unchecked,
    )
    if loss_scale is not None and isinstance(optimizer, family_of(optimizer).scaling_class):
        raise ValueError("optimizer is a LossScaleOptimizer already. Remove that, or loss_scale=.")
    return distribute(optimizer, settings, attached, own)


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
    **options: Any,
) -> Any:
    """`DistributedOptimizer`, where each rank trains its own copy of `local_layers`.

    That is a layer or a list of them, built or not. Their shapes may differ between ranks.
    """
    local = [check_layers(local_layers), options.pop("local", None)]
    return DistributedOptimizer(
        *(optimizer, name, device_dense, device_sparse, compression, sparse_as_dense),
        *(gradient_predivide_factor, op, backward_passes_per_step, average_aggregated_gradients),
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
        local=local,
        **options,
    )
