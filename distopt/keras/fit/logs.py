"""Combines the ranks' logs of an epoch."""

from typing import Any

from distopt.keras import metrics
from distopt.keras.fit.callback import EarlyCallback, Logs
from distopt.training.active import ActiveRanks
from distopt.world.process_sets import ProcessSet, global_process_set


class MetricAverageCallback(EarlyCallback):
    """Replaces each epoch's logs by their values over all ranks, before other callbacks see them.

    A model with a `DistributedOptimizer` gets one in every `fit`, unless the list has one.
    Metrics are computed from all ranks' samples, so each sample counts once. Any other number is
    averaged over the ranks that have it.
    """

    _place = 1

    def __init__(self, device: str = "", *, process_set: ProcessSet = global_process_set) -> None:
        super().__init__(process_set)
        self._is_in_epoch = self._some_validate = False
        self._training: metrics.Results | None = None
        self._validation: metrics.Results | None = None
        self._latest: dict[str, Any] = {}

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._is_in_epoch, self._training, self._validation = True, None, None

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._is_in_epoch and self._training is None and self._size() > 1:
            self._pool_training(validates=True)

    def on_test_end(self, logs: Logs = None) -> None:
        if self._training is not None and self._validation is None:
            self._validation = metrics.pool(self.model, self._ranks())[0]
            self._validation.replace_in({} if logs is None else logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        if self._size() > 1:
            training = self._training or self._pool_training(validates=False)
            if self._validation is None and self._some_validate:
                metrics.pool(None, self._ranks())
            training.replace_in(logs)
            if self._validation:  # on torch, a logged count is a view of what validation has reset
                metrics.Results(self._validation.own, training.pooled).replace_in(logs)
            (self._validation or training).replace_in(logs, "val_")
            self._latest = metrics.average(logs, self._ranks())
            logs.update(self._latest)
        self._is_in_epoch, self._training, self._validation = False, None, None

    def on_train_end(self, logs: Logs = None) -> None:
        if logs:  # Keras 3 has kept a copy of this rank's own
            logs.update({key: value for key, value in self._latest.items() if key in logs})

    def _pool_training(self, validates: bool) -> metrics.Results:
        self._training, others = metrics.pool(self.model, self._ranks(), validates)
        self._some_validate = any(others)
        return self._training

    def _ranks(self) -> ActiveRanks:
        return ActiveRanks(self.process_set, "fit")
