"""Saves distopt's settings where Keras ignores them.

A saved model holds a plain optimizer, and beside the model's own entries this record:

    "distopt": {"format": 1, "optimizers": {<attribute of the model>: {
        "settings": {...}, "loss_scale": [scale, streak] or null, "local_weights": [indices],
        "passes": <in the open window>, "has_memory": <of a lossy method>}}}

The last two may be missing. The window and the memory themselves lie with the optimizer's
variables: see `update/resuming.py`.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from distopt.keras.families.base import Distributed
from distopt.keras.models import optimizers_of, pipelines_of
from distopt.keras.stored_settings import to_json
from distopt.traced.keras_library import is_one_of_several

KEY = "distopt"
FORMAT = 1


def drop_windows(original: Any) -> Callable[..., Any]:
    """For `load_weights`, some of whose formats never reach the optimizer."""

    def load_weights(self: Any, *args: Any, **kwargs: Any) -> Any:
        before = [(pipeline.resuming, pipeline.resuming.loads) for pipeline in pipelines_of(self)]
        result = original(self, *args, **kwargs)
        for resuming, loads in before:
            if resuming.loads == loads:
                resuming.drop()
        return result

    return load_weights


def extend_config(original: Any) -> Callable[[Any, dict[str, Any]], None]:
    """For the `.keras` format."""
    describe_class = sys.modules[original.__module__].serialize_with_public_class

    def get_build_and_compile_config(obj: Any, config: dict[str, Any]) -> None:
        original(obj, config)
        if isinstance(obj, Distributed):
            config.update(describe_class(obj._distopt_plain_class, config["config"]) or {})
        elif hasattr(obj, "train_step"):
            config.update(_record(obj))

    return get_build_and_compile_config


def extend_metadata(original: Any) -> Callable[..., dict[str, Any]]:
    """For HDF5 and SavedModel."""

    def model_metadata(model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**original(model, *args, **kwargs), **_record(model)}

    return model_metadata


def places_of(model: Any) -> list[tuple[str, Any]]:
    """The model's optimizers, each before the parts that it has as a `MultiOptimizer`."""
    places = []
    for name, optimizer in optimizers_of(model):
        parts = enumerate(getattr(optimizer, "optimizers", ()))
        places += [(name, optimizer), *((f"{name}/{i}", part) for i, part in parts)]
    return places


def _record(model: Any) -> dict[str, Any]:
    entries = {}
    for name, optimizer in places_of(model):
        if isinstance(optimizer, Distributed):
            pipeline = optimizer._distopt
            pipeline.variables.notice_local_layers()
            weights = enumerate(model.weights if model.built else ())
            entries[name] = {
                "settings": to_json(pipeline.settings),
                "loss_scale": pipeline.scaler and pipeline.scaler.numbers(),
                "local_weights": [i for i, w in weights if pipeline.variables.is_local(w)],
                "passes": pipeline.resuming.passes(),
                "has_memory": bool(pipeline.memory.arrays),
            }
    return {KEY: {"format": FORMAT, "optimizers": entries}} if entries else {}


def around_save(original: Any) -> Callable[..., Any]:
    """Ranks that all save a model each write a whole file, and then give it its name."""

    def save(self: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        if args or not (is_one_of_several() and _is_one_local_file(filepath, kwargs)):
            return original(self, filepath, *args, **kwargs)
        target = os.path.realpath(filepath)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=os.path.dirname(target)) as folder:
            draft = os.path.join(folder, os.path.basename(filepath))
            result = original(self, draft, **kwargs)
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            os.replace(draft, target)
        return result

    return save


def _is_one_local_file(filepath: Any, options: Mapping[str, Any]) -> bool:
    if not isinstance(filepath, str | os.PathLike):
        return False
    path, target = str(os.fspath(filepath)), os.path.realpath(filepath)
    return (
        path.endswith((".keras", ".h5", ".hdf5"))
        and "://" not in path
        and options.get("overwrite", True)
        and options.get("zipped") is not False
        and options.get("save_format") != "tf"
        and options.get("max_shard_size") is None
        and ((os.path.isfile(target) and os.access(target, os.W_OK)) or not os.path.exists(target))
        and os.access(os.path.dirname(target), os.W_OK)
    )
