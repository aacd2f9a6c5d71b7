"""What `elastic.run` needs of a state."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from distopt.collectives.objects import allgather_object

if TYPE_CHECKING:
    from distopt.elastic.saver import Saver


class State:
    """The base of all states. A subclass of your own defines `save`, `restore` and `sync`.

    The two arguments are accepted for Horovod's sake.
    """

    def __init__(self, bcast_object: Any = None, get_rank: Any = None) -> None:
        self._commits = 0
        self._reset_callbacks: list[Callable[[], object]] = []
        self._saver: Saver | None = None
        self._meet_others: Callable[[bool], None] | None = None  # within `elastic.run`
        self._has_been_shared = False

    def commit(self) -> None:
        """Makes the present state the one to go back to. All ranks call it, after an update.

        Here newcomers are taken in, checkpoints begin, and SIGTERM takes effect.
        """
        if self._meet_others:
            self._meet_others(True)
        else:
            self._commit()

    def check_host_updates(self) -> None:
        """`commit`, but only if one of those is due, so that it costs no copy otherwise."""
        if self._meet_others:
            self._meet_others(False)

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Each is called after the ranks have changed, and after a checkpoint was loaded."""
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        """Calls `reset`, and then the callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def save(self) -> None:
        """Copies the state in memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives all ranks the state of rank 0. All call it."""
        raise NotImplementedError

    def reset(self) -> None:
        """For a subclass, when the ranks have changed."""

    # What `elastic.run` calls.

    def _begin(self) -> None:
        """Before this rank has met the others."""

    def _settle(self) -> None:
        """Waits for the work that a device has queued, which a lost rank may yet spoil."""

    def _check(self, commits: bool) -> None:
        """Raises if a commit here would not be exact."""

    def _merge(self) -> None:
        """Before one rank's copy comes to stand for all. All ranks call this."""

    def _summary(self) -> int | None:
        """A fingerprint of the last commit's plain values."""
        return None

    def _commit(self) -> None:
        self.save()
        self._commits += 1

    def _enter_generation(self, is_reset: bool) -> None:
        """All ranks call this. Afterwards they hold the same commit, and have gone back to it."""
        if is_reset and self._has_been_shared:
            self.restore()
        if is_reset:
            self.on_reset()
        self.sync()
        self._commits = max(allgather_object(self._commits, "the last commit"))
        self.save()

    def _write(self, is_awaited: bool = True) -> None:
        """A checkpoint of the last commit. All ranks call this."""

    def _write_alone(self) -> None:
        """The same, when the ranks cannot communicate any more."""

    def _write_last(self) -> None:
        """A checkpoint of the state as the function has left it, which is no commit yet."""
