"""Callbacks for `fit`, with Horovod's arguments. Each works in both Keras 3 and tf_keras.

A rank outside a callback's `process_set` exchanges nothing, and writes no checkpoint.
"""

import importlib
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from distopt.collectives.arguments import check_integer, check_real
from distopt.collectives.calls import join
from distopt.graph_calls import ranks_together
from distopt.keras import metrics, model_state, rates
from distopt.keras.library import library_in_use, library_of
from distopt.world.process_sets import ProcessSet, global_process_set, is_member, root_in

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "JoinCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

Logs = dict[str, Any] | None
_Base: Any = importlib.import_module(library_in_use()).callbacks.Callback


class _Callback(_Base):  # type: ignore[misc]
    """Has what either Keras asks of a callback, whichever of them its base class is from."""

    _model: Any = None
    _supports_tf_logs = False

    def __init__(self, process_set: ProcessSet = global_process_set) -> None:
        super().__init__()
        self.process_set = _check_set(process_set)

    @property
    def model(self) -> Any:
        # While JAX trains, the variables' values are outside the model.
        if sync := getattr(self._model, "state_sync", getattr(self._model, "jax_state_sync", None)):
            sync()
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model

    def _size(self) -> int:
        return ranks_together(self.process_set)

    def _is_first(self) -> bool:
        return is_member(self.process_set) and self.process_set.rank() == 0

    def _implements_train_batch_hooks(self) -> bool:
        hooks = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
        return self._overrides(*hooks)

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides("on_test_batch_begin", "on_test_batch_end")

    def _implements_predict_batch_hooks(self) -> bool:
        return self._overrides("on_predict_batch_begin", "on_predict_batch_end")

    def _overrides(self, *hooks: str) -> bool:
        return any(getattr(type(self), hook) is not getattr(_Base, hook) for hook in hooks)


class BroadcastGlobalVariablesCallback(_Callback):
    """Gives every rank the weights and optimizer state of `root_rank` when `fit` begins.

    If that rank's model has no weights yet, it happens after the first batch.
    """

    def __init__(
        self, root_rank: int, device: str = "", process_set: ProcessSet = global_process_set
    ) -> None:
        super().__init__(process_set)
        self.root_rank = check_integer("root_rank", root_rank, 0)
        self._local: list[Any] = []
        self._is_done = False

    def register_local_var(self, var: Any) -> None:
        """Leaves a variable as it is on each rank. The optimizer's local variables need no call."""
        self._local.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        if is_member(self.process_set):
            root_in(self.process_set, self.root_rank)
        self._is_done = self._size() == 1 or model_state.build_alike(
            self.model, self.root_rank, self.process_set
        )
        if self._is_done:
            self._broadcast()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self._is_done:
            self._is_done = True
            self._broadcast()

    def _broadcast(self) -> None:
        if self._size() > 1:
            model_state.broadcast(self.model, self.root_rank, self.process_set, self._local)


class _Early(_Callback):
    """Moves itself to the front of its list, behind only a `JoinCallback`."""

    def set_params(self, params: Any) -> None:
        super().set_params(params)
        # Keras tells a callback nothing of its list, but it is the list that makes this call.
        frame = sys._getframe(1)
        while frame.f_back and frame.f_locals.get("self") is self:
            frame = frame.f_back
        callbacks = getattr(frame.f_locals.get("self"), "callbacks", None)
        if isinstance(callbacks, list) and self in callbacks[1:]:
            callbacks.remove(self)
            callbacks.insert(int(isinstance(callbacks[0], JoinCallback)), self)


class JoinCallback(_Early):
    """Lets the ranks have unequal numbers of batches: each calls `join()` after its last one.

    So validation, and the other callbacks at the end of the epoch, see the same weights everywhere.
    """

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


class MetricAverageCallback(_Early):
    """Replaces each epoch's logs by their values over all ranks, before other callbacks see them.

    Keras's own metrics are computed from all ranks' samples, so each sample counts once. Any other
    number is averaged over the ranks that have it.
    """

    def __init__(self, device: str = "", *, process_set: ProcessSet = global_process_set) -> None:
        super().__init__(process_set)
        self._before_validation: metrics.Snapshot | None = None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._before_validation = None

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._size() > 1:
            self._before_validation = metrics.snapshot(self.model)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._size() > 1:
            logs = {} if logs is None else logs
            metrics.combine(self.model, logs, self._before_validation, self.process_set)


class LearningRateScheduleCallback(_Callback):
    """Sets the rate to `initial_lr * multiplier(epoch)` from `start_epoch` until `end_epoch`.

    `multiplier` may be a number. Without `staircase` it is called before every batch, with a
    fractional epoch. `momentum_correction` makes the momentum of SGD and RMSprop, which holds
    earlier rates, follow the new one.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self.initial_lr = _check_amount("initial_lr", initial_lr)
        if callable(multiplier):
            self.multiplier, self.staircase = multiplier, staircase
        else:
            constant = _check_amount("multiplier", multiplier)
            self.multiplier, self.staircase = lambda _: constant, True
        self.start_epoch = _check_amount("start_epoch", start_epoch)
        self.end_epoch = math.inf if end_epoch is None else check_real("end_epoch", end_epoch)
        if not self.end_epoch >= self.start_epoch:
            raise ValueError(f"end_epoch must be at least {start_epoch}, not {end_epoch}.")
        self.momentum_correction = momentum_correction
        if steps_per_epoch is not None:
            steps_per_epoch = check_integer("steps_per_epoch", steps_per_epoch, 1)
        self.steps_per_epoch = steps_per_epoch
        self._steps = self._epoch = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        rates.check_settable(self.model.optimizer)
        self._steps = self.steps_per_epoch or (self.params or {}).get("steps") or 0
        if not self.staircase and self._steps < 1:
            raise ValueError(
                f"The number of batches is unknown; pass steps_per_epoch to {type(self).__name__}."
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch
        if self.staircase and self._is_active():
            self._set_rate(epoch)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if not self.staircase and self._is_active():
            self._set_rate(self._epoch + batch / self._steps)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            key = "lr" if library_of(self._model) == "tf_keras" else "learning_rate"
            logs["lr"] = logs[key] = rates.get(self.model.optimizer)

    def _is_active(self) -> bool:
        return self.start_epoch <= self._epoch < self.end_epoch

    def _set_rate(self, epoch: float) -> None:
        rate = self.initial_lr * _check_amount(f"multiplier({epoch})", self.multiplier(epoch))
        rates.change(self.model.optimizer, rate, self.momentum_correction)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate in a straight line from `initial_lr / size()` to `initial_lr`.

    The last batch of `warmup_epochs` runs at `initial_lr`.
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
        *,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        epochs = _check_amount("warmup_epochs", warmup_epochs)
        super().__init__(
            initial_lr, self._ramp, 0, epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose, self.process_set = verbose, _check_set(process_set)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if epoch < self.end_epoch <= epoch + 1:
            self._set_rate(self.end_epoch)  # steps_per_execution hides the last batches
            if self.verbose and self._is_first():
                print(
                    f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self.initial_lr:g}."
                )
        super().on_epoch_end(epoch, logs)

    def _ramp(self, epoch: float) -> float:
        progress = min(1.0, (epoch + 1 / self._steps) / self.end_epoch)
        return (1 + (self._size() - 1) * progress) / self._size()


class BestModelCheckpoint(_Callback):
    """Keras's `ModelCheckpoint(filepath, save_best_only=True)`, on the set's first rank alone.

    It does not communicate. With `MetricAverageCallback`, it judges by all ranks' data.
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


def _check_set(process_set: Any) -> ProcessSet:
    """It need not be in use until `fit` begins."""
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {type(process_set).__name__}.")
    return process_set


def _check_amount(argument: str, value: Any) -> float:
    if not 0 <= (amount := check_real(argument, value)) < math.inf:
        raise ValueError(f"{argument} must be finite and at least 0, not {value}.")
    return amount
