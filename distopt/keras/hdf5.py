"""Carries an optimizer's state through the HDF5 files of whole models."""

import importlib
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from distopt.base.log import logger
from distopt.keras.families.base import Distributed

_WINDOW = "distopt_window"


def save_plain_state(original: Any) -> Callable[..., Any]:
    """Under JAX, `optimizer.variables` also lists distopt's own, which differ between ranks."""

    def save(group: Any, optimizer: Any) -> None:
        is_distributed = isinstance(optimizer, Distributed)
        original(group, optimizer._distopt_plain_twin() if is_distributed else optimizer)
        if is_distributed and optimizer._distopt.resuming.is_under_way():
            group[_WINDOW] = np.frombuffer(optimizer._distopt.resuming.dump(), np.uint8)

    return save


def load_window(path: str, optimizer: Any) -> None:
    with importlib.import_module("h5py").File(path, "r") as file:
        if _WINDOW in file and isinstance(optimizer, Distributed):
            optimizer._distopt.resuming.load(file[_WINDOW][()].tobytes())


def load_model(path: str, custom_objects: dict[str, Any], **options: Any) -> Any:
    """Keras builds the optimizer for none of the layers' weights, so that it could not train."""
    keras, keras_log = importlib.import_module("keras"), logging.getLogger("absl")
    keras_log.addFilter(_is_not_about_lost_state)
    try:
        model = keras.models.load_model(path, custom_objects=custom_objects, **options)
    finally:
        keras_log.removeFilter(_is_not_about_lost_state)
    loaded = getattr(model, "optimizer", None)
    if loaded and loaded.built:
        with keras.saving.custom_object_scope(custom_objects):
            model.optimizer = type(loaded).from_config(loaded.get_config())
        _build_with_state(model.optimizer, model.trainable_variables, path)
    return model


def _is_not_about_lost_state(record: logging.LogRecord) -> bool:
    return "Error in loading the saved optimizer state" not in str(record.msg)


def _build_with_state(optimizer: Any, weights: list[Any], path: str) -> None:
    legacy = importlib.import_module("keras.src.legacy.saving.legacy_h5_format")
    with importlib.import_module("h5py").File(path, "r") as file:
        saved = [value[()] for value in legacy.load_optimizer_weights_from_hdf5_group(file)]
    before_training = list(optimizer.variables)
    optimizer.build(weights)
    for variables in optimizer.variables, before_training:
        if [value.shape for value in saved] == [tuple(v.shape) for v in variables]:
            for variable, value in zip(variables, saved, strict=True):
                variable.assign(value)
            return
    logger.warning("The optimizer's state in %r does not fit, so it starts anew.", path)
