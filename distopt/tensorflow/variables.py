"""Reads the variables of TensorFlow, Keras 3 and tf_keras alike."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import stop_recording

from distopt.training.active import Table
from distopt.training.probes import Probe


def backend_variable(source: Any) -> Any:
    """The `tf.Variable` inside a variable of Keras 3 or an autocast one; else `source` itself."""
    return getattr(source, "_value", getattr(source, "_variable", source))


def peek(variable: Any) -> tf.Tensor:
    return backend_variable(variable).value()


def to_array(tensor: Any) -> Table:
    """`numpy()` would copy it."""
    values: Table = tensor._numpy()
    return values


def watched_by(probe: Probe | None) -> list[tf.Tensor]:
    """The operands with which an exchange carries the replica's check."""
    if probe is None:
        return []
    with stop_recording():
        described = tf.constant(probe.encode(is_traced=not tf.executing_eagerly()))
        return [described, *map(peek, probe.operands())]


def repeat_while(condition: Callable[[], tf.Tensor], action: Callable[[], object]) -> None:
    """A branch that XLA can skip for nothing. In `tf.cond` it would copy what the other writes."""

    def body(_: tf.Tensor) -> list[tf.Tensor]:
        action()
        return [tf.constant(False)]

    tf.while_loop(lambda goes_on: goes_on, body, [condition()])
