"""Calls `join()` in `fit`."""

from distopt.collectives.joining import join
from distopt.keras.fit.callback import EarlyCallback, Logs


class JoinCallback(EarlyCallback):
    """Has each rank call `join()` after its last batch of an epoch, whatever the optimizer.

    So validation, and the other callbacks at the end of the epoch, see the same weights everywhere.
    """

    _place = 0

    def __init__(self) -> None:
        super().__init__()
        self._is_training = False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._is_training = True

    def on_test_begin(self, logs: Logs = None) -> None:
        self._join()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._join()

    def _join(self) -> None:
        if self._is_training and self.model is not None:  # which takes JAX's values back
            self._is_training = False
            join()
