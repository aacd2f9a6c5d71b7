"""The layers for Keras 3."""

import functools
from typing import Any, ClassVar

import keras

from distopt.keras.batch_norm.normalization import (
    Accumulation,
    Normalization,
    Synchronization,
    Tensor,
)
from distopt.keras.frameworks import framework_named
from distopt.world.process_sets import ProcessSet

__all__ = ["AccumBatchNormalization", "SyncBatchNormalization"]

Plain = ANY_BATCH_NORMALIZATION = keras.layers.BatchNormalization


class _Layer(Normalization, keras.layers.BatchNormalization):  # type: ignore[misc]
    _ops = keras.ops

    def _adopt(self, synchronized: bool, members: str) -> None:
        super()._adopt(synchronized, members)
        # Where the exchange cannot be compiled, Keras then does without XLA by itself.
        self.supports_jit = not synchronized or _collectives().can_compile()

    def _sum_over_ranks(self, tensor: Tensor, name: str, ranks: ProcessSet) -> Tensor:
        return _collectives().sum_over_ranks(tensor, name, ranks)

    def call(self, inputs: Tensor, training: Any = None, mask: Tensor = None) -> Tensor:
        if not (training and self.trainable):
            return super().call(inputs, training=False, mask=mask)
        return keras.ops.cast(self._train(inputs, mask), self.compute_dtype)


@keras.saving.register_keras_serializable("distopt")
class SyncBatchNormalization(Synchronization, _Layer):
    """`BatchNormalization` by the statistics of all ranks' batches, whose sizes may differ.

    Every rank of `process_set` must run each training pass, forward and backward. Inference does
    not communicate.
    """


@keras.saving.register_keras_serializable("distopt")
class AccumBatchNormalization(Accumulation, _Layer):
    """`BatchNormalization` whose moving statistics advance once in `accumulate` training passes.

    They advance by the mean and variance of all those passes' samples. Each pass is normalised by
    its own statistics, which with `synchronized` are those of all ranks' batches.
    """

    _WITHOUT_AUTOCAST: ClassVar = {"autocast": False}


def add_window(layer: Any) -> None:
    """For a layer that was a plain one until now."""
    if layer.built:
        layer._tracker.unlock()
        with keras.name_scope(layer.name):
            layer._add_window()
        layer._tracker.lock()
        return
    plain_build = layer.build  # Keras has bound it to the instance

    @functools.wraps(plain_build)
    def build(input_shape: Any) -> None:
        plain_build(input_shape)
        add_window(layer)

    layer.build = build


def _collectives() -> Any:
    return framework_named(keras.backend.backend()).collectives
