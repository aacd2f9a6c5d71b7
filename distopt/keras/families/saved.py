"""How an optimizer's open window and loss scale get into each kind of file that Keras writes.

They lie beside the optimizer's own variables, where a plain optimizer does not look.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from distopt.keras.update.resuming import Resuming

_KEY = "0"
_ATTRIBUTE = "distopt"


class Saved:
    """For `.keras` and `.weights.h5`. Keras saves each attribute that is of one of its classes."""

    def __init__(self, resuming: Resuming, is_wanted: bool = True) -> None:
        self._resuming, self._is_wanted = resuming, is_wanted

    def save_own_variables(self, store: Any) -> None:
        store[_KEY] = np.frombuffer(self._resuming.dump(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        if self._is_wanted and _KEY in store.keys():  # noqa: SIM118  (a store has no `in`)
            self._resuming.load(np.asarray(store[_KEY]).tobytes())


def checkpoint_attributes(resuming: Resuming) -> dict[str, Any]:
    """For `tf.train.Checkpoint`. An attribute, unlike a child, may be missing from older files."""
    import tensorflow as tf
    from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec

    from distopt.tensorflow.order import is_being_saved

    def run(action: Callable[..., Any], *tensors: tf.Tensor) -> tf.Tensor:
        """TensorFlow traces the saving of variables that are on several devices."""
        if tf.executing_eagerly():
            return action(*tensors)
        return tf.reshape(tf.py_function(action, tensors, tf.string), [])

    def load(data: tf.Tensor) -> tf.Tensor:
        resuming.load(data.numpy())
        return data

    class Attribute(SaveableObject):  # type: ignore[misc]
        def __init__(self, name: str = _ATTRIBUTE) -> None:
            read = functools.partial(run, lambda: tf.constant(resuming.dump()))
            host = tf.config.list_logical_devices("CPU")[0].name
            super().__init__(None, [SaveSpec(read, "", name, tf.string, host)], name)

        def restore(self, tensors: list[tf.Tensor], restored_shapes: Any) -> tf.Tensor:
            return run(load, tensors[0])

    return {_ATTRIBUTE: Attribute} if resuming.has_state() and not is_being_saved() else {}
