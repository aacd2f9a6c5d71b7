"""Reduces a list in which some tensors may be `IndexedSlices`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from distopt.base.kinds import ALLGATHER
from distopt.collectives.arguments import Average, Sum
from distopt.collectives.compression import Compressor
from distopt.tensorflow import gradients, native, xla
from distopt.traced.graph_calls import GraphCall


def stays_sparse(tensor: Any, call: GraphCall, with_integers: bool = False) -> bool:
    """Slices can be summed by concatenating them, which XLA cannot compile. Others become dense."""
    return (
        isinstance(tensor, tf.IndexedSlices)
        and call.op in (Average, Sum)
        and (with_integers or tensor.dtype.is_floating or tensor.dtype.is_complex)
        and not tensor.dtype.is_bool
        and not xla.is_compiling()
    )


def allreduce_mixed(
    call: GraphCall,
    tensors: list[Any],
    compression: Compressor,
    reduce_dense: Callable[[GraphCall, list[tf.Tensor]], list[tf.Tensor]] = gradients.allreduce,
    with_integers: bool = False,
) -> tuple[list[Any], Any]:
    """Returns the results, and the number of ranks that an average is over."""
    sparse = [i for i, tensor in enumerate(tensors) if stays_sparse(tensor, call, with_integers)]
    dense = sorted(set(range(len(tensors))).difference(sparse))
    ranks: Any = call.size

    def reduce_and_count(call: GraphCall, sent: list[tf.Tensor]) -> list[tf.Tensor]:
        nonlocal ranks
        if not call.counts_active:
            return reduce_dense(call, sent)
        *results, ranks = reduce_dense(call, [*sent, tf.constant(0)])
        return results

    # This runs even with no dense tensor, so that ranks that differ get a mismatch at once.
    dense_call = dataclasses.replace(call, labels=_pick(call.labels, dense))
    sent = native.dense([tensors[i] for i in dense])
    results = dense_call.compressed(compression, sent, reduce_and_count)
    if sparse:
        sparse_call = dataclasses.replace(call, labels=_pick(call.labels, sparse))
        results += gather(sparse_call, [tensors[i] for i in sparse], compression, ranks)
    by_position = dict(zip(dense + sparse, results, strict=True))
    return [by_position[i] for i in range(len(tensors))], ranks


def divide(gradient: Any, divisor: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        values = divide(gradient.values, divisor)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return None if gradient is None else gradient / tf.cast(divisor, gradient.dtype)


def gather(
    call: GraphCall, slices: list[tf.IndexedSlices], compression: Compressor, ranks: Any
) -> list[tf.IndexedSlices]:
    """Gives each the entries of all ranks, divided by `ranks` for an average."""
    indices = [tf.cast(part.indices, tf.int64) for part in slices]

    def gather_with_indices(move: GraphCall, values: list[tf.Tensor]) -> list[tf.Tensor]:
        results = gradients.allgather(move, values + indices)
        indices[:] = results[len(values) :]
        return results[: len(values)]

    move = call.plain(ALLGATHER, call.name, context=call.context, labels=call.labels * 2)
    sent = [_scaled(part.values, call.prescale) for part in slices]
    gathered = move.compressed(compression, sent, gather_with_indices)
    if call.op is Average:
        gathered = [divide(values, ranks) for values in gathered]
    return [
        tf.IndexedSlices(
            _scaled(values, call.postscale), tf.cast(at, part.indices.dtype), part.dense_shape
        )
        for values, at, part in zip(gathered, indices, slices, strict=True)
    ]


def _scaled(tensor: tf.Tensor, factor: float) -> tf.Tensor:
    if factor == 1:
        return tf.convert_to_tensor(tensor)
    # Entries that are yet to be added up must not be truncated.
    return (tf.cast(tensor, tf.float64) if tensor.dtype.is_integer else tensor) * factor


def _pick(labels: tuple[str, ...], positions: list[int]) -> tuple[str, ...]:
    return tuple(labels[i] for i in positions) if labels else ()
