"""Has the ranks write a snapshot together, each its share, while they go on training."""

import heapq
import math
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from distopt import _core
from distopt.base.errors import DistoptError, MismatchError
from distopt.base.log import logger
from distopt.collectives.objects import allgather_object, broadcast_object
from distopt.elastic import checkpoints
from distopt.elastic.arrays import Form
from distopt.elastic.snapshots import Snapshot
from distopt.training.active import ActiveRanks
from distopt.world import queries
from distopt.world.process_sets import global_process_set

T = TypeVar("T")

_NAME = "a checkpoint"
_POLL_SECONDS = 0.005, 0.5


class Saver:
    """All ranks call `open`, `start` and `save`."""

    def __init__(self, folder: Path, interval_seconds: float, keep: int) -> None:
        self.folder, self._interval, self._keep = folder, interval_seconds, keep
        self._staging, self._drafts = folder, 0
        self._saved_at = time.monotonic()
        self._writes: list[_Write] = []  # the last is the present one

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._interval

    @property
    def is_busy(self) -> bool:
        return any(write.is_alive() for write in self._writes)

    @property
    def has_failed(self) -> bool:
        return any(write.problem and not write.is_cancelled.is_set() for write in self._writes)

    def borrowed(self) -> set[int]:
        """The `id`s of the arrays that are still being written."""
        return {key for write in self._writes if not write.has_written for key in write.borrowed}

    def open(self) -> None:
        """For each generation."""
        if self.is_busy:
            self._saved_at = -math.inf
        self.cancel()
        self._drafts = 0
        self._staging = self.folder / on_first_rank(
            self.folder, lambda: checkpoints.begin_staging(self.folder).name
        )
        if False in (seen := allgather_object(self._staging.is_dir(), _NAME)):
            raise DistoptError(
                f"Rank {seen.index(False)} does not see what rank 0 writes in "
                f"{str(self.folder)!r}. Give checkpoint= a folder that all hosts share."
            )

    def start(self, snapshot: Snapshot, commit: int, outline: Mapping[str, str]) -> "_Write":
        forms = str(_core.fingerprint([form[:3] for form in snapshot.forms]))
        if not ActiveRanks(global_process_set, _NAME).are_alike(forms):
            raise MismatchError(
                "The ranks' states hold different arrays, so they cannot write a checkpoint "
                "together. Keep only what is the same on all ranks in the state."
            )
        self._drafts, self._saved_at = self._drafts + 1, time.monotonic()
        draft = self._staging / str(self._drafts)
        write = _Write(draft, snapshot, commit, outline, self._keep, queries.size())
        self._writes = [*filter(_Write.is_alive, self._writes), write]
        write.start()
        return write

    def save(self, snapshot: Snapshot, commit: int, outline: Mapping[str, str]) -> None:
        """Returns once it is on the disk."""
        self.stop()
        write = self.start(snapshot, commit, outline)
        write.await_own_part()
        problems = allgather_object(write.problem, _NAME)
        if any(problems):
            self.cancel()
        write.join()
        for problem in filter(None, problems + allgather_object(write.problem, _NAME)):
            raise DistoptError(problem)

    def save_alone(self, snapshot: Snapshot, commit: int, outline: Mapping[str, str]) -> None:
        """Rank 0 writes all of it."""
        self.stop()
        if queries.rank() == 0:
            write = _Write(self._staging / "alone", snapshot, commit, outline, self._keep, 1)
            write.run()
            if write.problem:
                raise DistoptError(write.problem)

    def cancel(self) -> None:
        for write in self._writes:
            write.is_cancelled.set()

    def stop(self) -> None:
        self.cancel()
        for write in self._writes:
            write.join()

    def close(self) -> None:
        """Once all ranks are through their last `save`."""
        if queries.rank() == 0:
            shutil.rmtree(self._staging, ignore_errors=True)


class _Write(threading.Thread):
    def __init__(
        self,
        draft: Path,
        snapshot: Snapshot,
        commit: int,
        outline: Mapping[str, str],
        keep: int,
        size: int,
    ) -> None:
        super().__init__(name="distopt-checkpoint", daemon=True)
        self._draft, self._commit, self._outline, self._keep = draft, commit, outline, keep
        self._rank, self._size = queries.rank(), size
        self._tree, self._forms = snapshot.tree, snapshot.forms
        self._owners = _balance(self._forms, self._size)
        own = [index for index, owner in enumerate(self._owners) if owner == self._rank]
        self._share = {index: (snapshot.kinds[index], snapshot.arrays[index]) for index in own}
        self.borrowed = {id(array) for _, array in self._share.values()}
        self.problem: str | None = None
        self.is_cancelled, self._is_written = threading.Event(), threading.Event()

    @property
    def has_written(self) -> bool:
        return self._is_written.is_set()

    def await_own_part(self) -> None:
        self._is_written.wait()

    def run(self) -> None:
        folder = self._draft.parent.parent
        try:
            self._write_part()
            if self._rank == 0:
                described = self._outline, self._tree, self._forms, self._owners
                checkpoints.write_manifest(self._draft, *described)
                if self._await_all_parts():
                    checkpoints.publish(self._draft, folder, self._commit, self._keep)
        except Exception as error:
            self.problem = (
                f"Rank {self._rank} cannot write a checkpoint in {str(folder)!r} ({error}). The "
                "earlier ones are whole. Make room there, or look at its permissions."
            )
            if not self.is_cancelled.is_set():
                logger.error("%s", self.problem)
        finally:
            self._is_written.set()
        if self.problem or (self._rank == 0 and self.is_cancelled.is_set()):
            shutil.rmtree(self._draft, ignore_errors=True)

    def _write_part(self) -> None:
        share, self._share = self._share, {}
        data = {index: kind.to_bytes(array) for index, (kind, array) in share.items()}
        checkpoints.write_part(self._draft, self._rank, self._commit, data)
        self._is_written.set()

    def _await_all_parts(self) -> bool:
        (pause, longest), rank = _POLL_SECONDS, 0
        while rank < self._size:
            if checkpoints.part_path(self._draft, rank).exists():
                rank += 1
            elif self.is_cancelled.wait(pause := min(pause * 1.2, longest)):
                return False
        return True


def on_first_rank(folder: Path, action: Callable[[], T]) -> T:
    """All ranks get its result, or its error."""
    result = problem = None
    try:
        result = action() if queries.rank() == 0 else None
    except OSError as error:
        problem = f"The folder {str(folder)!r} cannot be used for checkpoints ({error})."
    except DistoptError as error:
        problem = str(error)
    shared: T
    shared, problem = broadcast_object((result, problem), 0, _NAME)
    if problem:
        raise DistoptError(problem)
    return shared


def _balance(forms: list[Form], size: int) -> list[int]:
    """Largest first, to the rank that has least."""
    sizes = [math.prod(form.shape) for form in forms]
    owners, loads = [0] * len(forms), [(0, rank) for rank in range(size)]
    for index in sorted(range(len(forms)), key=sizes.__getitem__, reverse=True):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], owners[index]))
    return owners
