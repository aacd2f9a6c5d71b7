"""The callbacks that `fit` gains: one before the script's own, and one after them."""

import contextlib
import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from distopt.base.errors import DistoptError, MismatchError
from distopt.base.log import logger
from distopt.collectives.arguments import Max
from distopt.keras import samples
from distopt.keras.fit import first_step, start, uneven, writers
from distopt.keras.fit.callback import Callback, EarlyCallback, Logs, in_order
from distopt.keras.fit.logs import MetricAverageCallback
from distopt.keras.models import has_local_variables, shared_weights
from distopt.keras.objects import shadow
from distopt.keras.update.pipeline import Pipeline
from distopt.traced import keras_seeds
from distopt.training import same_data
from distopt.training.active import ActiveRanks
from distopt.world.queries import rank

_warned: weakref.WeakSet[Any] = weakref.WeakSet()


class _Plan(NamedTuple):
    """What one rank's arguments ask for."""

    targets: list[writers.Target]
    stops_on_nan: bool
    restores_weights: bool
    periods: list[writers.Period]
    initial_epoch: int
    is_empty: bool
    passes: list[int]  # so far, over datasets that were shuffled and then split


class _Decisions(NamedTuple):
    stops: bool
    rates: list[float]
    bests: dict[writers.Target, Any]  # of the checkpoints that this rank writes


class Fit:
    """One call of `fit`, on `ranks`. Without those, this rank agrees on nothing."""

    def __init__(
        self,
        model: Any,
        pipelines: list[Pipeline],
        ranks: ActiveRanks | None,
        data: Any,
        initial_epoch: int,
        undo: contextlib.ExitStack,
    ) -> None:
        self.model, self.pipelines, self.ranks = model, pipelines, ranks
        self.initial_epoch = initial_epoch
        self.is_whole = False  # whether all ranks are here, and none in the script's own join()
        self.is_even = False  # whether all are known to have the same number of batches
        self._data, self._undo = data, undo
        self._broadcasting = [p for p in pipelines if p.settings.broadcast and ranks]
        self._restores_weights = self._joins = False
        self._writers: dict[writers.Target, Any] = {}

    def callbacks(self, given: list[Any]) -> list[Any]:
        """The list that Keras gets in place of the script's."""
        if not (ranks := self.ranks):
            return [*in_order(given), _Last(self)]
        self._writers = {target: c for c in given if (target := writers.target_of(c))}
        kinds = {kind.__name__ for callback in given for kind in type(callback).__mro__}
        restores = any(getattr(callback, "restore_best_weights", False) for callback in given)
        periods = [period for callback in given if (period := writers.period_of(callback))]
        own = _Plan(
            list(self._writers),
            "TerminateOnNaN" in kinds,
            restores,
            periods,
            self.initial_epoch,
            samples.is_empty(self._data),
            samples.passes_over(self._data[0]),
        )
        plans = ranks.gather_objects(own, "the start of fit")
        _check_data(plans)
        self.is_whole = len(plans) == len(ranks.process_set.ranks)
        self._restores_weights = any(plan.restores_weights for plan in plans.values())
        self._joins = "JoinCallback" in kinds
        self._check_backups([target for plan in plans.values() for target in plan.targets])
        if self._broadcasting:
            self.initial_epoch = plans[min(plans)].initial_epoch

        targets = {rank: plan.targets for rank, plan in plans.items()}
        chosen = writers.without_repeats(given, targets, self._undo)
        if not any(isinstance(callback, MetricAverageCallback) for callback in given):
            chosen.append(_Metrics(self, ranks))
        if self._broadcasting and any(plan.stops_on_nan for plan in plans.values()):
            chosen.append(_Stopping(self._broadcasting[0], ranks))
        if self._joins and any(each.feedback for each in self.pipelines):
            chosen.append(_Merging(self))
        periods = [period for plan in plans.values() for period in plan.periods]
        if periods and any(p.window.length > 1 or p.memory.kinds for p in self.pipelines):
            chosen.insert(0, _Saving(self, periods))
        return [*([] if self._joins else [_First(self)]), *in_order(chosen), _Last(self)]

    def begin(self, steps: int | None) -> None:
        """After the callbacks have begun, since one of them may load a backup on rank 0."""
        model, ranks = self.model, self.ranks
        is_new = start.is_new(model, self.pipelines)
        if ranks:
            own = (steps, getattr(model, "_initial_epoch", None), is_new)
            counts, epochs, news = zip(
                *ranks.gather_objects(own, "the epochs").values(), strict=True
            )
            is_new, self.is_even = any(news), len(set(counts)) == 1 and steps is not None
            if not self._joins:
                uneven.check_steps(model, self.pipelines, list(counts))
        start.begin(model, self.pipelines, ranks, self._broadcasting)
        if model.train_function is None:
            model.make_train_function()
        if ranks and self._broadcasting:
            self._resume(ranks, epochs[0])
        if ranks and is_new:
            self._undo.callback(
                first_step.around_first_step(
                    model, self._data, self._compare, self._after_first_step
                )
            )

    def agree(self, place: str) -> None:
        """All stop if any rank wants to, and all take the learning rates of the first.

        It also keeps the ranks from reading a file that a callback is still writing.
        """
        if not (self.ranks and self.is_whole):
            return
        rates = [rate for pipeline in self._broadcasting for rate in pipeline.family.rates()]
        own = _Decisions(
            bool(self._broadcasting and self.model.stop_training),
            [float(rate.numpy()) for rate in rates],
            {
                t: float(c.best)
                for t, c in self._writers.items()
                if np.isscalar(vars(c).get("best"))
            },
        )
        decisions = list(self.ranks.gather_objects(own, place).values())
        self.is_whole = len(decisions) == len(self.ranks.process_set.ranks)
        for target, callback in self._writers.items():
            if bests := [each.bests[target] for each in decisions if target in each.bests]:
                callback.best = bests[0]
        if any(each.stops for each in decisions):
            self.model.stop_training = True
        if any(each.rates != decisions[0].rates for each in decisions):
            for rate, value in zip(rates, decisions[0].rates, strict=True):
                rate.assign(value)
            if self.pipelines[0].ranks.is_first() and self.model not in _warned:
                _warned.add(self.model)
                logger.warning(_RATES_DIFFER, rank())

    def merge(self) -> None:
        """So that any one rank's file holds all ranks' open windows and lossy methods' state."""
        for pipeline in self.pipelines:
            pipeline.replica.merge()
            pipeline.resuming.share_window()

    def end(self) -> None:
        if self.ranks and self._broadcasting:
            self.ranks.gather_objects(
                None, "the end of fit (ranks need equal epochs, and data for all)"
            )
            if self._restores_weights:  # which only some ranks may have done
                weights = shared_weights(self.model, self.model.weights)
                self._broadcasting[0].ranks.broadcast(weights, "restored weights")

    def _check_backups(self, targets: list[writers.Target]) -> None:
        """Only one rank reads a common backup, so the others need all of it from that one."""
        if not any(each[0] == writers.BACKUP and targets.count(each) > 1 for each in targets):
            return
        assert self.ranks
        if any(self.ranks.gather_objects(has_local_variables(self.model), "backups").values()):
            raise DistoptError(
                "One backup cannot hold every rank's local variables. Give BackupAndRestore a "
                "folder for each rank."
            )
        self._broadcasting = self.pipelines

    def _resume(self, ranks: ActiveRanks, first_epoch: int | None) -> None:
        """At the epoch, and in tf_keras the step, of the first rank's backup."""
        if hasattr(self.model, "_initial_epoch"):
            self.model._initial_epoch = first_epoch
            return
        name = "_maybe_load_initial_counters_from_ckpt"
        plain = getattr(self.model, name)

        def counters(*args: Any, **kwargs: Any) -> Any:
            by_rank = ranks.gather_objects(plain(*args, **kwargs), "where fit resumes")
            return by_rank[min(by_rank)]

        self._undo.callback(shadow(self.model, name, counters))

    def _compare(self, data: int | None) -> None:
        assert self.ranks
        found = list(self.ranks.gather_objects(data, "the data").values())
        if data is not None and found.count(data) == len(self.ranks.process_set.ranks):
            same_data.warn(self.ranks.process_set)

    def _after_first_step(self) -> None:
        if self.pipelines[0].framework.builds_in_first_step:
            keras_seeds.separate(self.model)


def _check_data(plans: dict[int, _Plan]) -> None:
    if empty := [rank for rank, plan in plans.items() if plan.is_empty]:
        raise DistoptError(
            f"Rank {empty[0]} has no samples, and Keras cannot fit on none. Use fewer ranks, or "
            "more data."
        )
    if len({tuple(plan.passes) for plan in plans.values() if plan.passes}) > 1:
        raise MismatchError(
            "Some ranks have read the dataset more often than others. It is shuffled anew in each "
            "pass, so their shares would now overlap. Split it before you shuffle it."
        )


class _First(Callback):
    """Validation, and the script's callbacks, see the same weights on every rank."""

    def __init__(self, fit: Fit) -> None:
        super().__init__()
        self._fit, self._is_training = fit, False

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._is_training = True

    def on_test_begin(self, logs: Logs = None) -> None:
        fit, was_training, self._is_training = self._fit, self._is_training, False
        if was_training and fit.ranks and fit.is_whole:
            uneven.end_batches(self.model, fit.pipelines, fit.ranks)
            fit.merge()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.on_test_begin()


class _Metrics(MetricAverageCallback):
    def __init__(self, fit: Fit, ranks: ActiveRanks) -> None:
        super().__init__(process_set=ranks.process_set)
        self._fit = fit

    def _size(self) -> int:
        return super()._size() if self._fit.is_whole else 1


class _Merging(EarlyCallback):
    """Follows a `JoinCallback`, which takes the place of `_First`."""

    _place = 0

    def __init__(self, fit: Fit) -> None:
        super().__init__()
        self._fit = fit

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._fit.is_whole and self.model is not None:
            self._fit.merge()


class _Saving(Callback):
    """Comes before a checkpoint that is written every so many batches."""

    def __init__(self, fit: Fit, periods: list[writers.Period]) -> None:
        super().__init__()
        self._fit, self._periods, self._done = fit, periods, 0

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._done = 0

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        new, self._done = batch + 1 - self._done, batch + 1
        self._periods = [(n, 0 if seen + new >= n else seen + new) for n, seen in self._periods]
        is_due = any(seen == 0 for _, seen in self._periods)
        # DiLoCo needs equal numbers of batches, even if they are not known in advance.
        is_even = self._fit.is_even or any(each.outer_steps for each in self._fit.pipelines)
        # Reading the model takes JAX's values back into the variables.
        if is_due and is_even and self._fit.is_whole and self.model is not None:
            self._fit.merge()


class _Stopping(Callback):
    """`TerminateOnNaN` judges by its own rank's loss. Only a fit that has it pays for this.

    Ranks agree after updates only, so that one that runs out can still hand in a partial window.
    """

    def __init__(self, pipeline: Pipeline, ranks: ActiveRanks) -> None:
        super().__init__()
        self._pipeline, self._ranks = pipeline, ranks
        self._open_passes = self._windows = 0
        self._wants_to, self._execution = False, 1

    def on_train_begin(self, logs: Logs = None) -> None:
        self._execution = int(self._model.steps_per_execution or 1)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._open_passes, self._windows = self._pipeline.resuming.passes(), 0

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._wants_to |= bool(self._model.stop_training)
        windows, stops = (self._open_passes + batch + 1) // self._pipeline.window.length, False
        # After a short last execution, another rank may still be within its own.
        steps = (self.params or {}).get("steps") or math.inf
        is_short = batch >= steps or (batch + 1) % self._execution
        if windows > self._windows and not is_short:
            stops = bool(self._ranks.reduce(np.array(self._wants_to), Max, "TerminateOnNaN"))
        self._windows, self._model.stop_training = windows, stops

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._model.stop_training = self._model.stop_training or self._wants_to


class _Last(Callback):
    def __init__(self, fit: Fit) -> None:
        super().__init__()
        self._fit = fit

    def on_train_begin(self, logs: Logs = None) -> None:
        self._fit.begin((self.params or {}).get("steps"))

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._fit.agree("the start of an epoch")

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._fit.agree("the end of an epoch")

    def on_train_end(self, logs: Logs = None) -> None:
        self._fit.end()


class Guard(Callback):
    """For a model with a plain optimizer, which `check` may refuse before the first step."""

    def __init__(self, check: Any, data: Any, undo: contextlib.ExitStack) -> None:
        super().__init__()
        self._check, self._data, self._undo = check, data, undo

    def on_train_begin(self, logs: Logs = None) -> None:
        undo = first_step.around_first_step(self.model, self._data, self._check, lambda: None)
        self._undo.callback(undo)


_RATES_DIFFER = (
    "the ranks' callbacks set different learning rates, so all take that of rank %d. Let them "
    "decide by the epoch, or by logs that the model's metrics give."
)
