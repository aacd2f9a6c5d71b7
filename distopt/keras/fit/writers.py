"""Has one rank write each file, where the script tells all of them to."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from distopt.keras.objects import is_keras_own, shadow
from distopt.world.queries import rank

Target = tuple[str, str]  # a class of callbacks, and where it writes
Period = tuple[int, int]  # the batches between two checkpoints, and those since the last

BACKUP = "BackupAndRestore"
# Keras's callbacks that write, and the attributes that say where.
_PLACES = {
    BACKUP: "backup_dir",
    "CSVLogger": "filename",
    "ModelCheckpoint": "filepath",
    "OrbaxCheckpoint": "directory",
    "RemoteMonitor": "root",
    "TensorBoard": "log_dir",
}


def target_of(callback: Any) -> Target | None:
    for kind in type(callback).__mro__:
        if is_keras_own(kind) and (attribute := _PLACES.get(kind.__name__)):
            place = str(getattr(callback, attribute, ""))
            if kind.__name__ == "RemoteMonitor":
                return kind.__name__, place + callback.path
            return kind.__name__, place if "://" in place else os.path.realpath(place)
    return None


def period_of(callback: Any) -> Period | None:
    if not isinstance(batches := getattr(callback, "save_freq", None), int) or not batches:
        return None
    return batches, getattr(callback, "_batches_seen_since_last_saving", 0)


def without_repeats(
    callbacks: list[Any], targets: Mapping[int, list[Target]], undo: contextlib.ExitStack
) -> list[Any]:
    """Of the ranks whose callbacks have one target, the first writes.

    A subclass may do more than write, and even communicate. So it runs, into a temporary folder.
    """
    taken = {target for other, listed in targets.items() if other < rank() for target in listed}
    kept = []
    for callback in callbacks:
        if (target := target_of(callback)) is None or target not in taken:
            kept.append(callback)
        elif not is_keras_own(type(callback)) and target[0] != "RemoteMonitor":
            _divert(callback, str(getattr(callback, _PLACES[target[0]])), undo)
            kept.append(callback)
    return kept


def _divert(callback: Any, place: str, undo: contextlib.ExitStack) -> None:
    folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="distopt-"))
    place = place.rstrip("/")
    other = os.path.join(folder, os.path.basename(os.path.abspath(place)))
    for name, value in list(vars(callback).items()):
        is_path = isinstance(value, str | os.PathLike) and name != "monitor"
        if is_path and f"{value}/".startswith(f"{place}/"):
            undo.callback(shadow(callback, name, other + str(value).removeprefix(place)))
