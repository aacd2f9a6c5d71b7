"""Has one rank write each file, where the script tells all of them to."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from distopt.keras.models import is_keras_own, shadow
from distopt.traced.keras_library import is_one_of_several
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
    if not isinstance(batches := getattr(callback, "save_freq", None), int):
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
