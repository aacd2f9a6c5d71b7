"""An allreduce or a broadcast that PyTorch carries, as a Python op on the tensors' device."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import stop_recording

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.tensorflow import order
from distopt.traced import dlpack
from distopt.traced.callbacks import unraised
from distopt.traced.graph_calls import GraphCall


def carries(call: GraphCall, tensors: Sequence[tf.Tensor]) -> bool:
    """Counts and flags are on the host anyway, and a SavedModel cannot hold a Python op."""
    is_wanted = any(tensor.dtype.is_floating for tensor in tensors) and not order.is_being_saved()
    return is_wanted and dlpack.carries(call, "TensorFlow", cuda_index() is not None)


def exchange(call: GraphCall, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """In a graph, the results are good only once the question "error" has been answered."""
    with stop_recording(), tf.device("CPU:0" if cuda_index() is None else "GPU:0"):
        # TensorFlow keeps a GPU's int32 tensors in the host's memory.
        sent = [tf.cast(t, tf.int64) if t.dtype == tf.int32 else t for t in tensors]
        if tf.executing_eagerly():
            results = _run(call, *map(tf.identity, sent))
        else:
            run = tf.autograph.experimental.do_not_convert(functools.partial(_run_in_graph, call))
            results = order.in_turn(lambda: tf.py_function(run, sent, [t.dtype for t in sent]))
        return [
            tf.stop_gradient(tf.cast(result, tensor.dtype))
            for result, tensor in zip(results, tensors, strict=True)
        ]


@functools.cache
def cuda_index() -> int | None:
    """CUDA's number for what TensorFlow calls GPU:0, which is the first that it may see."""
    visible = tf.config.get_visible_devices("GPU")
    return int(visible[0].name.rpartition(":")[2]) if visible else None


def _run_in_graph(call: GraphCall, *tensors: tf.Tensor) -> list[tf.Tensor]:
    try:
        return _run(call, *tensors)
    except (DistoptError, ValueError) as error:
        unraised.append(error)
        return list(tensors)


def _run(call: GraphCall, *tensors: tf.Tensor) -> list[tf.Tensor]:
    lent = _numbered(list(map(tf.experimental.dlpack.to_dlpack, tensors)), cuda_index() or 0)
    results = _numbered(dlpack.run(call, tensors, lent, lambda result: result.__dlpack__()), 0)
    return list(map(tf.experimental.dlpack.from_dlpack, results))


def _numbered(capsules: list[Any], device: int) -> list[Any]:
    """In a capsule TensorFlow writes and expects its own number for a GPU, and PyTorch CUDA's."""
    for capsule in capsules:
        _core.set_dlpack_device(capsule, device)
    return capsules
