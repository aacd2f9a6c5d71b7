"""Agrees with the other ranks on which optimizers exchange now, and has them do it.

A backward pass can reach other optimizers on one rank than on the next, as with a head for each
task. Ranks therefore state which optimizers are due. If they differ, all exchange the union, in the
order in which the optimizers were wrapped.
"""

from typing import NamedTuple

from distopt.base.errors import DistoptError
from distopt.torch.gradients import bucketed
from distopt.torch.gradients.allreduce import Allreduce
from distopt.torch.gradients.exchange import Exchange, numbered_in
from distopt.torch.gradients.weighting import Weighting
from distopt.torch.gradients.window import MIXED, State
from distopt.world.group import Group


class _Report(NamedTuple):
    """What a rank tells the others of one of its optimizers."""

    is_due: bool
    weighting: Weighting | None
    is_unweighted: bool
    unit: float
    keeps_scale: bool


def run_exchanges(exchanges: list[Exchange], in_step: bool) -> None:
    """A process set at a time, in an order that all ranks have in common."""
    by_set: dict[tuple[int, bool], dict[Exchange, Allreduce]] = {}
    for exchange in sorted(exchanges, key=lambda each: each.number()):
        if allreduce := exchange.prepare(in_step, is_required=False):
            key = exchange.rule.process_set.process_set_id or 0, exchange.rule.is_alone
            by_set.setdefault(key, {})[exchange] = allreduce
    for due in by_set.values():
        for allreduce in due.values():
            allreduce.start()
    for key in sorted(by_set):
        _run_in_set(by_set[key], in_step)


def _run_in_set(due: dict[Exchange, Allreduce], in_step: bool) -> None:
    plans = [
        (e.number(), e.window.weighting, e.window.unit.wanted, e.demand.keeps_scale) for e in due
    ]
    plan = f", of {plans}{''.join(each.demand.condition for each in due)}"
    first = next(iter(due))
    if len(due) == 1 and first.window.state is not State.REDUCED:
        due[first].route = first.demand.route
    if not first.rule.is_alone and _has_orphans(group := first.rule.group):
        plan += f", once rank {group.place.rank} is rid of the buckets of a dropped optimizer"
    if due[first].try_directly(plan):
        for exchange, allreduce in due.items():
            if exchange is not first:
                allreduce.run()
            exchange.window.unit.agreed = exchange.window.unit.wanted
            exchange.finish(allreduce, in_step, met_condition=True)
        return
    for exchange, reports in _due_anywhere(list(due)):
        is_weighted = _settle_weighting(exchange, reports)
        required = None if is_weighted else due.get(exchange)
        required = required or exchange.prepare(in_step, is_required=True)
        assert required
        required.run_carefully()
        exchange.finish(required, in_step, met_condition=False)


def _has_orphans(group: Group) -> bool:
    unfinished = bucketed.count_unfinished(group)
    return bool(unfinished and unfinished.keys() - numbered_in(group).keys())


def _due_anywhere(due: list[Exchange]) -> list[tuple[Exchange, list[_Report]]]:
    rule = due[0].rule
    live = numbered_in(rule.group)
    own = {number: _report(exchange, exchange in due) for number, exchange in live.items()}
    unfinished = bucketed.count_unfinished(rule.group)
    gathered = rule.ranks.gather_objects((own, unfinished), "which are due")
    by_rank, sent = zip(*gathered.values(), strict=True)
    # An optimizer that the script has dropped may outlive its twins, until the collector runs.
    everywhere = set(own).intersection(*by_rank)
    for number in sorted(set().union(*sent) - everywhere):
        bucketed.write_off(rule, number, max(counts.get(number, 0) for counts in sent))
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


def _report(exchange: Exchange, is_due: bool) -> _Report:
    window = exchange.window
    return _Report(
        is_due,
        window.weighting if window.state is State.LOCAL else None,
        window.has_plain_passes or window.state is State.REDUCED,
        window.unit.wanted,
        exchange.demand.keeps_scale,
    )


def _settle_weighting(exchange: Exchange, reports: list[_Report]) -> bool:
    """Gives all ranks one weighting, if any has made weighted passes."""
    window = exchange.window
    window.unit.wanted = window.unit.agreed = max(report.unit for report in reports)
    weightings = [report.weighting for report in reports if report.weighting]
    if not weightings:
        return False
    if len({each.source for each in weightings}) > 1 or any(r.is_unweighted for r in reports):
        window.fault = MIXED
        raise DistoptError(MIXED)
    exchange.demand = exchange.demand._replace(keeps_scale=all(r.keeps_scale for r in reports))
    window.adopt(min(weightings, key=lambda weighting: weighting.multiplier))
    return True
