"""Starts and stops the timeline, a Chrome trace of every rank's collectives."""

import os

from distopt.world.lifecycle import current_world, is_worker


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Has rank 0 write a timeline of all ranks to `file_path`, in place of any earlier one.

    Call it on all ranks, or on rank 0 alone; it waits for no other rank. `mark_cycles` also marks
    each moment at which the ranks agree on a collective. Raises `DistoptError` on rank 0 if the
    file cannot be written.
    """
    if not isinstance(file_path, str | bytes | os.PathLike):
        raise TypeError(f"file_path must be a path, not {type(file_path).__name__}.")
    path = os.fsencode(file_path)
    if not path or b"\0" in path:
        raise ValueError(f"file_path must name a file, but is {file_path!r}.")
    if not is_worker():
        current_world().engine.start_timeline(path, bool(mark_cycles))


def stop_timeline() -> None:
    """Ends the timeline, if there is one. Call it where `start_timeline` was called."""
    if not is_worker():
        current_world().engine.stop_timeline()
