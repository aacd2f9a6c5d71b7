"""The collectives that Keras needs, on TensorFlow's tensors."""

from collections.abc import Sequence

import tensorflow as tf

from distopt import graph_calls
from distopt.collectives.arguments import ALLREDUCE, ReduceOp, Sum
from distopt.tensorflow import gradients, native
from distopt.tensorflow.xla import can_compile

__all__ = ["allreduce", "broadcast", "can_compile", "fail", "sum_over_ranks"]


@native.entry_point
def allreduce(
    tensors: Sequence[tf.Tensor],
    name: str,
    op: ReduceOp,
    prescale: float = 1.0,
    postscale: float = 1.0,
    *,
    labels: Sequence[str] = (),
    context: str = "",
) -> list[tf.Tensor]:
    call = graph_calls.reduction(ALLREDUCE, name, op, prescale, postscale, labels, context)
    return native.exchange(call, native.dense(tensors))


@native.entry_point
def broadcast(
    tensors: Sequence[tf.Tensor],
    root_rank: int,
    name: str,
    *,
    labels: Sequence[str] = (),
    context: str = "",
) -> list[tf.Tensor]:
    call = graph_calls.broadcast(root_rank, name, labels, context)
    return native.exchange(call, native.dense(tensors))


@native.entry_point
def fail(message: str) -> None:
    """Raises when it runs, without communicating. XLA would drop an `Assert`."""
    native.exchange(graph_calls.failure(message), [])


@native.entry_point
def sum_over_ranks(tensor: tf.Tensor, name: str) -> tf.Tensor:
    call = graph_calls.reduction(ALLREDUCE, name, Sum, 1.0, 1.0)
    return gradients.allreduce(call, [tensor])[0]
