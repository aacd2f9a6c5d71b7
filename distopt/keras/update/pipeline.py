"""One optimizer's updates: accumulate, exchange once, unscale, agree on overflow, clip, apply."""

import copy
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from distopt.base.attributes import replaced
from distopt.base.errors import DistoptError
from distopt.collectives.arguments import Adasum, Average, Sum
from distopt.keras.frameworks.base import Tensor, Truth, Variable, both, nothing
from distopt.keras.settings import Settings
from distopt.keras.update import clipping
from distopt.keras.update.exchange import Weighing, sparse
from distopt.keras.update.family import Family
from distopt.keras.update.gradients import Gradient, are_finite, multiply
from distopt.keras.update.joining import Joining
from distopt.keras.update.replica import Replica
from distopt.keras.update.resuming import Resuming
from distopt.keras.update.start import Start
from distopt.keras.update.state import NO_NORM, State
from distopt.traced.arguments import Local
from distopt.traced.naming import label_of
from distopt.training.clipping import NoClip
from distopt.world.process_sets import group_of

# The plain optimizer's own update, from gradients (or None) and their variables.
Update = Callable[[list[Any], list[Variable]], object]


class Pipeline(State):
    def __init__(
        self, family: Family, settings: Settings, attached: Sequence[Any], local: Local
    ) -> None:
        super().__init__(family, settings, local)
        self.resuming = Resuming(self, on_load=lambda: self.replica.changed())
        self.replica = Replica(self, self.resuming, attached)
        self.start = Start(self, self.replica)
        self.joining = Joining(
            self, self.replica, self.resuming, lambda: self.flush(is_joining=True)
        )
        self.is_updating = False  # the plain optimizer is at work, and may call its own methods
        self.was_built = family.is_built()
        # What fit() has found out about the batch at hand: a factor for its loss, or its weight.
        self.loss_factor: Tensor = None
        self.batch_weight: Tensor = None
        self._update: Update = family.update

    @property
    def weighs_batches(self) -> bool:
        is_alone = self.ranks.size() == 1 and self.window.length == 1
        return self.settings.op is Average and self.window.takes_weights and not is_alone

    def cells(self) -> list[Variable]:
        """All variables that the plain optimizer does not have."""
        # Only a step of fit() under JAX has to hand this on. Scripts may have stored the list.
        verdict = [] if self.replica.lent is None else [self.needs_repair]
        return [*self.own_variables(), *self.exchange.buffers.values(), *verdict]

    def adopt(self, variables: Sequence[Variable]) -> None:
        """Builds the optimizer for variables that it has not met."""
        if new := self.variables.new_among(variables):
            self.family.prepare(new)
        # Building an optimizer comes back here.
        if new := self.variables.new_among(new):
            self.variables.extend(new)
            self.window.extend(new)
            if self.window.length == 1:
                self.variables.notice_local_layers()
                self.exchange.add_buffers(self.variables.blank_gradients()[-len(new) :])
            self.replica.changed()
            if self.settings.broadcast:
                self.start.reset()
            self.resuming.take_pending()

    def restart(self, accumulate: int, model: Any) -> None:
        """For a generation whose ranks have had different pasts. All graphs must be traced anew."""
        self._make_stages(dataclasses.replace(self.settings, accumulate=accumulate))
        self.window.extend(self.variables.all)
        if self.window.length == 1:
            self.exchange.add_buffers(self.variables.blank_gradients())
        self.has_passes, self.statistics, self.start.is_done = False, [], True
        self.loss_factor = self.batch_weight = None
        for cell, value in (self.stepped, False), (self.needs_repair, False), (self.has_started, 1):
            cell.assign(value)
        self.grad_norm.assign(NO_NORM)
        self.resuming.forget_load()
        self.replica.restart(model)

    def attach(self, things: Sequence[Any]) -> None:
        self.replica.attach(things)
        if self.settings.broadcast:
            self.start.reset()

    def cover(self, model: Any | None, list_weights: Callable[[], list[Variable]]) -> None:
        """All ranks call this when `fit` begins, before its step is traced.

        `model` is None if its optimizers have different process sets. `list_weights` gives those
        of its others that `join()` is to share.
        """
        self.replica.cover(model)
        self.joining.list_weights = list_weights
        if self.ranks.size() > 1:
            self.resuming.agree()

    def register_local(self, variable: Variable) -> None:
        if self.has_passes and not self.variables.is_local(variable):
            raise DistoptError(
                f"{label_of(variable)!r} cannot become local after training has begun, because "
                "graphs that are already traced would still exchange it. Register it earlier."
            )
        self.variables.make_local(variable)
        self.replica.changed()

    def add_pass(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Variable],
        update: Update,
        weight: Any = None,
        is_reduced: bool = False,
    ) -> None:
        """Without a `weight`, the pass has the `batch_weight` that `fit` has found, if any."""
        # A batch of `fit` always counts, which spares its graph a branch around the update.
        may_be_empty = weight is not None or self.window.length > 1
        is_explicit, weight = weight is not None, self._check_weight(weight)
        given = self._collect(gradients, variables)
        self._update = update
        self._begin_training()
        is_weighted = is_explicit or (weight is not None and self.window.length == 1)
        is_reduced = self._undo_or_keep_reduction(
            given, gradients, variables, is_reduced, is_weighted
        )
        if self.window.length > 1 or not (is_reduced or self.ranks.size() == 1):
            self.exchange.conform(given)
        self.start.before_pass(given)
        if self.ranks.size() > 1:
            self.replica.begin_pass()
        if self.window.length > 1:
            self.stepped.assign(False)
        close = functools.partial(self._close, is_reduced=is_reduced, may_be_empty=may_be_empty)
        self.window.add(given, weight, close, self._apply, self.all_variables)
        self.replica.repair()

    def flush(self, is_joining: bool = False) -> None:
        """A rank that is about to join meets the others' full windows with its partial one."""

        def close(gradients: list[Gradient], weight: Tensor, note: str) -> None:
            self._close(gradients, weight, "" if is_joining else note, is_joining=is_joining)

        self.stepped.assign(False)
        if self.variables.all:
            self.window.flush(self.variables.blank_gradients(), close)
            self.replica.repair()

    def reduce(self, gradients: Sequence[Any], variables: Sequence[Variable]) -> list[Any]:
        """The exchange alone, for tf_keras's `aggregate_gradients`."""
        given = self._collect(gradients, variables)
        self._begin_training()
        if not self._undo_or_keep_reduction(given, gradients, variables, False, False):
            self.exchange.conform(given)
            weight = self.batch_weight if self.window.length == 1 else None
            self.exchange.run(given, weight, Weighing.MEAN)
            self._reduce_lossily(given, True)
            self.batch_weight = self.batch_weight if weight is None else None
        by_position = {gradient.position: gradient for gradient in given}
        return [self._native(by_position[p]) for p in self.variables.positions_of(variables)]

    def _begin_training(self) -> None:
        if self.ranks.size() > 1:
            self.joining.number()
            group_of(self.inner.process_set)  # which must not connect within a graph
            if not (self.has_passes and self.replica.has_met):
                self.replica.agree_on_models()
        self.has_passes = True

    def _check_weight(self, weight: Any) -> Tensor:
        if weight is None:
            return self.batch_weight
        if not self.window.takes_weights or self.settings.op is not Average:
            raise ValueError(
                "weight= needs op=Average, and accumulate= rather than backward_passes_per_step or "
                "gradient_accumulation_steps."
            )
        if not isinstance(weight, numbers.Real) and getattr(weight, "shape", None) != ():
            raise TypeError(f"weight must be a number or a scalar tensor, not {weight!r}.")
        if not self.framework.is_traced(weight) and not 0 <= float(weight) < math.inf:
            raise ValueError(f"weight must be zero or more, and finite, not {float(weight)}.")
        return self.framework.tensor(weight, "float32")

    def _collect(self, gradients: Sequence[Any], variables: Sequence[Variable]) -> list[Gradient]:
        """A gradient for every variable of the optimizer, whichever of them this rank lists."""
        if len(gradients) != len(variables):
            raise ValueError(
                f"There are {len(gradients)} gradients for {len(variables)} variables."
            )
        self.variables.notice_local_layers()
        self.adopt(variables)
        collected = self.variables.blank_gradients()
        positions = self.variables.positions_of(variables)
        for position, given in zip(positions, gradients, strict=True):
            if given is not None:
                gradient, dtype = collected[position], self.variables.dtypes[position]
                gradient.values, gradient.rows = self.framework.split(given, dtype)
                gradient.exists = True
                self._check_shape(gradient)
        if (
            self.ranks.size() > 1
            and self.family.clips_globally()
            and any(g.is_local for g in collected)
        ):
            raise DistoptError(
                "With local variables, global_clipnorm would be a different norm on every rank. "
                "Use clip=ClipNorm(...) instead."
            )
        if self.window.length > 1 or len(positions) == len(collected):
            return collected
        listed = set(positions)
        return [g for g in collected if g.position in listed or g.variable.trainable]

    def _check_shape(self, gradient: Gradient) -> None:
        shape, wanted = gradient.values.shape, gradient.variable.shape
        if gradient.rows is None and not self.framework.is_compatible(shape, wanted):
            raise ValueError(
                f"The variable {label_of(gradient.variable)!r} has the shape {tuple(wanted)}, but "
                f"its gradient has {tuple(shape)}. List gradients and variables in the same order."
            )

    def _undo_or_keep_reduction(
        self,
        given: list[Gradient],
        gradients: Sequence[Any],
        variables: Sequence[Variable],
        is_reduced: bool,
        is_weighted: bool,
    ) -> bool:
        """Whether the exchange can be left out. If not, it will not change reduced gradients."""
        if self.inner.size() == 1:
            return False
        if self.settings.op is Adasum:
            return True
        answers = [True] * len(gradients)
        if not is_reduced:
            answers = self.framework.already_reduced(
                gradients, variables, self.ranks.process_set, self.settings.op
            )
        if not any(answers):
            return False
        if is_weighted:
            raise ValueError(
                "weight= cannot apply to gradients that are already reduced. Use a plain tape."
            )
        positions = self.variables.positions_of(variables)
        known = {position for position, answer in zip(positions, answers, strict=True) if answer}
        reduced = [gradient for gradient in given if gradient.position in known]
        local = [gradient for gradient in given if gradient.is_local]
        is_whole = all(gradient.position in known for gradient in given if gradient.exists)
        if is_whole and self.window.length == 1 and not local:
            return True
        if self.settings.op is Sum:
            shared = [g for g in reduced if not g.is_local]
            multiply(self.framework, shared, 1 / self.exchange.active_ranks())
        elif self.settings.scale_local_gradients and local:
            divided = [g for g in reduced if g.is_local]
            multiply(self.framework, divided, self.exchange.active_ranks())
        return False

    def _close(
        self,
        gradients: list[Gradient],
        weight: Tensor,
        note: str,
        is_reduced: bool = False,
        is_joining: bool = False,
        may_be_empty: bool = True,
    ) -> None:
        framework, scaler = self.framework, self.scaler
        is_valid, finite = self.start.before_update(gradients), True
        divisor = self.family.scale_to_undo(scaler)
        if scaler and not scaler.policy.skips_overflows:
            scaler = None
        combines_updates = self.settings.op is Adasum and self.ranks.size() > 1
        rider = self.replica.rider(weight, is_joining) if self.ranks.size() > 1 else None
        try:
            if not (is_reduced or combines_updates):
                how = (self.window.weighing, scaler is not None, note, rider)
                weight, finite = self.exchange.run(gradients, weight, *how)
            elif rider:
                self.exchange.average(rider.statistics, rider)
        except DistoptError:
            self.window.drop(is_counted=False)  # its sums are gone, so its passes must not count
            raise
        if weight is not None and may_be_empty:
            is_valid = both(is_valid, weight > 0)
            if self.window.divides:
                divisor = weight if divisor is None else weight * divisor
        if divisor is not None:
            multiply(framework, gradients, 1 / divisor)
        if not is_reduced:
            self._reduce_lossily(gradients, both(is_valid, finite))
        if scaler and combines_updates:
            finite = self.exchange.all_finite(gradients)
        elif scaler:
            finite = both(finite, are_finite(framework, [g for g in gradients if not g.is_local]))

        def skip() -> None:
            self.window.drop(is_counted=bool(scaler and scaler.counts_skips))

        goes_ahead = both(is_valid, finite)
        combined = [g.variable for g in gradients if combines_updates and not g.is_local]
        before = list(map(framework.read, combined))
        if self.outer_steps:
            self.outer_steps.before_update(gradients)
        framework.cond(
            goes_ahead, lambda: self._clip_and_apply(gradients), skip, self.all_variables
        )
        if combines_updates:
            self.exchange.combine_updates(combined, before)
        if self.outer_steps:
            items = framework.tensor(goes_ahead, "float32") * (1.0 if weight is None else weight)
            self.outer_steps.after_update(items, gradients)
        self.stepped.assign(goes_ahead)
        if scaler:
            framework.cond(is_valid, lambda: scaler.advance(finite), nothing, self.all_variables)

    def _reduce_lossily(self, gradients: list[Gradient], counts: Truth) -> None:
        if self.feedback and self.ranks.size() > 1:
            self.feedback.reduce(gradients, counts)
            self.exchange.fill_buffers(gradients)

    def _clip_and_apply(self, gradients: list[Gradient]) -> None:
        # A branch of a graph must not leave its tensors where the other can see them.
        gradients = list(map(copy.copy, gradients))
        if type(self.settings.clip) is not NoClip:
            clipped = clipping.Gradients(self.inner, gradients)
            self.settings.clip.apply(clipped)
            if clipped.first_norm is not None:
                self.grad_norm.assign(self.framework.tensor(clipped.first_norm, "float32"))
        self.window.apply(gradients, self._apply)

    def _apply(self, gradients: list[Gradient]) -> None:
        """Where only the running graph knows that no rank has a gradient, its update is undone."""
        framework = self.framework
        unsure = [gradient for gradient in gradients if not isinstance(gradient.exists, bool)]
        if len(unsure) == len(gradients):
            exists: Truth = framework.any(framework.stack([g.exists for g in unsure]))
            framework.fail_if(~exists, "No rank has a gradient for any variable.")
        before = [
            (gradient.exists, variable, framework.read(variable))
            for gradient in unsure
            for variable in (gradient.variable, *self.family.idle_slots_of(gradient.variable))
        ]

        def undo() -> None:
            for exists, variable, value in before:
                variable.assign(framework.where(exists, framework.peek(variable), value))

        arrived = [g.values for g in gradients if g.values is not None and not g.is_local]
        with (
            replaced(self, "is_updating", True),
            framework.after(arrived),
            self.family.updating(undo if before else None),
        ):
            self._update(list(map(self._native, gradients)), [g.variable for g in gradients])

    def _native(self, gradient: Gradient) -> Any:
        if gradient.exists is False:
            return None
        dtype = self.variables.dtypes[gradient.position]
        gradient.values = self.framework.tensor(gradient.values, dtype)
        return gradient.values if gradient.rows is None else sparse().to_slices(gradient)
