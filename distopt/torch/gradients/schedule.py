"""Agrees with the other ranks on which optimizers exchange now, and has them do it.

A backward pass can reach other optimizers on one rank than on the next, as with a head for each
task. Ranks therefore state which optimizers are due. If they differ, all exchange the union, in the
order in which the optimizers were wrapped.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from distopt.errors import DistoptError
from distopt.torch.gradients import flight
from distopt.torch.gradients.exchange import Exchange
from distopt.torch.gradients.roster import numbered_in
from distopt.torch.gradients.weights import Weighting
from distopt.torch.gradients.window import MIXED, State
from distopt.world.group import Group

if TYPE_CHECKING:
    from distopt.torch.gradients.member import Member


class _Report(NamedTuple):
    """What a rank tells the others of one of its optimizers."""

    is_due: bool
    weighting: Weighting | None
    is_unweighted: bool
    unit: float
    keeps_scale: bool


def exchange_due(members: list[Member], in_step: bool) -> None:
    """A process set at a time, in an order that all ranks have in common."""
    by_set: dict[tuple[int, bool], dict[Member, Exchange]] = {}
    for member in sorted(members, key=lambda each: each.number()):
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
    plan += "".join(member.rider for member in due)
    first = next(iter(due))
    if len(due) == 1 and first.state is not State.REDUCED:
        due[first].route = first.route
    if not first.rule.is_alone and _has_orphans(group := first.rule.group):
        plan += f", once rank {group.place.rank} is rid of the buckets of a dropped optimizer"
    if due[first].try_directly(plan):
        for member, exchange in due.items():
            if member is not first:
                exchange.run()
            member.unit.agreed, member.rider_has_arrived = member.unit.wanted, True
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
    gathered = rule.ranks.gather_objects(
        (own, flight.count_unfinished(rule.group)), "which are due"
    )
    by_rank, sent = zip(*gathered.values(), strict=True)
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
