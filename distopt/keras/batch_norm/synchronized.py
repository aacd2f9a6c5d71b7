"""Keras's own `BatchNormalization(synchronized=True)`, which only TensorFlow has.

Keras synchronises it within a `tf.distribute` strategy. Here it keeps its class, so that a saved
model still opens without distopt, and only its moments are taken over the ranks.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from distopt.keras.batch_norm.normalization import NAME, Normalization, Tensor, moments
from distopt.traced.graph_calls import ranks_together
from distopt.traced.keras_library import is_one_of_several
from distopt.world.process_sets import ProcessSet, global_process_set

_ranks: list[ProcessSet | None] = [global_process_set]


@contextlib.contextmanager
def over(process_set: ProcessSet | None) -> Iterator[None]:
    """For a model whose optimizer says with whom it trains. None is this rank alone."""
    _ranks.append(process_set)
    try:
        yield
    finally:
        _ranks.pop()


def mixes_ranks(model: Any) -> bool:
    """Whether some layer communicates in every training pass."""
    return any(
        layer._is_shared() if isinstance(layer, Normalization) else _is_shared(layer)
        for layer in model._flatten_layers()
        if layer.trainable
    )


def around_moments(original: Any) -> Callable[..., Any]:
    from distopt.keras.batch_norm.tensorflow_ops import OPS
    from distopt.keras.collectives.tensorflow import sum_over_ranks
    from distopt.tensorflow.native import entry_point
    from distopt.tensorflow.order import is_being_saved

    def _moments(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_shared(self) or is_being_saved():
            return original(self, *args, **kwargs)
        if hasattr(self, "_calculate_mean_and_var"):  # tf_keras
            return of_all_ranks(*args, **kwargs)
        return of_all_ranks(args[0], self._reduction_axes, False, *args[1:], **kwargs)

    @entry_point
    def of_all_ranks(inputs: Tensor, reduction_axes: Any, keep_dims: bool, mask: Any = None) -> Any:
        axes, ranks = list(reduction_axes), _ranks[-1] or global_process_set
        _, *both, _ = moments(OPS, inputs, axes, mask, lambda x: sum_over_ranks(x, NAME, ranks))
        return tuple(each if keep_dims else OPS.squeeze(each, axes) for each in both)

    return _moments


def _is_shared(layer: Any) -> bool:
    if not (vars(layer).get("synchronized") and hasattr(layer, "_moments") and is_one_of_several()):
        return False
    return _ranks[-1] is not None and ranks_together(_ranks[-1]) > 1
