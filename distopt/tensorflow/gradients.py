"""The collectives with their gradients, which mean what those of distopt/torch/autograd.py mean.

Each is the gradient of the sum of all ranks' losses with respect to this rank's input. The backward
pass is itself a collective, so every rank must run it. It is compiled if the forward pass was,
which the graph that it is traced into does not always show.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import could_possibly_record

from distopt.base.kinds import ALLGATHER, ALLREDUCE
from distopt.collectives import differentiable
from distopt.collectives.adasum import adasum_of
from distopt.collectives.arguments import Adasum, Average, Max, Min, Product, Sum
from distopt.tensorflow import native, xla
from distopt.traced.graph_calls import GraphCall

Tensors = list[tf.Tensor]
# From the gradients of the floating-point results, their positions, and all the results.
Backward = Callable[[Tensors, list[int], Tensors], Tensors]


def _adasum(stack: tf.Tensor, axis: int) -> tf.Tensor:
    rows = tf.unstack(tf.cast(stack, tf.float64), axis=axis)
    return tf.cast(adasum_of(rows, tf.reduce_sum, tf.where), stack.dtype)


_NONLINEAR = {Min: tf.reduce_min, Max: tf.reduce_max, Product: tf.reduce_prod, Adasum: _adasum}


def allreduce(call: GraphCall, tensors: Tensors, compiled: bool = False) -> Tensors:
    compiled = compiled or xla.is_compiling()

    def backward(grads: Tensors, at: list[int], _: Tensors) -> Tensors:
        op = Average if call.op is Average else Sum
        back = dataclasses.replace(call, name=_gradient_name(call), op=op, counts_active=False)
        totals = allreduce(back, grads, compiled)
        return _through_op(call, totals, [tensors[i] for i in at], compiled)

    return _apply(tensors, lambda sent: native.exchange(call, sent, compiled), backward)


def broadcast(call: GraphCall, tensors: Tensors) -> Tensors:
    compiled = xla.is_compiling()

    def backward(grads: Tensors, *_: Any) -> Tensors:
        totals = allreduce(call.plain(ALLREDUCE, _gradient_name(call)), grads, compiled)
        # Not just zeros: a second derivative needs the collective in every rank's graph.
        return [tf.where(call.rank == call.root, total, tf.zeros_like(total)) for total in totals]

    return _apply(tensors, lambda sent: native.exchange(call, sent), backward)


def allgather(call: GraphCall, tensors: Tensors) -> Tensors:
    def backward(grads: Tensors, at: list[int], results: Tensors) -> Tensors:
        totals = allreduce(call.plain(ALLREDUCE, _gradient_name(call)), grads)
        own = []
        for total, i in zip(totals, at, strict=True):
            counts = results[-1][i]
            first = tf.reduce_sum(counts[: call.rank])
            own.append(tf.reshape(total[first : first + counts[call.rank]], tf.shape(tensors[i])))
        return own

    return _apply(tensors, lambda sent: native.exchange_rows(call, sent), backward)[:-1]


def reducescatter(call: GraphCall, tensors: Tensors) -> Tensors:
    def backward(grads: Tensors, at: list[int], _: Tensors) -> Tensors:
        factor = call.prescale * call.postscale / (call.size if call.op is Average else 1)
        wholes = allgather(call.plain(ALLGATHER, _gradient_name(call)), grads)
        return _through_op(call, [whole * factor for whole in wholes], [tensors[i] for i in at])

    return _apply(tensors, lambda sent: native.exchange_rows(call, sent), backward)[:-1]


def alltoall(call: GraphCall, tensor: tf.Tensor, splits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    def backward(grads: Tensors, _: list[int], results: Tensors) -> Tensors:
        back = dataclasses.replace(call, name=_gradient_name(call))
        return [alltoall(back, grads[0], results[-1][0])[0]]

    result, counts = _apply(
        [tensor], lambda sent: native.exchange_rows(call, sent, splits), backward
    )
    return result, counts[0]


def _apply(tensors: Tensors, run: Callable[[Tensors], Tensors], backward: Backward) -> Tensors:
    # Not just those that are watched, in which ranks may differ.
    at = [i for i, t in enumerate(tensors) if t.dtype.is_floating or t.dtype.is_complex]
    if not at:
        return run(tensors)
    if not tf.executing_eagerly() or could_possibly_record():
        differentiable.note()

    def forward(*inputs: tf.Tensor) -> tuple[Tensors, Callable[..., Any]]:
        results = run(list(inputs))

        def gradient(*grads: Any) -> list[tf.Tensor | None]:
            chosen = [tf.zeros_like(results[i]) if grads[i] is None else grads[i] for i in at]
            by_position = dict(zip(at, backward(native.dense(chosen), at, results), strict=True))
            return [by_position.get(i) for i in range(len(inputs))]

        return results, gradient

    return list(tf.custom_gradient(forward)(*tensors))


def _through_op(
    call: GraphCall, totals: Tensors, inputs: Tensors, compiled: bool = False
) -> Tensors:
    """Takes gradients, already multiplied by both factors, through an op that is not linear."""
    if call.op not in _NONLINEAR:
        return totals
    # Each rank fills its own row of a stack. Unlike an allgather, XLA can compile that.
    rows = [[tf.zeros_like(tensor)] * call.size for tensor in inputs]
    for row, tensor in zip(rows, inputs, strict=True):
        row[call.rank] = tensor * call.prescale
    stacks = allreduce(
        call.plain(ALLREDUCE, _gradient_name(call)), list(map(tf.stack, rows)), compiled
    )
    with tf.GradientTape() as tape:
        tape.watch(stacks)
        results = [_NONLINEAR[call.op](stack, 0) for stack in stacks]
    return [by_rank[call.rank] for by_rank in tape.gradient(results, stacks, totals)]


def _gradient_name(call: GraphCall) -> str:
    return f"{call.name}.grad" if call.name else ""
