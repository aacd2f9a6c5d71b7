"""Keeps collectives in program order.

Each of them counts as a write to one variable. TensorFlow orders such writes, also across
branches, loops and nested functions, and prunes none. Independent collectives could instead
start in another order on each rank, and block every thread.
"""

import functools
from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.saved_model.save_context import in_save_context

from distopt.base.not_offered import SESSIONS, NotOfferedError


def token() -> tf.Tensor | None:
    """The variable's handle, which a SavedModel cannot hold."""
    if is_being_saved():
        return None
    if not tf.compat.v1.executing_eagerly_outside_functions():
        # A session keeps no order, so two collectives in one run could wait for each other.
        raise NotOfferedError(f"distopt does not offer {SESSIONS}")
    # The gradient of a loop can use only the resources of its forward graph.
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and not hasattr(graph, "_forward_graph"):
        graph = getattr(graph, "outer_graph", None)
    for outer, inner in () if graph is None else graph._forward_graph.captures:
        if _is_token(outer):
            return inner
    return _variable().handle


def in_turn(add_op: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
    """Orders an op that cannot name the variable, between a read of it and a write."""
    handle = token()
    with tf.device("CPU:0"):
        before = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int32)
    with tf.control_dependencies([before]):
        results = add_op()
    with tf.control_dependencies(results), tf.device("CPU:0"):
        tf.raw_ops.AssignVariableOp(resource=handle, value=before)
    return results


def _is_token(tensor: tf.Tensor) -> bool:
    if not tf.is_symbolic_tensor(tensor) or tensor.dtype != tf.resource:
        return tensor is _variable().handle
    captures = getattr(tensor.graph, "captures", ())
    return any(inner is tensor and _is_token(outer) for outer, inner in captures)


def is_being_saved() -> bool:
    return bool(in_save_context())


@functools.cache
def _variable() -> tf.Variable:
    # Not tf.Variable, which a tf.function allows in its first trace only.
    with tf.init_scope(), tf.device("CPU:0"):
        return ResourceVariable(0, trainable=False, name="distopt_order")
