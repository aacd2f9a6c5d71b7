"""Loads a model with the settings that `saving.py` has put into its file."""

import dataclasses
import importlib.util
import json
import os
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from distopt.base.errors import DistoptError
from distopt.base.log import logger
from distopt.keras import hdf5
from distopt.keras.families.base import Distributed
from distopt.keras.models import optimizers_of, pipelines_of
from distopt.keras.saving import FORMAT, KEY, places_of
from distopt.keras.settings import Settings
from distopt.keras.stored_settings import from_json
from distopt.keras.update.pipeline import Pipeline
from distopt.keras.wrapping import distribute
from distopt.traced.keras_library import MODULES
from distopt.world.process_sets import global_process_set, is_member

_MOST_CONFIG_BYTES = 1 << 30


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Sequence[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = None,
    legacy_opts: bool = False,
    **settings: Any,
) -> Any:
    """Loads a saved model, with its optimizer distributed as it was. This never communicates.

    A file that was saved without distopt gets the default settings.

    Args:
        filepath: A `.keras` or `.h5` file, or tf_keras's SavedModel directory.
        custom_optimizers: Your own optimizer classes.
        custom_objects: As for Keras's `load_model`. It may also name your own `Clip` classes.
        compression: Replaces the saved one.
        legacy_opts: Accepted for Horovod's sake: the file tells the optimizer's family.
        settings: Arguments of `DistributedOptimizer` that replace the saved ones; and Keras's
            `compile` and `safe_mode`.
    """
    is_member(global_process_set)
    options = {name: settings.pop(name) for name in ("compile", "safe_mode") if name in settings}
    if compression is not None:
        settings["compression"] = compression
    if unknown := set(settings) - {field.name for field in dataclasses.fields(Settings)}:
        raise TypeError(f"load_model() got an unexpected keyword argument {unknown.pop()!r}.")
    Settings(**settings)
    objects = {kind.__name__: kind for kind in custom_optimizers or ()} | dict(custom_objects or {})

    library, record = _inspect(Path(filepath))
    importlib.import_module(f"distopt.keras.layers.{MODULES[library]}")  # which registers them
    load = importlib.import_module(library).models.load_model
    if library == "keras" and Path(filepath).suffix in (".h5", ".hdf5"):
        load = hdf5.load_model
    model = load(os.fspath(filepath), custom_objects=objects, **options)
    try:
        entries = _check_format(record)
        for name, optimizer in places_of(model):
            if name in entries or not any(key.startswith(f"{name}/") for key in entries):
                _restore(model, optimizer, entries.get(name), settings, objects)
        has_more = any(each.get("passes") or each.get("has_memory") for each in entries.values())
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise DistoptError(
            f"distopt's settings in {os.fspath(filepath)!r} are damaged ({error!r}). Load the "
            "file with Keras's load_model, and wrap model.optimizer yourself."
        ) from error
    if has_more and pipelines_of(model):
        _load_windows(model, Path(filepath))
        for name, optimizer in places_of(model) if "loss_scale" in settings else ():
            if name in entries and isinstance(optimizer, Distributed):
                _replace_scale(optimizer._distopt)
    return model


def _replace_scale(pipeline: Pipeline) -> None:
    before = pipeline.present_scale()
    if pipeline.own_scaler and pipeline.scaler:
        pipeline.scaler.set(pipeline.scaler.policy.initial, 0)
    pipeline.follow_scale(before)


def _load_windows(model: Any, path: Path) -> None:
    """Keras has read the file into plain optimizers, which passed over them."""
    if (path / "keras_metadata.pb").exists():
        logger.warning(
            "a SavedModel does not hold the open window, nor a lossy method's memory. Save a "
            ".keras file instead."
        )
    elif path.is_file() and not zipfile.is_zipfile(path):
        hdf5.load_window(os.fspath(path), model.optimizer)
    elif path.is_dir():
        model.load_weights(os.fspath(path / "model.weights.h5"))
    else:
        model.load_weights(os.fspath(path))


def _check_format(record: Any) -> Any:
    if record is None:
        return {}
    if record["format"] != FORMAT:
        raise DistoptError(
            f"The file has distopt's settings in format {record['format']!r}, and this version "
            f"reads format {FORMAT}. Upgrade distopt, or load it with Keras's load_model."
        )
    return record["optimizers"]


def _restore(
    model: Any, optimizer: Any, entry: Any, given: dict[str, Any], objects: dict[str, Any]
) -> None:
    if isinstance(optimizer, Distributed) or any(
        isinstance(other, Distributed) and optimizer in getattr(other, "optimizers", ())
        for _, other in optimizers_of(model)
    ):
        return
    settings = from_json(entry["settings"] if entry else {}, given, objects)
    pipeline = distribute(optimizer, settings)._distopt
    if entry:
        for index in entry["local_weights"]:
            pipeline.register_local(model.weights[index])
        if "loss_scale" in given:
            pipeline.follow_scale(entry["loss_scale"][0] if entry["loss_scale"] else 1.0)
        elif entry["loss_scale"] and pipeline.scaler:
            scale, streak = entry["loss_scale"]
            pipeline.scaler.set(scale, streak)


def _inspect(path: Path) -> tuple[str, Any]:
    """The library that wrote the file, and distopt's record in it."""
    if (path / "keras_metadata.pb").exists():
        protos = importlib.import_module("tf_keras.protobuf.saved_metadata_pb2")
        saved = protos.SavedMetadata.FromString((path / "keras_metadata.pb").read_bytes())
        [root] = [node for node in saved.nodes if node.node_path == "root"]
        return "tf_keras", json.loads(root.metadata).get(KEY)
    if path.is_dir() and (path / "config.json").exists():
        return "keras", json.loads((path / "config.json").read_bytes()).get(KEY)
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no saved model at {str(path)!r}. It must be on this rank's file system."
        )
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            config, metadata = (_read(archive, name) for name in ("config.json", "metadata.json"))
        return _library(metadata.get("keras_version", "")), config.get(KEY)
    h5py = importlib.import_module("h5py")
    if not h5py.is_hdf5(path):
        raise ValueError(f"{str(path)!r} is not a saved model: neither .keras nor HDF5.")
    with h5py.File(path, "r") as file:
        record = json.loads(file.attrs[KEY]) if KEY in file.attrs else None
        return _library(str(file.attrs.get("keras_version", ""))), record


def _read(archive: zipfile.ZipFile, name: str) -> Any:
    if name not in archive.namelist() or archive.getinfo(name).file_size > _MOST_CONFIG_BYTES:
        raise ValueError(
            f"{archive.filename!r} is not a saved model: it has no {name} under 1 GiB."
        )
    return json.loads(archive.read(name))


def _library(version: str) -> str:
    """Keras 3 also reads many files of Keras 2, and does if the program does not use tf_keras."""
    uses_only_keras3 = "keras" in sys.modules and "tf_keras" not in sys.modules
    is_legacy = version.removeprefix("b'").startswith("2.")
    if is_legacy and not uses_only_keras3 and importlib.util.find_spec("tf_keras"):
        return "tf_keras"
    return "keras"
