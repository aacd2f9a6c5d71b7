"""The layers for tf_keras. Those of Keras 3 document them."""

from typing import Any, ClassVar

import tensorflow as tf
import tf_keras

from distopt.keras.batch_norm.normalization import (
    Accumulation,
    Normalization,
    Synchronization,
    Tensor,
)
from distopt.keras.batch_norm.tensorflow_ops import OPS
from distopt.keras.collectives.tensorflow import sum_over_ranks
from distopt.tensorflow.native import entry_point
from distopt.tensorflow.order import is_being_saved
from distopt.world.process_sets import ProcessSet

__all__ = ["AccumBatchNormalization", "SyncBatchNormalization"]

Plain = tf_keras.layers.BatchNormalization
ANY_BATCH_NORMALIZATION = Plain.__base__


class _Layer(Normalization, tf_keras.layers.BatchNormalization):  # type: ignore[misc]
    _ops = OPS

    def _sum_over_ranks(self, tensor: Tensor, name: str, ranks: ProcessSet) -> Tensor:
        return sum_over_ranks(tensor, name, ranks)

    def _is_shared(self) -> bool:
        # A SavedModel must load where distopt's op is unknown, as in a server.
        return not is_being_saved() and super()._is_shared()

    def call(self, inputs: Tensor, training: Any = None, mask: Tensor = None) -> Tensor:
        return self._call(inputs, self._get_training_value(training), mask)

    @entry_point
    def _call(self, inputs: Tensor, training: Any, mask: Tensor) -> Tensor:
        return tf.__internal__.smart_cond.smart_cond(
            training,
            lambda: tf.cast(self._train(inputs, mask), self.compute_dtype),
            lambda: Plain.call(self, inputs, training=False),
        )


@tf_keras.saving.register_keras_serializable("distopt")
class SyncBatchNormalization(Synchronization, _Layer):
    pass


@tf_keras.saving.register_keras_serializable("distopt")
class AccumBatchNormalization(Accumulation, _Layer):
    _WITHOUT_AUTOCAST: ClassVar = {"experimental_autocast": False}


def add_window(layer: Any) -> None:
    """For a layer that was a plain one until now."""
    if layer.built:
        with tf.name_scope(layer.name):  # an HDF5 file needs the weights' names to be unique
            layer._add_window()
