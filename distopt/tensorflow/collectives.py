"""The public collectives, with Horovod's arguments.

`device_dense`, `device_sparse` and `ignore_name_scope` change nothing: the exchange runs on the
CPU, and a name is never prefixed by a scope. `root_rank` is always a rank of the whole job.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import tensorflow as tf

from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLGATHER, ALLREDUCE, ALLTOALL, REDUCESCATTER
from distopt.collectives.arguments import (
    Adasum,
    Average,
    ReduceOp,
    check_list,
    check_op,
    check_splits,
)
from distopt.collectives.compression import Compressor, NoCompression
from distopt.tensorflow import gradients, native, slices
from distopt.tensorflow.variables import backend_variable
from distopt.traced import adapted, graph_calls, learners, naming
from distopt.traced.keras_variables import is_layer, is_own_seed
from distopt.world.process_sets import ProcessSet, global_process_set


@native.entry_point
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Combines all ranks' tensors element by element, and returns the result on every rank.

    The result is `op(prescale_factor * tensor) * postscale_factor`, where `op` is `Average` unless
    given. `IndexedSlices` stay sparse under `Average` and `Sum`, unless XLA compiles the call.
    """
    how = (compression, op, prescale_factor, postscale_factor, process_set)
    return grouped_allreduce([tensor], average, device_dense, device_sparse, *how, name=name)[0]


@native.entry_point
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of several tensors, of any shapes and dtypes, as one collective."""
    check_devices(device_dense, device_sparse)
    how = (check_op(op, average), prescale_factor, postscale_factor)
    call = graph_calls.reduction(ALLREDUCE, name, *how, process_set=process_set)
    return slices.allreduce_mixed(call, check_list(tensors), compression)[0]


@native.entry_point
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Returns the tensor of `root_rank`. All ranks pass one of that shape and dtype."""
    call = graph_calls.broadcast(root_rank, name, process_set)
    return gradients.broadcast(call, native.dense([tensor]))[0]


@native.entry_point
def broadcast_(
    variables: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Gives variables, or the weights of a model, their values on `root_rank`, and returns them."""
    if (
        tf.is_tensor(variables)
        or hasattr(variables, "assign")
        or not (isinstance(variables, Iterable) or is_layer(variables))
    ):
        raise TypeError(f"variables must be a list of variables, not {type(variables).__name__}.")
    model, listed = adapted.model_and_variables(variables)
    targets = list(map(backend_variable, listed))
    for target in targets:
        if not isinstance(target, tf.Variable):
            raise TypeError(f"variables must hold only variables, not {type(target).__name__}.")
    labels = map(naming.label_of, listed)
    call = graph_calls.broadcast(root_rank, name, process_set, labels=labels, context="variables")
    is_eager = tf.executing_eagerly()
    with adapted.refreshing(model, listed, process_set) if is_eager else nullcontext():
        if is_eager:
            learners.prepare_broadcast(listed, root_rank, process_set)
        values = native.exchange(call, native.dense(targets))
        # A graph cannot make a Normalization's constants anew.
        alike = [
            tf.debugging.assert_equal(targets[i], values[i], adapted.DIFFERENT_STATISTICS)
            for i in ([] if is_eager else adapted.places_of_statistics(listed))
        ]
        with tf.control_dependencies(alike):
            for target, value in zip(targets, values, strict=True):
                if not is_own_seed(target):
                    target.assign(value)
    return listed


@native.entry_point
def broadcast_variables(
    variables: Any,
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    """Gives variables their values on `root_rank`. If ranks' lists differ, none is changed."""
    broadcast_(variables, root_rank, process_set=process_set)


@native.entry_point
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Joins all ranks' tensors along the first dimension, in which they may differ.

    A 0-d tensor counts as one row.
    """
    return grouped_allgather([tensor], name, process_set=process_set)[0]


@native.entry_point
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """`allgather` of several tensors as one collective."""
    call = graph_calls.move(ALLGATHER, name, process_set=process_set)
    return gradients.allgather(call, native.dense(check_list(tensors)))


@native.entry_point
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Compressor = NoCompression,
    op: ReduceOp = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """This rank's share of the rows of an `allreduce`.

    Where the rows do not divide evenly, the lowest ranks get one more.
    """
    how = (compression, op, process_set, prescale_factor, postscale_factor)
    return grouped_reducescatter([tensor], device_dense, *how, name=name)[0]


@native.entry_point
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Compressor = NoCompression,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    name: str | None = None,
) -> list[tf.Tensor]:
    """`reducescatter` of several tensors as one collective."""
    check_devices(device_dense)
    if check_op(op) is Adasum:  # the core refuses too, but from a graph by no RuntimeError
        raise DistoptError("op=Adasum is not defined for reducescatter; use allreduce.")
    how = (op, prescale_factor, postscale_factor)
    call = graph_calls.reduction(REDUCESCATTER, name, *how, process_set=process_set)
    return call.compressed(compression, native.dense(check_list(tensors)), gradients.reducescatter)


@native.entry_point
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends the next `splits[r]` rows to each rank r, and joins what arrives, in rank order.

    With `splits`, returns the result and the number of rows from each rank. Without, the rows are
    divided evenly, and only the result is returned.
    """
    [tensor] = native.dense([tensor])
    call = graph_calls.move(ALLTOALL, name, process_set=process_set)
    result, counts = gradients.alltoall(call, tensor, _splits(splits, tensor, call.size))
    return result if splits is None else (result, tf.cast(counts, tf.int32))


def check_devices(*devices: object) -> None:
    for device in devices:
        if not isinstance(device, str | None):
            raise TypeError(
                f"device_dense and device_sparse must be strings, not {device!r}; "
                "pass the other arguments by keyword."
            )


def _splits(splits: Any, tensor: tf.Tensor, size: int) -> tf.Tensor:
    """What is known only when a graph runs is left for the core to check."""
    if splits is None:
        if tensor.shape.rank == 0:
            return tf.zeros([size], tf.int64)
        if (rows := tensor.shape[0]) is not None:
            return tf.constant(check_splits(None, rows, size), tf.int64)
        return tf.fill([size], tf.shape(tensor, tf.int64)[0] // size)
    given = tf.convert_to_tensor(splits)
    if not given.dtype.is_integer or given.shape.rank not in (1, None):
        raise ValueError(f"splits must be a list or 1-d tensor of integers, not {splits!r}.")
    return tf.cast(given, tf.int64)
