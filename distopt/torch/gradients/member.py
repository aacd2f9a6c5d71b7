"""One wrapped optimizer's gradients, among those of the process's other wrapped optimizers."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from operator import is_not
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.collectives.arguments import check_name
from distopt.collectives.compression import NoCompression
from distopt.errors import DistoptError
from distopt.torch.compiling import untraced
from distopt.torch.gradients import roster
from distopt.torch.gradients.exchange import Exchange
from distopt.torch.gradients.overlap import Overlap
from distopt.torch.gradients.roster import Scope, live_members
from distopt.torch.gradients.rule import Rule
from distopt.torch.gradients.schedule import exchange_due
from distopt.torch.gradients.snapshot import Identities
from distopt.torch.gradients.weights import Source, Unit, Weighting, run_pass
from distopt.torch.gradients.window import State, Window
from distopt.torch.holders import holders_of
from distopt.world.lifecycle import is_initialized

if TYPE_CHECKING:
    from distopt.torch.replica.check import ReplicaCheck

_UNSEEN_EDIT = (
    "The gradients were changed before step() while they held only this rank's share. Their "
    "parameters were converted or swapped after wrapping, created by a lazy module, or put into "
    "param_groups directly, so backward() did not exchange them. Convert or run the model before "
    "you wrap the optimizer, or call optimizer.synchronize() before you clip."
)


class _WeightedPass(NamedTuple):
    weighting: Weighting
    weight: float
    reached: list[Member]


_weighted_pass: _WeightedPass | None = None  # during `Member.backward`


class Member(Window):
    """A window that follows its optimizer's parameters, and may share passes and some of them.

    `held` are all the tensors that carry its gradients, and `params` those that it exchanges.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        names: dict[int, str],
        rule: Rule,
        passes_per_step: int,
        overlap: Overlap,
        replica: ReplicaCheck,
        is_copy: bool,
    ) -> None:
        super().__init__(rule, passes_per_step, _on_pass_end)
        self.optimizer = weakref.ref(optimizer)
        self.overlap, self.replica = overlap, replica
        self._last_kind: tuple[Source | None, bool] = None, False  # and whether it kept the scale
        self.names = names
        self.unit = Unit()
        self.exchanges_at_join = 0
        self.numbers: weakref.WeakKeyDictionary[Scope, int] = weakref.WeakKeyDictionary()
        # One rank alone may copy or unpickle an optimizer, which must not shift later numbers.
        self.is_unused_copy = is_copy
        if not is_copy:
            self.number()
        self.held: list[Tensor] = []
        self._has_lazy = self._has_float16 = False
        self._inner_ids: list[int] = []
        self._hooked: set[int] = set()  # inner ids too
        self._local_ids: set[int] = set()
        self._used: Identities | None = None  # the last update's gradients, if others share any
        self._borrowed: weakref.WeakKeyDictionary[Member, int] = weakref.WeakKeyDictionary()
        roster.enrol(self)
        self.refresh()
        if not is_copy:
            overlap.consider(self.params)
            self._follow_overlap()

    def number(self) -> int:
        """What the optimizer is known by to the other ranks."""
        if (scope := self._scope()) not in self.numbers:
            self.numbers[scope], self.is_unused_copy = roster.next_number(scope), False
        return self.numbers[scope]

    def _scope(self) -> Scope:
        return self.rule.group if self.rule.is_member else self.rule.process_set

    def source_of_passes(self) -> Optimizer | None:
        """The optimizer whose `backward` has made the gradients."""
        if self.weighting is None:
            return None
        set_id, number = self.weighting.source
        for member in reversed(live_members()):
            is_in_set = member.rule.process_set.process_set_id == set_id
            if is_in_set and member.numbers.get(member._scope()) == number:
                return member.optimizer()
        return None

    def set_params(self, params: list[Tensor], labels: list[str]) -> None:
        super().set_params(params, labels)
        self._follow_overlap()

    def _follow_overlap(self) -> None:
        if self.overlap.is_on:
            self._hooks.report_gradients()

    def refresh(self) -> list[Tensor]:
        """Follows changes to the parameter groups. Returns the tensors that have had no hooks."""
        if (optimizer := self.optimizer()) is None:
            return []
        held = holders_of(optimizer)
        # torch.utils.swap_tensors keeps the objects, and gives them insides that have no hooks.
        inner_ids = [tensor._cdata for tensor in held[:1] + held[-1:]]
        is_same = len(held) == len(self.held) and not any(map(is_not, held, self.held))
        if is_same and not self._has_lazy and inner_ids == self._inner_ids:
            return []
        unhooked = [tensor for tensor in held if tensor._cdata not in self._hooked]
        self.held, self._inner_ids = self.held if is_same else held, inner_ids
        self._has_float16 = any(tensor.dtype is torch.float16 for tensor in held)
        self._hooked = {each._cdata for each in held if not torch.nn.parameter.is_lazy(each)}
        self._has_lazy = any(map(torch.nn.parameter.is_lazy, held))
        self._local_ids = self.replica.parts.find_local_parameters()
        roster.assign_parameters(changed=self)
        return unhooked

    def drop_gradients(self) -> None:
        for tensor in self.held:
            tensor.grad = None
        self.clear()

    def backward(
        self, loss: Tensor, weight: float, scale: float | None, options: dict[str, Any]
    ) -> None:
        """A weighted pass. It counts for every optimizer whose parameters it reaches."""
        global _weighted_pass
        members, source = live_members(), (self.rule.process_set.process_set_id, self.number())
        for member in members:
            member.refresh()
            if member is not self:
                member.announce_passes()
                member.notice_clearing()
        self.before_pass()
        is_narrow = bool(scale) or self._has_float16 or self.rule.compression is not NoCompression
        may_shrink = self.weighting is None and is_narrow
        unit = self.unit.for_pass(loss, weight, self.rule.is_alone, may_shrink)
        weighting = Weighting(source, (scale or 1) / unit, scale)
        if refusal := self.conflict_with(weighting) or self.refuse_extra_pass():
            raise DistoptError(refusal)
        for member in members:
            if self.weighting is None and member.weighting is None:
                member.weight_by_source.pop(source, None)
        self.adopt(weighting)
        _weighted_pass = _WeightedPass(weighting, weight, reached := [self])
        try:
            run_pass(loss, weight * weighting.multiplier, options)
        except BaseException:
            for member in reached:
                member.fail_pass()
            raise
        finally:
            _weighted_pass = None
        for member in members:
            member.weight_by_source[source] += weight
        for member in reached:
            member.end_pass()

    def before_pass(self) -> None:
        if _weighted_pass is None:
            super().before_pass()
        elif self not in _weighted_pass.reached:
            super().before_pass()
            self.adopt(_weighted_pass.weighting)
            _weighted_pass.reached.append(self)

    def on_first_gradient(self) -> None:
        if _weighted_pass is None:
            super().on_first_gradient()
        if not self.overlap.is_on:
            return
        # A pass of another kind than the last exchange's is seldom meant for this optimizer.
        source, keeps_scale = self._last_kind
        terms = None
        if self.is_in_last_pass() and source == self._source() and is_initialized():
            self.overlap.prepare_flight(self.number())
            terms = self.terms(keeps_scale, _weighted_pass.weight if _weighted_pass else 0.0)
        self.overlap.begin_pass(terms)

    @untraced
    def on_gradient(self, param: Tensor, is_final: bool) -> None:
        self.overlap.on_gradient(param, is_final)

    def end_pass(self) -> bool:
        self.replica.note_pass(self, self.is_in_last_pass() and not self.weighting)
        return super().end_pass()

    def next_exchange(self, in_step: bool, required: bool) -> Exchange | None:
        exchange = self.prepare_exchange(f"optimizer {self.number()}", in_step, required)
        if exchange and self.overlap.is_on and (required or self.state is not State.REDUCED):
            self.overlap.prepare_flight(self.number())
            return self.overlap.adapt(exchange)
        return exchange

    def finish_exchange(self, exchange: Exchange, in_step: bool) -> None:
        self.overlap.after_exchange(exchange)
        self._follow_overlap()
        self._last_kind = self._source(), self.keeps_scale
        super().finish_exchange(exchange, in_step)
        self.replica.after_exchange(self, exchange.news)

    def _source(self) -> Source | None:
        return self.weighting.source if self.weighting else None

    def synchronize(self, in_step: bool) -> None:
        """Makes the gradients of all the optimizer's parameters the same on every rank."""
        unseen = [each.grad for each in self.refresh() if each.grad is not None]
        # Each further pass would have counted once in their versions, and so has the edit.
        if in_step and unseen and min(each._version for each in unseen) >= self.passes_per_step:
            self.fault = None if self.rule.is_alone or self.state is State.REDUCED else _UNSEEN_EDIT
        members = [self]
        for owner, exchanges_seen in self._borrowed.items():
            if not self.rule.is_member and owner.rule != self.rule:
                continue
            if owner.rule != self.rule:
                raise DistoptError(
                    "This optimizer shares parameters with one that was wrapped later, with "
                    "another op, compression, predivide factor or process set, but a parameter has "
                    "only one gradient. Wrap both alike, or delete the one that is no longer used."
                )
            # The owner may have stepped already, with gradients that this optimizer has yet to use.
            is_new = owner.state is not State.FRESH or owner.exchanges == exchanges_seen
            if is_new or (owner._used and owner._used.replaced(owner.gradients())):
                members.append(owner)
        exchange_due(members, in_step)

    def end_update(self) -> None:
        super().end_update()
        if any(self in member._borrowed for member in live_members()):
            self._used = Identities(self.gradients())
        for owner in self._borrowed:
            self._borrowed[owner] = owner.exchanges

    def take(self, owners: Mapping[int, Member], force: bool) -> None:
        """Keeps the parameters that are this member's to exchange."""
        labels = {id(p): self.label(p, i) for i, p in reversed(list(enumerate(self.held)))}
        own = list({id(p): p for p in self.held if owners[id(p)] is self}.values())
        self.local_params = [param for param in own if id(param) in self._local_ids]
        own = [param for param in own if id(param) not in self._local_ids]
        if force or list(map(id, own)) != list(map(id, self.params)):
            self._used = None
            self.set_params(own, [labels[id(param)] for param in own])
        others = {owners[id(p)] for p in self.held} - {self}
        self._borrowed = weakref.WeakKeyDictionary(
            {owner: self._borrowed.get(owner, owner.exchanges) for owner in others}
        )

    def label(self, param: Tensor, position: int) -> str:
        return check_name(self.names.get(id(param), f"parameter {position}"))


def _on_pass_end(touched: list[Member]) -> None:
    if _weighted_pass:
        return
    for member in touched:
        member.refresh()
    due = [member for member in live_members() if member in touched and member.end_pass()]
    if is_initialized():
        exchange_due(due, in_step=False)
