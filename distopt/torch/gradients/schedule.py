"""Which optimizer exchanges which parameters, and when.

A backward pass can reach other optimizers on one rank than on the next, as with a head for each
task. Ranks therefore state which optimizers are due. If they differ, all exchange the union, in the
order in which the optimizers were wrapped.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.collectives.arguments import check_name
from distopt.collectives.compression import NoCompression
from distopt.errors import DistoptError
from distopt.torch.compiling import untraced
from distopt.torch.gradients import flight
from distopt.torch.gradients.exchange import Exchange
from distopt.torch.gradients.overlap import Overlap
from distopt.torch.gradients.rule import Rule
from distopt.torch.gradients.snapshot import Identities
from distopt.torch.gradients.weights import Source, Unit, Weighting, run_pass
from distopt.torch.gradients.window import MIXED, State, Window
from distopt.torch.holders import holders_of, rates_of
from distopt.world.group import Group
from distopt.world.lifecycle import is_initialized
from distopt.world.process_sets import ProcessSet

# Ranks may have had different pasts before an `init()`, so each group counts from zero. A rank
# outside a process set has no group, and counts for the set.
Scope = Group | ProcessSet
_counts: weakref.WeakKeyDictionary[Scope, int] = weakref.WeakKeyDictionary()
_live: list[weakref.ref[Member]] = []  # oldest first
_SCHEDULE = "(after join(), go on with the step count of the rank that it returns)"


class _WeightedPass(NamedTuple):
    weighting: Weighting
    weight: float
    reached: list[Member]


_weighted_pass: _WeightedPass | None = None  # during `Member.backward`


class Member(Window):
    """An optimizer's window, among those of the process's other wrapped optimizers.

    A parameter that several optimizers hold is exchanged once, by the newest of those whose
    process set includes this rank.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        names: dict[int, str],
        rule: Rule,
        passes_per_step: int,
        overlap: Overlap,
        is_copy: bool,
    ) -> None:
        super().__init__(rule, passes_per_step, _on_pass_end)
        self.optimizer = weakref.ref(optimizer)
        self.overlap = overlap
        self._last_kind: tuple[Source | None, bool] = None, False  # and whether it kept the scale
        self.names = names
        self.unit = Unit()
        self.exchanges_at_join = 0
        self.has_caught_up = False  # whether a rank has missed steps in `join()`
        self.numbers: weakref.WeakKeyDictionary[Scope, int] = weakref.WeakKeyDictionary()
        # One rank alone may copy or unpickle an optimizer, which must not shift later numbers.
        self.is_unused_copy = is_copy
        if not is_copy:
            self.number()
        self._held: list[Tensor] = []
        self._held_ids: list[int] = []
        self._has_lazy = self._has_float16 = False
        self._inner_ids: list[int] = []
        self._used: Identities | None = (
            None  # the gradients of the last update, if others share any
        )
        self._borrowed: weakref.WeakKeyDictionary[Member, int] = weakref.WeakKeyDictionary()
        _live.append(weakref.ref(self, _forget))
        self.refresh()
        if not is_copy:
            overlap.consider(self.params)
            self._follow_overlap()

    def number(self) -> int:
        """What the optimizer is known by to the other ranks."""
        scope = self.rule.group if self.rule.is_member else self.rule.process_set
        if scope not in self.numbers:
            self.numbers[scope] = _counts.get(scope, 0)
            _counts[scope] = self.numbers[scope] + 1
            self.is_unused_copy = False
        return self.numbers[scope]

    def source_of_passes(self) -> Optimizer | None:
        """The optimizer whose `backward` has made the gradients."""
        if self.weighting is None:
            return None
        set_id, number = self.weighting.source
        for member in reversed(live_members()):
            rule = member.rule
            if rule.process_set.process_set_id == set_id:
                scope = rule.group if rule.is_member else rule.process_set
                if member.numbers.get(scope) == number:
                    return member.optimizer()
        return None

    def set_params(self, params: list[Tensor], labels: list[str]) -> None:
        super().set_params(params, labels)
        self._follow_overlap()

    def _follow_overlap(self) -> None:
        if self.overlap.is_on:
            self._hooks.report_gradients()

    def refresh(self) -> None:
        """Follows changes to the optimizer's parameter groups, however they were made."""
        if (optimizer := self.optimizer()) is None:
            return
        held = holders_of(optimizer)
        # torch.utils.swap_tensors keeps the objects, and gives them insides that have no hooks.
        inner_ids = [tensor._cdata for tensor in held[:1] + held[-1:]]
        is_same = len(held) == len(self._held) and not any(map(is_not, held, self._held))
        if self._has_lazy or not is_same or inner_ids != self._inner_ids:
            self._held, self._held_ids, self._inner_ids = held, list(map(id, held)), inner_ids
            self._has_float16 = any(tensor.dtype is torch.float16 for tensor in held)
            self._has_lazy = any(map(torch.nn.parameter.is_lazy, held))
            _assign_parameters(changed=self)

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

    def purpose(self, name: str) -> str:
        """A schedule that the script keeps by its own count of steps falls behind in `join()`."""
        if not self.has_caught_up or (optimizer := self.optimizer()) is None:
            return super().purpose(name)
        return f"{super().purpose(name)}, at learning rates {rates_of(optimizer)} {_SCHEDULE}"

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

    def _source(self) -> Source | None:
        return self.weighting.source if self.weighting else None

    def synchronize(self, in_step: bool) -> None:
        """Makes the gradients of all the optimizer's parameters the same on every rank."""
        self.refresh()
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
        _exchange(members, in_step)

    def end_update(self) -> None:
        super().end_update()
        if any(self in member._borrowed for member in live_members()):
            self._used = Identities(self.gradients())
        for owner in self._borrowed:
            self._borrowed[owner] = owner.exchanges

    def take(self, owners: Mapping[int, Member], force: bool) -> None:
        """Keeps the parameters that are this member's to exchange."""
        labels = {id(p): self.label(p, i) for i, p in reversed(list(enumerate(self._held)))}
        own = list({id(p): p for p in self._held if owners[id(p)] is self}.values())
        if force or list(map(id, own)) != list(map(id, self.params)):
            self._used = None
            self.set_params(own, [labels[id(param)] for param in own])
        others = {owners[key] for key in self._held_ids} - {self}
        self._borrowed = weakref.WeakKeyDictionary(
            {owner: self._borrowed.get(owner, owner.exchanges) for owner in others}
        )

    def label(self, param: Tensor, position: int) -> str:
        return check_name(self.names.get(id(param), f"parameter {position}"))


def live_members() -> list[Member]:
    return [member for reference in _live if (member := reference()) is not None]


def numbered_in(group: Group) -> dict[int, Member]:
    return {member.numbers[group]: member for member in live_members() if group in member.numbers}


def count_numbered(group: Group) -> int:
    """Also those that are gone by now."""
    return _counts.get(group, 0)


def _forget(reference: weakref.ref[Member]) -> None:
    _live.remove(reference)
    _assign_parameters(changed=None)


def _assign_parameters(changed: Member | None) -> None:
    members = live_members()
    by_claim = sorted(members, key=lambda member: member.rule.is_member)
    owners = {key: member for member in by_claim for key in member._held_ids}
    for member in members:
        member.take(owners, force=member is changed)


def _on_pass_end(touched: list[Member]) -> None:
    if _weighted_pass:
        return
    for member in touched:
        member.refresh()
    due = [member for member in live_members() if member in touched and member.end_pass()]
    if is_initialized():
        _exchange(due, in_step=False)


class _Report(NamedTuple):
    """What a rank tells the others of one of its optimizers."""

    is_due: bool
    weighting: Weighting | None
    is_unweighted: bool
    unit: float
    keeps_scale: bool


def _exchange(members: list[Member], in_step: bool) -> None:
    """A process set at a time, in an order that all ranks have in common."""
    by_set: dict[tuple[int, bool], dict[Member, Exchange]] = {}
    for member in sorted(members, key=Member.number):
        if exchange := member.next_exchange(in_step, False):
            key = member.rule.process_set.process_set_id or 0, member.rule.is_alone
            by_set.setdefault(key, {})[member] = exchange
    for due in by_set.values():
        for exchange in due.values():
            exchange.start()
    for key in sorted(by_set):
        _exchange_in_set(by_set[key], in_step)


def _exchange_in_set(due: dict[Member, Exchange], in_step: bool) -> None:
    plan = f", of {[(m.number(), m.weighting, m.unit.wanted, m.keeps_scale) for m in due]}"
    first = next(iter(due))
    if len(due) == 1 and first.state is not State.REDUCED:
        due[first].route = first.route
    if not first.rule.is_alone and _has_orphans(group := first.rule.group):
        plan += f", once rank {group.place.rank} is rid of the buckets of a dropped optimizer"
    if due[first].try_directly(plan):
        for member, exchange in due.items():
            if member is not first:
                exchange.run()
            member.unit.agreed = member.unit.wanted
            member.finish_exchange(exchange, in_step)
        return
    for member, reports in _due_anywhere(list(due)):
        is_weighted = _settle_weighting(member, reports)
        required = None if is_weighted else due.get(member)
        required = required or member.next_exchange(in_step, True)
        assert required
        required.run_carefully()
        member.finish_exchange(required, in_step)


def _has_orphans(group: Group) -> bool:
    unfinished = flight.count_unfinished(group)
    return bool(unfinished and unfinished.keys() - numbered_in(group).keys())


def _due_anywhere(due: list[Member]) -> list[tuple[Member, list[_Report]]]:
    rule = due[0].rule
    live = numbered_in(rule.group)
    own = {
        number: _Report(
            member in due,
            member.weighting if member.state is State.LOCAL else None,
            member.has_plain_passes or member.state is State.REDUCED,
            member.unit.wanted,
            member.keeps_scale,
        )
        for number, member in live.items()
    }
    gathered = rule.gather_objects((own, flight.count_unfinished(rule.group)), "which are due")
    by_rank, sent = zip(*gathered, strict=True)
    # An optimizer that the script has dropped may outlive its twins, until the collector runs.
    everywhere = set(own).intersection(*by_rank)
    for number in sorted(set().union(*sent) - everywhere):
        flight.write_off(rule, number, max(counts.get(number, 0) for counts in sent))
        if number in live:
            live[number].overlap.forget_buckets()
    wanted = [{number for number, report in each.items() if report.is_due} for each in by_rank]
    if not (common := set.union(*wanted) & everywhere):
        raise DistoptError(
            "Ranks are training with different optimizers: counting from the first that was "
            f"wrapped, the ranks want {list(map(sorted, wanted[:8]))}. Wrap the same optimizers, "
            "in the same order, on every rank."
        )
    return [(live[number], [each[number] for each in by_rank]) for number in sorted(common)]


def _settle_weighting(member: Member, reports: list[_Report]) -> bool:
    """Gives all ranks one weighting, if any has made weighted passes."""
    member.unit.wanted = member.unit.agreed = max(report.unit for report in reports)
    weightings = [report.weighting for report in reports if report.weighting]
    if not weightings:
        return False
    if len({each.source for each in weightings}) > 1 or any(r.is_unweighted for r in reports):
        member.fault = MIXED
        raise DistoptError(MIXED)
    member.keeps_scale = all(report.keeps_scale for report in reports)
    member.adopt(min(weightings, key=lambda weighting: weighting.multiplier))
    return True
