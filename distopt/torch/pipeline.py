"""The way of a gradient: window, exchange, check, unscale, clip, update.

A plain pass reaches the exchange by `_end_plain_pass`, and `step` goes on from there in `_prepare`.
Overlap, lossy reducers and sparse gradients vary the exchange; sharding, Adasum and DiLoCo the
update.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distopt.base.errors import DistoptError, MismatchError
from distopt.collectives.arguments import Adasum
from distopt.torch.adasum import AdasumUpdate
from distopt.torch.clipping import WholeGradients
from distopt.torch.compiling import untraced
from distopt.torch.diloco import DiLoCoUpdate
from distopt.torch.grad_scaler import GradScalerGuard
from distopt.torch.gradients.allreduce import reduce_loss
from distopt.torch.gradients.exchange import Demand, Exchange, Outcome
from distopt.torch.gradients.hooks import Hooks
from distopt.torch.gradients.lossy import ErrorFeedback
from distopt.torch.gradients.overlap import Overlap
from distopt.torch.gradients.parameters import Parameters
from distopt.torch.gradients.schedule import run_exchanges
from distopt.torch.gradients.weighting import Weighting, run_pass
from distopt.torch.gradients.window import Window
from distopt.torch.options import Options
from distopt.torch.replica.check import ReplicaCheck
from distopt.torch.sharding.update import ShardedUpdate
from distopt.torch.unscale import Unscale
from distopt.torch.update import Skipped, StepCall, Update
from distopt.training.clipping import NoClip
from distopt.training.diloco import OuterLoop
from distopt.training.numbering import Number
from distopt.training.reducers import lossy_reducer_for
from distopt.world.lifecycle import is_initialized


class _WeightedPass(NamedTuple):
    weighting: Weighting
    weight: float
    reached: list[Pipeline]


_MOST_WRITES_BEFORE_STEP = 16
_NO_DEMAND, _NO_OUTCOME = Demand(), Outcome()
_live: weakref.WeakKeyDictionary[Pipeline, None] = weakref.WeakKeyDictionary()  # oldest first
_weighted_pass: _WeightedPass | None = None  # during `Pipeline.weighted_backward`


class Pipeline:
    """All that distopt keeps in an optimizer. Nothing in it keeps the optimizer alive."""

    def __init__(
        self,
        optimizer: Any,
        options: Options,
        replica: ReplicaCheck,
        is_copy: bool,
    ) -> None:
        rule = dataclasses.replace(options.inner_rule, is_local=options.rule.op is Adasum)
        parts, hooks = replica.parts, Hooks(self, _end_plain_pass)
        overlap = Overlap(rule, options.grouping, is_sharded=options.shard)
        self.on_gradient = overlap.on_gradient
        self.options, self.replica = options, replica
        self.parameters = Parameters(optimizer, parts.names, rule, parts.find_local_parameters)
        self.window = Window(self.parameters, hooks, options.passes_per_step)
        replica.number = number = Number(rule.process_set)
        reducer = lossy_reducer_for(rule.compression, rule.process_set)
        feedback = ErrorFeedback(reducer, self.window, parts.attached_objects) if reducer else None
        self.exchange = Exchange(
            self.window,
            overlap,
            feedback,
            number,
            options.describe_update(),
            replica.after_exchange,
        )
        self.unscale = Unscale(options.loss_scale)
        self.update = _update_for(optimizer, options, replica, self.exchange)
        self.grad_scaler = GradScalerGuard()
        self.stepped = False
        self.grad_norm: Tensor | None = None
        self._owners_found = weakref.WeakSet[Parameters]()
        self._evaluations = 0
        self._versions_seen: set[int] = set()  # of the weights, in passes before the first update
        self._until_updated = contextlib.ExitStack()
        _live[self] = None
        self.parameters.on_change = weakref.WeakMethod(self._follow_parameters)
        self.parameters.refresh()
        if not is_copy:
            number()
            overlap.consider(self.parameters.exchanged)
            self.exchange.follow_overlap()

    def restart(self) -> None:
        """For a new generation, whose ranks have had different pasts."""
        self._versions_seen.clear()
        self.window.restart()
        self.replica.restart()
        self.grad_scaler.restart()
        self.exchange.number()
        self.exchange.overlap.forget_buckets()
        self.exchange.overlap.consider(self.parameters.exchanged)
        self.exchange.follow_overlap()

    def _follow_parameters(self) -> None:
        self.window.follow_parameters()
        self.exchange.follow_parameters()

    # Window. Autograd's hooks call `on_gradient`, the first two here, and `_end_plain_pass`.

    def before_pass(self) -> None:
        if _weighted_pass is None:
            self.window.before_pass()
        elif self not in _weighted_pass.reached:
            self.window.before_weighted_pass()
            self.window.adopt(_weighted_pass.weighting)
            _weighted_pass.reached.append(self)

    def on_first_gradient(self) -> None:
        if _weighted_pass is None:
            self.window.begin_plain_pass()
        if self.exchange.overlap.is_on:
            self.exchange.begin_pass(_weighted_pass.weight if _weighted_pass else 0.0)

    def weighted_backward(self, loss: Tensor, weight: float, options: dict[str, Any]) -> None:
        """A weighted pass. It counts for every optimizer whose parameters it reaches."""
        global _weighted_pass
        windows = [each.window for each in _live]
        for window in windows:
            window.parameters.refresh()
            if window is not self.window:
                window.expect_foreign_pass()
        source = self.window.rule.process_set.process_set_id, self.exchange.number()
        is_first = self.window.begin_weighted_pass(loss, weight, source, self.unscale.scale)
        for window in windows:
            if is_first and (window is self.window or window.weighting is None):
                window.weight_by_source.pop(source, None)
        weighting = self.window.weighting
        assert weighting
        _weighted_pass = _WeightedPass(weighting, weight, reached := [self])
        try:
            run_pass(loss, weight * weighting.multiplier, options)
        except BaseException:
            for each in reached:
                each.window.fail_pass()
            raise
        finally:
            _weighted_pass = None
        for window in windows:
            window.weight_by_source[source] += weight
        for each in reached:
            each.end_pass()

    def end_pass(self) -> bool:
        """Returns whether the exchange is due."""
        self.replica.note_pass(self.window)
        needs_step = self.update.memory.kinds or type(self.options.clip) is not NoClip
        if needs_step and not self.window.updates and self.window.is_filled_by_pass():
            self._check_for_updates_without_step()
        return self.window.end_pass()

    def _check_for_updates_without_step(self) -> None:
        self._versions_seen.add(sum(param._version for param in self.parameters.held))
        if len(self._versions_seen) > _MOST_WRITES_BEFORE_STEP:
            raise DistoptError(
                "The weights keep changing, but step() is never called, as in SAM's loop of "
                "first_step() and second_step(). clip=, lossy compression and local_steps do their "
                "work in step(): call step(closure), or drop them."
            )

    # Exchange, unless the window's last pass has made it.

    @untraced
    def synchronize(self, demand: Demand | None = None) -> Outcome:
        """Only `step()` has a `demand`."""
        exchange, in_step = self.exchange, demand is not None
        if (unhooked := self.parameters.refresh()) and in_step:
            self.window.check_unhooked(unhooked)
        exchange.demand, exchange.outcome = demand or _NO_DEMAND, _NO_OUTCOME
        try:
            run_exchanges(exchanges := [exchange, *exchange.owners_due()], in_step)
            self.unscale.check_passes(self.window)
            for each in () if in_step else exchanges:
                each.note_peak()
            return exchange.outcome
        finally:
            # A route would keep the gradients alive through the next pass.
            exchange.demand, exchange.outcome = _NO_DEMAND, _NO_OUTCOME

    # Check, unscale, clip and update.

    def step(self, call: StepCall) -> Any:
        """The update calls `_evaluate` once, or lets the optimizer call it as its closure."""
        self._begin_step(call.optimizer)
        try:
            result = self.update.step(call, functools.partial(self._evaluate, call))
        except Skipped as skipped:
            return skipped.loss
        except MismatchError:
            self.grad_scaler.after_mismatch(self.replica.parts.attached_objects())
            raise
        finally:
            self._release()
        self._end_step()
        return result

    def _evaluate(self, call: StepCall) -> Any:
        """Makes the gradients ready for the update. Returns the loss of the whole batch."""
        if not callable(call.closure):
            return self._prepare(call.optimizer, None, False)
        is_moved = self._before_closure()
        return self._prepare(call.optimizer, call.closure(), is_moved)

    @untraced
    def _prepare(self, optimizer: Any, loss: Any, is_moved: bool) -> Any:
        window, clip = self.window, self.options.clip
        self._evaluations += 1
        is_inspected = clip != NoClip() or self._may_overflow()
        demand = self.update.demand(optimizer, is_inspected)
        condition = self.replica.begin(window) if demand.route else ""
        try:
            outcome = self.update.exchange(self.synchronize, demand._replace(condition=condition))
            if self._evaluations == 1:
                self.replica.before_update(
                    window, bool(condition and outcome.met_condition), is_moved
                )
            else:
                self.replica.within_update(window)
        finally:
            self.replica.end()
        gradients = self._until_updated.enter_context(self.update.gradients(optimizer, outcome))
        loss = reduce_loss(window.rule, loss, window.own_weight() if window.weighting else None)
        with torch.no_grad():
            if window.total_weight == 0 or self._overflows(gradients):
                self._skip(loss)
            clip.apply(gradients)
        self.grad_norm = gradients.first_norm
        self._until_updated.enter_context(self.update.applying(optimizer, gradients))
        return loss

    def _may_overflow(self) -> bool:
        return self.unscale.may_overflow(self.window) or self.exchange.owners_may_overflow()

    def _overflows(self, gradients: WholeGradients) -> bool:
        if not self._may_overflow() or (
            gradients.are_finite() and not self.exchange.had_overflowed()
        ):
            return False
        self.grad_norm = gradients.norm()
        return True

    def _skip(self, loss: Any) -> None:
        overflowed = self.window.weighting if self.window.total_weight else None
        self._end_window()
        if overflowed:
            sources = (each.unscale for each in reversed(list(_live)) if each._made(overflowed))
            self.unscale.after_overflow(overflowed, next(sources, None))
        if self._evaluations == 1:
            raise Skipped(loss)
        raise DistoptError(
            f"Call {self._evaluations} of the closure overflowed or had no weight, and the "
            "optimizer may have moved the parameters already, so the step cannot be skipped. "
            "Reload a checkpoint, and use this optimizer with float32 or bfloat16."
        )

    def _made(self, weighting: Weighting) -> bool:
        own = self.window.rule.process_set.process_set_id, self.exchange.number.within()
        return own == weighting.source

    @untraced
    def _begin_step(self, optimizer: Any) -> None:
        if self.grad_scaler.before_step():
            self.update.check_grad_scaler(optimizer)
        self.stepped, self.grad_norm, self._evaluations = False, None, 0

    @untraced
    def _before_closure(self) -> bool:
        """Returns whether the optimizer has moved each rank's weights apart on purpose."""
        self._release()
        return self.replica.is_moved_on_purpose(self.window)

    @untraced
    def _release(self) -> None:
        self._until_updated.close()

    @untraced
    def _end_step(self) -> None:
        self.stepped = True
        self.unscale.after_update()
        self._end_window()
        if self.parameters.owners and self.parameters.owners != self._owners_found:
            # An owner that the script has dropped must end at the same step on all ranks.
            gc.collect()
            self._owners_found = weakref.WeakSet(self.parameters.owners)

    def _end_window(self) -> None:
        for each in _live:  # another optimizer may hold the same weights
            each._versions_seen.clear()
        self.window.end_update()
        self.exchange.end_update(self.stepped)


def _end_plain_pass(touched: list[Pipeline]) -> None:
    if _weighted_pass:
        return
    for each in touched:
        each.parameters.refresh()
    due = [each.exchange for each in touched if each.end_pass()]
    if is_initialized():
        run_exchanges(due, in_step=False)


def _update_for(
    optimizer: Any, options: Options, replica: ReplicaCheck, exchange: Exchange
) -> Update:
    if options.rule.is_member and options.shard:
        return ShardedUpdate(optimizer, replica, exchange)
    if options.rule.is_member and options.rule.op is Adasum:
        return AdasumUpdate(optimizer, exchange)
    if options.local_steps:
        loop = OuterLoop(options.local_steps, options.rule.compression)
        return DiLoCoUpdate(optimizer, replica, loop, exchange)
    return Update(optimizer, exchange)
