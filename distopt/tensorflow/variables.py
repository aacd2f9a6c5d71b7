"""Reads the variables of TensorFlow, Keras 3 and tf_keras alike."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import stop_recording

from distopt.traced.checks import Probe
from distopt.training.active import Table


def backend_variable(source: Any) -> Any:
    """The `tf.Variable` inside a variable of Keras 3 or an autocast one; else `source` itself."""
    return getattr(source, "_value", getattr(source, "_variable", source))


def peek(variable: Any) -> tf.Tensor:
    return backend_variable(variable).value()


def to_array(tensor: Any) -> Table:
    """`numpy()` would copy it."""
    values: Table = tensor._numpy()
    return values


def where(condition: tf.Tensor, chosen: Any, otherwise: Any) -> tf.Tensor:
    return tf.where(condition, chosen, otherwise)


def pack(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """One vector of all their elements, in at least float32."""
    dtype = tf.float64 if any(tensor.dtype == tf.float64 for tensor in tensors) else tf.float32
    return tf.concat(
        [_shaped(tensor, [tensor.shape.num_elements()], dtype) for tensor in tensors], 0
    )


def unpack(vector: tf.Tensor, like: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    parts = tf.split(vector, [each.shape.num_elements() for each in like])
    return [_shaped(part, each.shape, each.dtype) for part, each in zip(parts, like, strict=True)]


def _shaped(tensor: tf.Tensor, shape: Any, dtype: tf.DType) -> tf.Tensor:
    """Adds no op that would change nothing."""
    return tf.cast(tensor if tensor.shape == shape else tf.reshape(tensor, shape), dtype)


def watched_by(probe: Probe | None) -> list[tf.Tensor]:
    """The operands with which an exchange carries the replica's check."""
    if probe is None:
        return []
    with stop_recording():
        described = tf.constant(probe.encode(is_traced=not tf.executing_eagerly()))
        return [described, *map(peek, probe.operands())]


def when(truth: tf.Tensor, action: Callable[[], object]) -> None:
    """A branch that XLA can skip for nothing. In `tf.cond` it would copy what the other writes."""

    def body(_: tf.Tensor) -> list[tf.Tensor]:
        action()
        return [tf.constant(False)]

    tf.while_loop(lambda goes_on: goes_on, body, [truth])
