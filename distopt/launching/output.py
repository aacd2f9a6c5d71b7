"""Puts the ranks' output together into whole lines, tags them, and copies them to files.

mpirun tags each piece that it happens to read, so a line arrives in several, between those of
other ranks.
"""

import codecs
import contextlib
import math
import os
import re
import select
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from distopt.base.errors import DistoptError
from distopt.launching.starter import DISGUISES, STARTED, VANISHED
from distopt.world.aborting import ABORTING

STREAMS = ("stdout", "stderr")

LAUNCHER = -1  # in place of a rank, for what mpirun or ssh says itself
_HOLD_SECONDS = 1.0  # after which half a line is shown, since it may be a prompt
_HOLD_BYTES = 2**20
_START_OF_TAG = re.compile(rb"\[[^\s\[\]]{0,300}(,\d+\][<>:a-z]{0,9})?\Z")

_seconds_writing = 0.0


def _now() -> float:
    """It stands still while a slow reader holds the launcher up, and with it a line's rest."""
    return time.monotonic() - _seconds_writing


def note(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"distoptrun: {text}", file=sys.stderr, flush=True)


def make_folders(root: str, size: int) -> list[Path]:
    """A folder for each rank, with empty files. Their names sort in the order of the ranks."""
    return [make_folder(root, f"rank.{rank:0{len(str(size - 1))}}") for rank in range(size)]


def make_folder(root: str, name: str) -> Path:
    folder = Path(root, name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for stream in STREAMS:
            (folder / stream).write_bytes(b"")
    except OSError as error:
        raise DistoptError(
            f"--output-filename needs a folder, but {error.filename!r}: {error.strerror}."
        ) from error
    return folder


@dataclass
class _HalfLine:
    text: bytes = b""
    since: float = field(default_factory=_now)


class Stream:
    """One of a job's two outputs, on its way to `target`: a file descriptor, or a function."""

    def __init__(
        self,
        name: str,
        target: int | Callable[[bytes], object],
        tag: re.Pattern[bytes] | None,
        folders: list[Path],
        timed: bool,
    ) -> None:
        self.started: set[int] = set()
        self.vanished: set[int] = set()
        self.has_reader = True
        self.tells_of_abort = False
        self._name, self._target, self._tag, self._timed = name, target, tag, timed
        self._files = {rank: folder / name for rank, folder in enumerate(folders)}
        self._unparsed = b""
        self._speaker = LAUNCHER
        self._held: dict[int, _HalfLine] = {}
        self._shown_in_part: int | None = None

    def copy_to(self, rank: int, folder: Path) -> None:
        self._files[rank] = folder / self._name

    def add(self, rank: int, data: bytes) -> None:
        lines = []
        for piece in data.splitlines(keepends=True):
            self._speaker = rank
            lines += self._take(piece)
        self._show(lines)

    def feed(self, data: bytes) -> None:
        """For mpirun's output, in which `tag` stands before what each rank says."""
        assert self._tag
        parts = self._tag.split(self._unparsed + data)
        cut = _START_OF_TAG.search(parts[-1])
        self._unparsed = cut[0] if cut else b""
        parts[-1] = parts[-1].removesuffix(self._unparsed)
        lines: list[tuple[int, bytes]] = []
        for rank, text in zip([None, *parts[1::2]], parts[::2], strict=True):
            self._speaker = self._speaker if rank is None else int(rank)
            for piece in text.splitlines(keepends=True):
                lines += self._take(piece)
        self._show(lines)

    def show_half_lines(self, older_than: float = _HOLD_SECONDS) -> None:
        limit = _now() - older_than
        ranks = [rank for rank, held in self._held.items() if held.since <= limit]
        self._show([(rank, self._held.pop(rank).text) for rank in ranks])

    def close(self) -> None:
        if self._unparsed:
            self._show(self._take(self._unparsed))
        self.show_half_lines(older_than=-math.inf)
        if self._shown_in_part is not None:
            self._write(b"\n")

    def _take(self, piece: bytes) -> list[tuple[int, bytes]]:
        """The speaker's line, if `piece` completes it."""
        rank = self._speaker
        if self._name == "stdout" and rank != LAUNCHER:  # it can overtake STARTED, on stderr
            self.started.add(rank)
        held = self._held.setdefault(rank, _HalfLine())
        held.text += piece
        if piece.endswith(b"\n"):
            self._speaker = LAUNCHER
        elif not piece.endswith(b"\r") and len(held.text) < _HOLD_BYTES:
            return []
        del self._held[rank]
        line = held.text
        for plain, disguised in DISGUISES.items():
            line = line.replace(disguised, plain)
        if line.endswith(STARTED):
            self.started.add(rank)
        if line.endswith(VANISHED):
            self.vanished.add(rank)
        self.tells_of_abort |= line.endswith(ABORTING)
        line = line.removesuffix(STARTED).removesuffix(VANISHED).removesuffix(ABORTING)
        return [(rank, line)] if line else []

    def _show(self, lines: list[tuple[int, bytes]]) -> None:
        global _seconds_writing
        stamp = time.strftime("%Y-%m-%d %H:%M:%S ") if self._timed else ""
        shown: list[bytes] = []
        by_rank: dict[int, list[bytes]] = {}
        for rank, text in lines:
            by_rank.setdefault(rank, []).append(text)
            if self._shown_in_part not in (None, rank):
                shown.append(b"\n")
            if self._shown_in_part != rank and rank != LAUNCHER:
                shown.append(f"{stamp}[{rank}]<{self._name}>:".encode())
            shown.append(text)
            self._shown_in_part = None if text.endswith((b"\n", b"\r")) else rank
        begin = time.monotonic()
        for rank in by_rank.keys() & self._files.keys():
            self._append(rank, b"".join(by_rank[rank]))
        self._write(b"".join(shown))
        _seconds_writing += time.monotonic() - begin

    def _append(self, rank: int, text: bytes) -> None:
        # Not kept open: a job may have more ranks than a process may have files.
        try:
            with self._files[rank].open("ab") as file:
                file.write(text)
        except OSError as error:
            note(f"{str(self._files.pop(rank))!r} ends here ({error.strerror}); the job goes on.")

    def _write(self, text: bytes) -> None:
        if text and callable(self._target):
            self._target(text)
        while text and isinstance(self._target, int):
            try:
                text = text[os.write(self._target, text) :]
            except BlockingIOError:
                select.select([], [self._target], [])
            except OSError as error:
                self.has_reader = not isinstance(error, BrokenPipeError)
                return


def standard_streams(
    tag: re.Pattern[bytes] | None = None, folders: Sequence[Path] = (), timed: bool = False
) -> list[Stream]:
    return [
        Stream(name, 1 + index, tag, list(folders), timed) for index, name in enumerate(STREAMS)
    ]


def python_streams() -> list[Stream]:
    """To `sys.stdout` and `sys.stderr`, which a notebook shows."""

    def stream(name: str) -> Stream:
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode

        def write(data: bytes) -> None:
            print(decode(data), end="", file=getattr(sys, name), flush=True)

        return Stream(name, write, None, [], False)

    return list(map(stream, STREAMS))
