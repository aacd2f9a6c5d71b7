"""The collectives that Keras needs, on TensorFlow's tensors."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Sum
from distopt.tensorflow import gradients, native
from distopt.tensorflow.xla import can_compile
from distopt.traced import graph_calls
from distopt.traced.routines import Routine
from distopt.world.process_sets import ProcessSet

__all__ = ["allreduce", "broadcast", "can_compile", "fail", "run_routine", "sum_over_ranks"]


@native.entry_point
def allreduce(tensors: Sequence[tf.Tensor], *how: Any, **details: Any) -> list[tf.Tensor]:
    call = graph_calls.reduction(ALLREDUCE, *how, **details)
    return native.exchange(call, native.dense(tensors))


@native.entry_point
def broadcast(tensors: Sequence[tf.Tensor], *how: Any, **details: Any) -> list[tf.Tensor]:
    call = graph_calls.broadcast(*how, **details)
    return native.exchange(call, native.dense(tensors))


@native.entry_point
def run_routine(routine: Routine, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return native.exchange(graph_calls.routine(routine), native.dense(tensors))


@native.entry_point
def fail(message: str) -> None:
    """Raises when it runs, without communicating. XLA would drop an `Assert`."""
    native.exchange(graph_calls.failure(message), [])


@native.entry_point
def sum_over_ranks(tensor: tf.Tensor, name: str, ranks: ProcessSet) -> tf.Tensor:
    call = graph_calls.reduction(ALLREDUCE, name, Sum, process_set=ranks)
    return gradients.allreduce(call, [tensor])[0]
