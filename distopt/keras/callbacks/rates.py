"""Callbacks that set the learning rate of any Keras optimizer."""

import math
from collections.abc import Callable
from typing import Any

from distopt.base.checks import check_integer, check_real
from distopt.collectives.objects import allgather_object
from distopt.keras.fit.callback import Callback, Logs
from distopt.keras.models import pipelines_of
from distopt.traced.keras_library import inner_of, library_of
from distopt.world.process_sets import ProcessSet, check_process_set, global_process_set


class LearningRateScheduleCallback(Callback):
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
        self.initial_lr = check_amount("initial_lr", initial_lr)
        if callable(multiplier):
            self.multiplier, self.staircase = multiplier, staircase
        else:
            constant = check_amount("multiplier", multiplier)
            self.multiplier, self.staircase = lambda _: constant, True
        self.start_epoch = check_amount("start_epoch", start_epoch)
        self.end_epoch = math.inf if end_epoch is None else check_real("end_epoch", end_epoch)
        if not self.end_epoch >= self.start_epoch:
            raise ValueError(f"end_epoch must be at least {start_epoch}, not {end_epoch}.")
        self.momentum_correction = momentum_correction
        if steps_per_epoch is not None:
            steps_per_epoch = check_integer("steps_per_epoch", steps_per_epoch, 1)
        self.steps_per_epoch = steps_per_epoch
        self._steps = self._epoch = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        _check_settable(self.model.optimizer)
        self._steps = self.steps_per_epoch or (self.params or {}).get("steps") or 0
        if not (self.staircase or self.steps_per_epoch):
            self._steps = _most_steps(self.model, self._steps)
        if not self.staircase and self._steps < 1:
            raise ValueError(
                f"The number of batches is unknown; pass steps_per_epoch to {type(self).__name__}."
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch = epoch
        if self.staircase and self._is_active():
            self._set_rate(epoch)

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if not self.staircase and self._is_active():
            self._set_rate(self._epoch + batch / self._steps)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            key = "lr" if library_of(self._model) == "tf_keras" else "learning_rate"
            logs["lr"] = logs[key] = _rate_of(self.model.optimizer)

    def _is_active(self) -> bool:
        return self.start_epoch <= self._epoch < self.end_epoch

    def _set_rate(self, epoch: float) -> None:
        rate = self.initial_lr * check_amount(f"multiplier({epoch})", self.multiplier(epoch))
        _change_rate(self.model.optimizer, rate, self.momentum_correction)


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
        epochs = check_amount("warmup_epochs", warmup_epochs)
        super().__init__(
            initial_lr, self._ramp, 0, epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose, self.process_set = verbose, check_process_set(process_set)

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


def check_amount(argument: str, value: Any) -> float:
    if not 0 <= (amount := check_real(argument, value)) < math.inf:
        raise ValueError(f"{argument} must be finite and at least 0, not {value}.")
    return amount


def _most_steps(model: Any, steps: int) -> int:
    """Ranks with unequal numbers of batches must still make each update at one rate."""
    for pipeline in pipelines_of(model):
        if pipeline.ranks.size() > 1:
            where = pipeline.ranks.process_set
            steps = max(allgather_object(steps, "the batches of an epoch", where))
    return steps


def _check_settable(optimizer: Any) -> None:
    inner = inner_of(optimizer)
    rate = getattr(inner, "_hyper", {}).get("learning_rate", getattr(inner, "_learning_rate", None))
    if callable(rate) or hasattr(inner, "optimizers"):
        raise ValueError(
            "A callback cannot set the rate of an optimizer that has a schedule, or several rates. "
            "Create the optimizer with a number as its learning_rate, or leave out the callback."
        )


def _rate_of(optimizer: Any) -> float:
    return float(inner_of(optimizer).learning_rate.numpy())


def _change_rate(optimizer: Any, rate: float, corrects_momentum: bool) -> None:
    optimizer, old = inner_of(optimizer), _rate_of(optimizer)
    optimizer.learning_rate.assign(rate)
    new = _rate_of(optimizer)
    # A traced step holds `momentum` as a constant, so the velocities are scaled instead.
    if corrects_momentum and old > 0 and new != old:
        for velocity in _velocities(optimizer):
            velocity.assign(velocity * (new / old))


def _velocities(optimizer: Any) -> list[Any]:
    """The sums of past gradients that are already multiplied by their rates."""
    if not {"SGD", "RMSprop"} & {kind.__name__ for kind in type(optimizer).__mro__}:
        return []
    if library_of(optimizer) == "tf_keras" and hasattr(optimizer, "get_slot"):
        return [slots["momentum"] for slots in optimizer._slots.values() if "momentum" in slots]
    slots = getattr(optimizer, "momentums", getattr(optimizer, "_momentums", ()))
    return [slot for slot in slots if slot is not None] if optimizer.momentum else []
