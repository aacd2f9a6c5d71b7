"""Sparse gradients, which only TensorFlow has. They stay sparse: some optimizers update only the
rows that they are given, and an embedding's other rows need not travel."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from distopt.collectives.compression import NoCompression
from distopt.keras.frameworks.base import Tensor, Variable
from distopt.keras.update.gradients import Gradient
from distopt.tensorflow import slices
from distopt.tensorflow.xla import is_compiling
from distopt.traced.graph_calls import GraphCall
from distopt.traced.naming import label_of

__all__ = ["is_compiling"]


def to_slices(gradient: Gradient) -> tf.IndexedSlices:
    shape = tf.constant(tuple(gradient.variable.shape), gradient.rows.dtype)
    return tf.IndexedSlices(gradient.values, gradient.rows, shape)


def make_dense(gradient: Gradient) -> None:
    gradient.values = tf.math.unsorted_segment_sum(
        gradient.values, gradient.rows, gradient.variable.shape[0]
    )
    gradient.rows = None


def make_sparse(gradient: Gradient, dtype: str) -> None:
    length, *row_shape = gradient.variable.shape
    if gradient.values is None:
        gradient.values, gradient.rows = tf.zeros([0, *row_shape], dtype), tf.zeros([0], tf.int64)
    elif gradient.rows is None:
        gradient.rows = tf.range(length, dtype=tf.int64)
    else:
        gradient.rows = tf.cast(gradient.rows, tf.int64)


def merge_repeated_rows(gradient: Gradient) -> None:
    gradient.rows, places = tf.unique(gradient.rows)
    gradient.values = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(gradient.rows))


def accumulate(gradient: Gradient, values: Tensor, total: Variable, touched: Variable) -> None:
    if gradient.rows is None:
        total.assign_add(values)
        touched.assign(tf.ones_like(touched))
    else:
        total.scatter_add(tf.IndexedSlices(values, gradient.rows))
        ones = tf.ones_like(gradient.rows, touched.dtype)
        touched.scatter_update(tf.IndexedSlices(ones, gradient.rows))


def keep_touched_rows(gradient: Gradient, touched: Variable) -> None:
    if not is_compiling():
        gradient.rows = tf.where(touched > 0)[:, 0]
        gradient.values = tf.gather(gradient.values, gradient.rows)


def gather(gradients: Sequence[Gradient], call: GraphCall, ranks: Tensor) -> None:
    """Gives each gradient the rows of all `ranks` that are not in `join()`."""
    call = dataclasses.replace(call, labels=tuple(label_of(each.variable) for each in gradients))
    gathered = slices.gather(call, list(map(to_slices, gradients)), NoCompression, ranks)
    for gradient, result in zip(gradients, gathered, strict=True):
        gradient.values, gradient.rows = result.values, result.indices
