"""Batch normalisation over all ranks, and over a window of accumulated passes.

The classes here are those of tf_keras if the program has imported it, and else those of Keras 3.
A program that uses both takes them from the submodules `keras3` and `tf_keras`.
"""

import importlib as _importlib
import sys as _sys
from types import ModuleType as _ModuleType
from typing import Any as _Any

from distopt.keras.batch_norm import normalization as _normalization
from distopt.traced import keras_library as _library
from distopt.world import process_sets as _sets

__all__ = ["AccumBatchNormalization", "SyncBatchNormalization", "convert_batch_normalization"]


def convert_batch_normalization(
    model: _Any,
    *,
    synchronized: bool = True,
    accumulate: int = 1,
    process_set: _sets.ProcessSet = _sets.global_process_set,
) -> _Any:
    """Turns every `BatchNormalization` inside a model or layer into distopt's, and returns it.

    They become `AccumBatchNormalization` if `accumulate` is above 1, and else
    `SyncBatchNormalization`. The model is changed in place and keeps its variables, so a compiled
    optimizer stays valid. If any layer cannot be converted, none is.
    """
    library = _library.library_of(model)
    if library is None or not hasattr(model, "_flatten_layers"):
        raise TypeError(f"model must be a Keras model or layer, not {type(model).__name__}.")
    _normalization.convert(model, _classes_of(library), synchronized, accumulate, process_set)
    return model


def _classes_of(library: str) -> _ModuleType:
    return _importlib.import_module(f"{__name__}.{_library.MODULES[library]}")


def __getattr__(name: str) -> _Any:
    if name in __all__:
        return getattr(_classes_of(_library.library_in_use()), name)
    if name in _library.MODULES.values():
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# Keras can load the layers once their classes exist.
for _name in _library.MODULES:
    if _name in _sys.modules or _name == _library.library_in_use():
        _classes_of(_name)
