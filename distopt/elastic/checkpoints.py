"""A folder of checkpoints. docs/reference.md has the format.

One is made in a staging folder, and renamed once all its files are on the disk. Each generation has
a staging folder of its own and removes the others, so a rank of an earlier one can publish nothing.
"""

import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from distopt.base.errors import DistoptError
from distopt.base.log import logger
from distopt.elastic import encoding
from distopt.elastic.arrays import Form
from distopt.world.objects import Bytes

FORMAT = 1
LARGEST_MANIFEST_BYTES = 100 << 20

_MANIFEST = "manifest.json"
_STAGING = ".staging-"
_NAME = re.compile(r"commit-([0-9]{9,18})")
_SIGNS_OF_DAMAGE = (ValueError, KeyError, TypeError, RecursionError, SafetensorError)


class Checkpoint(NamedTuple):
    path: Path
    commit: int
    outline: dict[str, str]
    tree: Any
    forms: list[Form]
    data: list[Bytes]
    damaged: list[Path]  # the later ones


def read_latest(folder: Path) -> Checkpoint | None:
    """The last that is whole. None only if there is no checkpoint at all."""
    damaged: list[Path] = []
    for commit, path in reversed(_listed(folder)):
        try:
            return Checkpoint(path, commit, *_read(path, commit), damaged)
        except (FileNotFoundError, NotADirectoryError, *_SIGNS_OF_DAMAGE) as error:
            logger.warning("the checkpoint %r is damaged (%.200r).", str(path), error)
            damaged.append(path)
    if damaged:
        raise DistoptError(
            f"Every checkpoint in {str(folder)!r} is damaged. Put a whole one there, or remove "
            "them to start from the beginning."
        )
    return None


def set_aside(path: Path) -> None:
    """Its number will be used again."""
    path.rename(path.with_name(f"damaged-{path.name}-{secrets.token_hex(4)}"))


def begin_staging(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in list(folder.glob(f"{_STAGING}*")):
        _remove(earlier, folder)
    (staging := folder / f"{_STAGING}{secrets.token_hex(8)}").mkdir()
    return staging


def write_part(draft: Path, rank: int, commit: int, data: Mapping[int, Bytes]) -> None:
    draft.mkdir(exist_ok=True)  # but not its parent
    checksums = {str(index): str(zlib.crc32(each.data)) for index, each in data.items()}
    unfinished = draft / f"{rank}.unfinished"
    tensors = {str(index): each for index, each in data.items()}
    save_file(tensors, unfinished, {"commit": str(commit), **checksums})
    unfinished.chmod(draft.stat().st_mode & 0o666)  # the library ignores the umask
    _flush(unfinished)
    unfinished.rename(part_path(draft, rank))


def part_path(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"part-{rank:05}.safetensors"


def write_manifest(
    draft: Path, outline: Mapping[str, str], tree: Any, forms: list[Form], owners: list[int]
) -> None:
    arrays = [{**form._asdict(), "part": part} for form, part in zip(forms, owners, strict=True)]
    content = {"outline": outline, "state": encoding.encode(tree), "arrays": arrays}
    text = json.dumps({"format": FORMAT, "crc32": _checksum(content), **content})
    if len(text) > LARGEST_MANIFEST_BYTES:
        raise OSError("the state's plain values take over 100 MiB; keep them in arrays")
    (draft / _MANIFEST).write_text(text)
    _flush(draft / _MANIFEST)


def publish(draft: Path, folder: Path, commit: int, keep: int) -> None:
    _flush(draft)
    if (target := folder / f"commit-{commit:09}").exists():
        return shutil.rmtree(draft)
    draft.rename(target)
    _flush(folder)
    for _, old in _listed(folder)[:-keep]:
        _remove(old, draft.parent)


def _listed(folder: Path) -> list[tuple[int, Path]]:
    names = map(_NAME.fullmatch, os.listdir(folder) if folder.exists() else ())
    return sorted((int(match[1]), folder / match[0]) for match in names if match)


def _read(path: Path, commit: int) -> tuple[dict[str, str], Any, list[Form], list[Bytes]]:
    if (path / _MANIFEST).stat().st_size > LARGEST_MANIFEST_BYTES:
        raise ValueError(f"{_MANIFEST} is over 100 MiB")
    with (path / _MANIFEST).open("rb") as file:
        content = dict(json.loads(file.read(LARGEST_MANIFEST_BYTES)))
    if (version := content.pop("format")) != FORMAT:
        raise DistoptError(
            f"The checkpoint {str(path)!r} has format {version!r:.20}, and this distopt reads "
            f"format {FORMAT}. Upgrade distopt. Nothing was loaded."
        )
    if content.pop("crc32") != _checksum(content):
        raise ValueError(f"{_MANIFEST} has changed")
    arrays, data = content["arrays"], {}
    for part in {each["part"] for each in arrays}:
        with safe_open(part_path(path, part), "numpy") as tensors:
            notes = tensors.metadata()
            for key in tensors.keys():  # noqa: SIM118  (it is no dict)
                data[int(key)] = each = tensors.get_tensor(key)
                if (notes["commit"], notes[key]) != (str(commit), str(zlib.crc32(each.data))):
                    raise ValueError(f"{part_path(path, part).name} has changed")
    forms = [Form(a["kind"], a["dtype"], tuple(a["shape"]), a["device"]) for a in arrays]
    in_order = [data[index] for index in range(len(forms))]
    return dict(content["outline"]), encoding.decode(content["state"]), forms, in_order


def _checksum(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path, by_way_of: Path) -> None:
    """It loses its name first, so nobody finds half of it."""
    shutil.rmtree(path.rename(by_way_of / f"{_STAGING}{secrets.token_hex(8)}"), ignore_errors=True)
