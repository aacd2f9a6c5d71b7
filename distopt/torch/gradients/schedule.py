"""Which optimizer exchanges which parameters, and when.

A backward pass can reach other optimizers on one rank than on the next, as with a head for each
task. Ranks therefore state which optimizers are due. If they differ, all exchange the union, in the
order in which the optimizers were wrapped.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Mapping
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.collectives.arguments import check_name
from distopt.collectives.objects import allgather_object
from distopt.errors import DistoptError
from distopt.torch.gradients.exchange import Rule
from distopt.torch.gradients.snapshot import Identities
from distopt.torch.gradients.weights import Unit, Weighting, run_pass
from distopt.torch.gradients.window import MIXED, State, Window
from distopt.torch.holders import holders_of
from distopt.world.group import Group
from distopt.world.lifecycle import is_initialized
from distopt.world.process_sets import group_of

# Ranks may have had different pasts before an `init()`, so each world counts from zero.
_counters: weakref.WeakKeyDictionary[Group, Iterator[int]] = weakref.WeakKeyDictionary()
_live: list[weakref.ref[Member]] = []  # oldest first
# During `Member.backward`: the pass's weighting, and the windows that it has reached.
_weighted_pass: tuple[Weighting, list[Member]] | None = None


class Member(Window):
    """An optimizer's window, among those of the process's other wrapped optimizers.

    A parameter that several optimizers hold is exchanged once, by the newest.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        names: dict[int, str],
        rule: Rule,
        passes_per_step: int,
        is_copy: bool,
    ) -> None:
        super().__init__(rule, passes_per_step, _on_pass_end)
        self._optimizer = weakref.ref(optimizer)
        self.names = names
        self.unit = Unit()
        self.numbers: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()
        # One rank alone may copy or unpickle an optimizer, which must not shift later numbers.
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

    def number(self) -> int:
        """What the optimizer is known by to the other ranks."""
        group = group_of(self.rule.process_set)
        if group not in self.numbers:
            self.numbers[group] = next(_counters.setdefault(group, itertools.count()))
        return self.numbers[group]

    def source_of_passes(self) -> Optimizer | None:
        """The optimizer whose `backward` has made the gradients."""
        group, source = group_of(self.rule.process_set), self.weighting and self.weighting.source
        found = (each._optimizer() for each in _members() if each.numbers.get(group, -1) == source)
        return next(found, None)

    def refresh(self) -> None:
        """Follows changes to the optimizer's parameter groups, however they were made."""
        if (optimizer := self._optimizer()) is None:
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
        members, source = _members(), self.number()
        for member in members:
            member.refresh()
            if member is not self:
                member.announce_passes()
                member.notice_clearing()
        self.before_pass()
        is_alone = group_of(self.rule.process_set).place.size == 1
        may_shrink = self.weighting is None and (bool(scale) or self._has_float16)
        unit = self.unit.for_pass(loss, weight, is_alone, may_shrink)
        weighting = Weighting(source, (scale or 1) / unit, scale)
        if refusal := self.conflict_with(weighting) or self.refuse_extra_pass():
            raise DistoptError(refusal)
        for member in members:
            if self.weighting is None and member.weighting is None:
                member.weight_by_source.pop(source, None)
        self.adopt(weighting)
        _weighted_pass = weighting, (reached := [self])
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
        elif self not in _weighted_pass[1]:
            weighting, reached = _weighted_pass
            super().before_pass()
            self.adopt(weighting)
            reached.append(self)

    def on_first_gradient(self) -> None:
        if _weighted_pass is None:
            super().on_first_gradient()

    def synchronize(self, in_step: bool) -> None:
        """Makes the gradients of all the optimizer's parameters the same on every rank."""
        self.refresh()
        members = [self]
        for owner, exchanges_seen in self._borrowed.items():
            if owner.rule != self.rule:
                raise DistoptError(
                    "This optimizer shares parameters with one that was wrapped later, with "
                    "another op, compression or predivide factor, but a parameter has only one "
                    "gradient. Wrap both alike, or delete the one that is no longer used."
                )
            # The owner may have stepped already, with gradients that this optimizer has yet to use.
            is_new = owner.state is not State.FRESH or owner.exchanges == exchanges_seen
            if is_new or (owner._used and owner._used.replaced(owner.gradients())):
                members.append(owner)
        _exchange(members, in_step)

    def end_update(self) -> None:
        super().end_update()
        if any(self in member._borrowed for member in _members()):
            self._used = Identities(self.gradients())
        for owner in self._borrowed:
            self._borrowed[owner] = owner.exchanges

    def take(self, owners: Mapping[int, Member], force: bool) -> None:
        """Keeps the parameters that are this member's to exchange."""
        labels = {id(p): self._label(p, i) for i, p in reversed(list(enumerate(self._held)))}
        own = list({id(p): p for p in self._held if owners[id(p)] is self}.values())
        if force or list(map(id, own)) != list(map(id, self.params)):
            self._used = None
            self.set_params(own, [labels[id(param)] for param in own])
        others = {owners[key] for key in self._held_ids} - {self}
        self._borrowed = weakref.WeakKeyDictionary(
            {owner: self._borrowed.get(owner, owner.exchanges) for owner in others}
        )

    def _label(self, param: Tensor, position: int) -> str:
        return check_name(self.names.get(id(param), f"parameter {position}"))


def _members() -> list[Member]:
    return [member for reference in _live if (member := reference()) is not None]


def _forget(reference: weakref.ref[Member]) -> None:
    _live.remove(reference)
    _assign_parameters(changed=None)


def _assign_parameters(changed: Member | None) -> None:
    members = _members()
    owners = {key: member for member in members for key in member._held_ids}
    for member in members:
        member.take(owners, force=member is changed)


def _on_pass_end(touched: list[Member]) -> None:
    if _weighted_pass:
        return
    for member in touched:
        member.refresh()
    due = [member for member in _members() if member in touched and member.end_pass()]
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
    due = {}
    for member in sorted(members, key=Member.number):
        if exchange := member.prepare_exchange(f"optimizer {member.number()}", in_step, False):
            due[member] = exchange
    if not due:
        return
    plan = [(m.number(), m.weighting, m.unit.wanted, m.keeps_scale) for m in due]
    first = next(iter(due))
    if len(due) == 1 and first.state is not State.REDUCED:
        due[first].route = first.route
    if due[first].try_directly(f", of {plan}"):
        for member, exchange in due.items():
            if member is not first and not exchange.try_directly():
                exchange.run_carefully()
            member.unit.agreed = member.unit.wanted
            member.finish_exchange(exchange, in_step)
        return
    for member, reports in _due_anywhere(list(due)):
        is_weighted = _settle_weighting(member, reports)
        required = None if is_weighted else due.get(member)
        required = required or member.prepare_exchange(
            f"optimizer {member.number()}", in_step, True
        )
        assert required
        required.run_carefully()
        member.finish_exchange(required, in_step)


def _due_anywhere(due: list[Member]) -> list[tuple[Member, list[_Report]]]:
    group = group_of(due[0].rule.process_set)
    live = {member.numbers[group]: member for member in _members() if group in member.numbers}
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
    by_rank = allgather_object(own, "gradients", due[0].rule.process_set)
    wanted = [{number for number, report in each.items() if report.is_due} for each in by_rank]
    # An optimizer that the script has dropped may outlive its twins, until the collector runs.
    common = set.union(*wanted).intersection(*by_rank)
    if not common:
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
