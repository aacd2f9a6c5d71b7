"""Reduces a list in which some tensors may be `IndexedSlices`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from distopt.collectives.arguments import ALLGATHER, Average, Sum
from distopt.collectives.blocking import _compressed
from distopt.collectives.compression import Compressor
from distopt.graph_calls import GraphCall
from distopt.tensorflow import gradients, native, xla
from distopt.world.queries import size


def stays_sparse(tensor: Any, call: GraphCall) -> bool:
    """Slices can be summed by joining them, which XLA cannot compile. Others become dense."""
    return (
        isinstance(tensor, tf.IndexedSlices)
        and call.op in (Average, Sum)
        and (tensor.dtype.is_floating or tensor.dtype.is_complex)
        and not xla.is_compiling()
    )


def allreduce(
    call: GraphCall,
    tensors: list[Any],
    compression: Compressor,
    reduce_dense: Callable[[GraphCall, list[tf.Tensor]], list[tf.Tensor]] = gradients.allreduce,
) -> list[Any]:
    sparse = [i for i, tensor in enumerate(tensors) if stays_sparse(tensor, call)]
    dense = sorted(set(range(len(tensors))).difference(sparse))
    # This runs even with no dense tensor, so that ranks that differ get a mismatch at once.
    dense_call = dataclasses.replace(call, labels=_pick(call.labels, dense))
    sent = native.dense([tensors[i] for i in dense])
    results = _compressed(compression, sent, lambda parts: reduce_dense(dense_call, parts))
    if sparse:
        labels = _pick(call.labels, sparse)
        gather = GraphCall(ALLGATHER, call.name, context=call.context, labels=labels + labels)
        results += _join(call, gather, [tensors[i] for i in sparse], compression)
    by_position = dict(zip(dense + sparse, results, strict=True))
    return [by_position[i] for i in range(len(tensors))]


def _join(
    call: GraphCall, gather: GraphCall, slices: list[tf.IndexedSlices], compression: Compressor
) -> list[tf.IndexedSlices]:
    indices = [tf.cast(part.indices, tf.int64) for part in slices]

    def gather_with_indices(values: list[tf.Tensor]) -> list[tf.Tensor]:
        results = gradients.allgather(gather, values + indices)
        indices[:] = results[len(values) :]
        return results[: len(values)]

    sent = [_scaled(part.values, call.prescale) for part in slices]
    joined = _compressed(compression, sent, gather_with_indices)
    factor = call.postscale / (size() if call.op is Average else 1)
    return [
        tf.IndexedSlices(_scaled(values, factor), tf.cast(at, part.indices.dtype), part.dense_shape)
        for values, at, part in zip(joined, indices, slices, strict=True)
    ]


def _scaled(tensor: tf.Tensor, factor: float) -> tf.Tensor:
    return tf.convert_to_tensor(tensor) if factor == 1 else tensor * factor


def _pick(labels: tuple[str, ...], positions: list[int]) -> tuple[str, ...]:
    return tuple(labels[i] for i in positions) if labels else ()
