"""Which optimizer exchanges which parameters, and when.

A backward pass can reach other optimizers on one rank than on the next, as with a head for each
task. Ranks therefore state which optimizers are due. If they differ, all exchange the union, in the
order in which the optimizers were wrapped.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.collectives.arguments import check_name
from distopt.collectives.objects import allgather_object
from distopt.errors import DistoptError
from distopt.torch.gradients.exchange import Rule
from distopt.torch.gradients.window import State, Window
from distopt.world.group import Group
from distopt.world.lifecycle import is_initialized
from distopt.world.process_sets import group_of

# Ranks may have had different pasts before an `init()`, so each world counts from zero.
_counters: weakref.WeakKeyDictionary[Group, Iterator[int]] = weakref.WeakKeyDictionary()
_live: list[weakref.ref[Member]] = []  # oldest first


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
        self.numbers: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()
        # One rank alone may copy or unpickle an optimizer, which must not shift later numbers.
        if not is_copy:
            self.number()
        self._held: list[Tensor] = []
        self._held_ids: list[int] = []
        self._has_lazy = False
        self._borrowed: weakref.WeakKeyDictionary[Member, int] = weakref.WeakKeyDictionary()
        _live.append(weakref.ref(self, _forget))
        self.refresh()

    def number(self) -> int:
        """What the optimizer is known by to the other ranks."""
        group = group_of(self.rule.process_set)
        if group not in self.numbers:
            self.numbers[group] = next(_counters.setdefault(group, itertools.count()))
        return self.numbers[group]

    def refresh(self) -> None:
        """Follows changes to the optimizer's parameter groups, however they were made."""
        if (optimizer := self._optimizer()) is None:
            return
        held = [param for group in optimizer.param_groups for param in group["params"]]
        held_ids = list(map(id, held))
        if held_ids != self._held_ids or self._has_lazy:
            self._held, self._held_ids = held, held_ids
            self._has_lazy = any(map(torch.nn.parameter.is_lazy, held))
            _assign_parameters(changed=self)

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
            if owner.state is not State.FRESH or owner.exchanges == exchanges_seen:
                members.append(owner)
        _exchange(members, in_step)

    def end_update(self) -> None:
        super().end_update()
        for owner in self._borrowed:
            self._borrowed[owner] = owner.exchanges

    def take(self, owners: Mapping[int, Member], force: bool) -> None:
        """Keeps the parameters that are this member's to exchange."""
        labels = {id(p): self._label(p, i) for i, p in reversed(list(enumerate(self._held)))}
        own = list({id(p): p for p in self._held if owners[id(p)] is self}.values())
        if force or list(map(id, own)) != list(map(id, self.params)):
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
    for member in touched:
        member.refresh()
    due = [member for member in _members() if member in touched and member.end_pass()]
    if is_initialized():
        _exchange(due, in_step=False)


def _exchange(members: list[Member], in_step: bool) -> None:
    due = {}
    for member in sorted(members, key=Member.number):
        if exchange := member.prepare_exchange(f"optimizer {member.number()}", in_step, False):
            due[member] = exchange
    if not due:
        return
    first, exchange = next(iter(due.items()))
    if exchange.try_directly(plan=f", of {[member.number() for member in due]}"):
        first.finish_exchange(due.pop(first), in_step)
        for member, exchange in due.items():
            if not exchange.try_directly():
                exchange.run_carefully()
            member.finish_exchange(exchange, in_step)
        return
    for member in _due_anywhere(list(due)):
        required = due.get(member) or member.prepare_exchange(
            f"optimizer {member.number()}", in_step, True
        )
        assert required
        required.run_carefully()
        member.finish_exchange(required, in_step)


def _due_anywhere(due: list[Member]) -> list[Member]:
    group = group_of(due[0].rule.process_set)
    live = {member.numbers[group]: member for member in _members() if group in member.numbers}
    reports = allgather_object(
        ({member.number() for member in due}, set(live)), "gradients", due[0].rule.process_set
    )
    wanted = set.union(*(numbers for numbers, _ in reports))
    # An optimizer that the script has dropped may outlive its twins, until the collector runs.
    common = wanted.intersection(*(numbers for _, numbers in reports))
    if not common:
        raise DistoptError(
            "Ranks are training with different optimizers: counting from the first that was "
            f"wrapped, the ranks want {[sorted(numbers) for numbers, _ in reports[:8]]}. Wrap the "
            "same optimizers, in the same order, on every rank."
        )
    return [live[number] for number in sorted(common)]
