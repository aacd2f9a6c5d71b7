"""Horovod's callbacks, for a plain `fit` inside `elastic.run`.

They keep the counts, but not the place in the data. `KerasState.fit` keeps that too.
"""

from typing import Any

from distopt.base.checks import check_integer
from distopt.elastic import State
from distopt.keras.fit.callback import Callback, EarlyCallback, Logs


class CommitStateCallback(Callback):
    """Commits after every so many batches, and after each epoch."""

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        self.state = state
        self.batches_per_commit = check_integer("batches_per_commit", batches_per_commit, 1)
        self._batches = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches = 0  # as on a newcomer

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1
        if self._batches % self.batches_per_commit == 0:
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.commit()


class _Counter(EarlyCallback):
    """It comes before a commit, wherever the list has it."""

    _place = 0

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state


class UpdateBatchStateCallback(_Counter):
    """Keeps in `state.batch` how many batches of the present epoch are done."""

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._before = getattr(self.state, "batch", 0)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = self._before + batch + 1

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(_Counter):
    """Keeps in `state.epoch` how many epochs are done, over all calls of `fit`."""

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch = getattr(self.state, "epoch", 0) + 1
