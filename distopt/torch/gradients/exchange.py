"""The second stage: makes the gradients of one optimizer's window the same on every rank."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from distopt.base.errors import DistoptError
from distopt.collectives.arguments import Average
from distopt.torch import norms
from distopt.torch.gradients.allreduce import Allreduce, Flags, Route
from distopt.torch.gradients.lossy import ErrorFeedback
from distopt.torch.gradients.overlap import Overlap
from distopt.torch.gradients.rule import Terms
from distopt.torch.gradients.snapshot import Change, Snapshot
from distopt.torch.gradients.weighting import Source
from distopt.torch.gradients.window import State, Window
from distopt.training.numbering import Number
from distopt.world.group import Group
from distopt.world.lifecycle import is_initialized

# By the `id` of their parameters, which lead to what is attached, and so to the optimizer.
_live: weakref.WeakValueDictionary[int, Exchange] = weakref.WeakValueDictionary()


class Demand(NamedTuple):
    """What `step()` asks of an exchange."""

    keeps_scale: bool = False  # to leave the loss scale in the gradients
    route: Route | None = None
    condition: str = ""  # what else the ranks are to agree on, or the route is not taken


class Outcome(NamedTuple):
    kept_scale: float = 1.0
    route: Route | None = None
    met_condition: bool = False


class Exchange:
    def __init__(
        self,
        window: Window,
        overlap: Overlap,
        feedback: ErrorFeedback | None,
        number: Number,
        settings: str,
        on_end: Callable[[Window, Flags], None],
    ) -> None:
        """Ranks must agree on `settings`."""
        self.window, self.overlap, self.number, self.rule = window, overlap, number, window.rule
        self.feedback = feedback
        self.demand, self.outcome = Demand(), Outcome()
        self.count = 0  # of those that have left the gradients whole
        self._was_scaled_up = False  # the last one, which outlasts its window
        self._peak: Tensor | None = None  # of its gradients, before the script could clamp them
        self._settings, self._on_end = settings, on_end
        self._last_kind: tuple[Source | None, bool] = None, False  # and whether it kept the scale
        self._used: Snapshot | None = None  # the last update's gradients, if others share any
        self._sent: Snapshot | None = None
        self._counts_seen: weakref.WeakKeyDictionary[Exchange, int] = weakref.WeakKeyDictionary()
        _live[id(window.parameters)] = self

    def begin_pass(self, weight: float) -> None:
        """Lets buckets leave during a pass that is likely to be the window's last."""
        # A pass of another kind than the last exchange's is seldom meant for this optimizer.
        source, keeps_scale = self._last_kind
        terms = None
        if self.window.is_filled_by_pass() and source == self.window.source and is_initialized():
            self.overlap.prepare(self.number())
            terms = self._terms(keeps_scale, weight)
        self.overlap.begin_pass(terms)

    def prepare(self, in_step: bool, is_required: bool) -> Allreduce | None:
        """What is left to send. None if that is nothing, unless the other ranks require it."""
        window, parameters = self.window, self.window.parameters
        if (unreduced := window.unreduced_gradients(is_required)) is None:
            return None
        gradients, self._sent = unreduced
        is_late = window.state is State.REDUCED and not is_required
        purpose = self.purpose() + ", for gradients that were assigned after backward()" * is_late
        terms = self._terms(self.demand.keeps_scale) if window.state is State.LOCAL else Terms()
        tensors = parameters.exchanged, parameters.labels, gradients, self._sent.are_plain
        allreduce = Allreduce(self.rule, *tensors, purpose, terms, Flags(in_step, not in_step))
        if self.feedback:
            return self.feedback.adapt(allreduce, self._scale_kept(self.demand.keeps_scale))
        if self.overlap.is_on and not is_late:
            self.overlap.prepare(self.number())
            return self.overlap.adapt(allreduce)
        return allreduce

    def finish(self, allreduce: Allreduce, in_step: bool, met_condition: bool) -> None:
        window, keeps_scale = self.window, self.demand.keeps_scale
        route = self.demand.route if met_condition else None
        self.overlap.after_exchange(allreduce, route.scatter if route else None)
        self.follow_overlap()
        self._last_kind = window.source, keeps_scale
        self._was_scaled_up, self._peak = window.is_scaled_up(), None
        kept_scale, multiplier = 1.0, allreduce.terms.multiplier
        if multiplier is not None:
            window.total_weight, kept_scale = allreduce.total_weight, self._scale_kept(keeps_scale)
        self.outcome = Outcome(kept_scale, allreduce.route, met_condition)
        if allreduce.route:
            window.note_scattered(allreduce.route.overwrites)
        else:
            self.count += 1
            others_have_stepped = bool(allreduce.flags.in_step) and not in_step
            window.note_reduced(self._sent if allreduce.was_direct else None, others_have_stepped)
        if window.parameters.local and self.rule.op is Average:
            window.divide_local(allreduce.total_weight * (multiplier or 1))
        self._on_end(window, allreduce.flags)

    def purpose(self) -> str:
        update = f"update {self.window.updates + 1} of optimizer {self.number()}"
        count = len(self.window.parameters.exchanged)
        return f"{update}, which has {count} parameters{self._settings}"

    def follow_overlap(self) -> None:
        if self.overlap.is_on:
            self.window.hooks.report_gradients()

    def owners_due(self) -> list[Exchange]:
        """Those of other optimizers, which have yet to reduce gradients that this one will use."""
        due = []
        for owner in self._owners():
            if owner.rule != self.rule and not self.rule.is_member:
                continue
            if owner.rule != self.rule:
                raise DistoptError(
                    "This optimizer shares parameters with one that was wrapped later, with "
                    "another op, compression, predivide factor or process set, but a parameter has "
                    "only one gradient. Wrap both alike, or delete the one that is no longer used."
                )
            # The owner may have stepped already, with gradients that this optimizer has yet to use.
            window, seen = owner.window, self._counts_seen.get(owner, 0)
            is_new = window.state is not State.FRESH or owner.count == seen
            if is_new or (owner._used and owner._used.find(Change.NEW, window.read()[1])):
                due.append(owner)
        return due

    def owners_may_overflow(self) -> bool:
        return any(owner._was_scaled_up for owner in self._owners())

    @torch.no_grad()
    def note_peak(self) -> None:
        """It does not communicate, and the host does not wait."""
        if self._was_scaled_up and self._peak is None:
            gradients = (each for each in self.window.gradients() if each is not None)
            values = [each._values() if each.is_sparse else each for each in gradients]
            self._peak = norms.total_norm(values, torch.inf)

    def had_overflowed(self) -> bool:
        peaks = (each._peak for each in (self, *self._owners()))
        return any(peak is not None and not peak.isfinite() for peak in peaks)

    def end_update(self, is_applied: bool) -> None:
        for feedback in filter(None, (each.feedback for each in (self, *self._owners()))):
            memory = feedback.reducer.memory
            memory.commit() if is_applied else memory.drop_drafts()
        if len(_live) > 1:
            if self.window.parameters.is_shared():
                self._used = self.window.read()[1]
            self._counts_seen.update((owner, owner.count) for owner in self._owners())

    def follow_parameters(self) -> None:
        self._used = None
        for owner in self._owners():
            self._counts_seen.setdefault(owner, owner.count)

    def _owners(self) -> list[Exchange]:
        owners = self.window.parameters.owners
        return [_live[key] for key in map(id, owners) if key in _live] if owners else []

    def _terms(self, keeps_scale: bool, weight_to_come: float = 0.0) -> Terms:
        if (weighting := self.window.weighting) is None:
            return Terms()
        weight = self.window.own_weight() + weight_to_come
        return Terms(weight, weighting.multiplier / self._scale_kept(keeps_scale))

    def _scale_kept(self, keeps_scale: bool) -> float:
        weighting = self.window.weighting
        return (weighting.scale or 1.0) if weighting and keeps_scale else 1.0


def all_exchanges() -> list[Exchange]:
    """Those of each wrapped optimizer, oldest first."""
    return list(_live.values())


def numbered_in(group: Group) -> dict[int, Exchange]:
    numbered = ((each.number.within(group), each) for each in all_exchanges())
    return {number: each for number, each in numbered if number is not None}
