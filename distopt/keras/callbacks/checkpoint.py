"""Saves the best model on one rank."""

import importlib
import os
from typing import Any

from distopt.keras.fit.callback import Callback, Logs
from distopt.traced.keras_library import library_in_use, library_of
from distopt.world.process_sets import ProcessSet, global_process_set


class BestModelCheckpoint(Callback):
    """Keras's `ModelCheckpoint(filepath, save_best_only=True)`, on the set's first rank alone.

    It does not communicate, and judges by the logs, which `fit` gives over all ranks.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        filepath: str | os.PathLike[str] | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__(process_set)
        if not isinstance(monitor, str) or monitor.endswith((".keras", ".h5")):
            raise ValueError(f"monitor must name a metric, not {monitor!r}; pass filepath=.")
        self.filepath, self.monitor, self.verbose = filepath, monitor, verbose
        self.save_weights_only, self.mode, self.save_freq = save_weights_only, mode, save_freq
        self._checkpoint: Any = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has nowhere to save; pass or set its filepath.")
        # On every rank, so that all refuse a wrong argument. It keeps the best value between fits.
        path, known = os.fspath(self.filepath), self._checkpoint
        if known is None or (known.filepath, known.monitor) != (path, self.monitor):
            library = importlib.import_module(library_of(self._model) or library_in_use())
            self._checkpoint = library.callbacks.ModelCheckpoint(
                path,
                self.monitor,
                self.verbose,
                save_best_only=True,
                save_weights_only=self.save_weights_only,
                mode=self.mode,
                save_freq=self.save_freq,
            )
        self._checkpoint.set_model(self.model)
        self._checkpoint.set_params(self.params)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._checkpoint.on_epoch_begin(epoch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._is_first():
            self._checkpoint.on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._is_first():
            self._checkpoint.on_epoch_end(epoch, logs)
