"""What `join()` means for wrapped optimizers: the ranks that have stopped early catch up."""

import gc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from distopt.collectives import joining
from distopt.collectives.objects import allgather_object, broadcast_object
from distopt.errors import DistoptError
from distopt.torch.compiling import untraced
from distopt.torch.followers import broadcast_followers
from distopt.torch.gradients import flight
from distopt.torch.gradients.member import Member
from distopt.torch.gradients.roster import count_numbered, live_members, numbered_in
from distopt.torch.gradients.weights import Unit
from distopt.torch.scaler import Scaler
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, group_of, registered


@untraced
def join(device: int = -1) -> int:
    """Says that this rank has run out of data, and returns once all have: the last to do so.

    Until then, optimizers on the other ranks average over those that are active. When it returns,
    every rank has the last one's model, optimizer state, schedulers and attached objects.

    >>> for batch in this_ranks_batches:
    ...     train_on(batch)
    >>> join()
    """
    return joining.join(device)


class _Progress(NamedTuple):
    updates: int
    scaler: Scaler
    unit: Unit


def _refuse_shards() -> None:
    sets = [each for each in registered().values() if each.included() and each.size() > 1]
    groups = list(map(group_of, sets))
    if _find(lambda m: m.waits_for_step and any(g in m.numbers for g in groups)):
        raise DistoptError(
            "join() cannot be used with shard=True, as every rank updates a part of the parameters "
            "in every step. Give all ranks the same number of steps, with weight=0 for those that "
            "have no data, or wrap with shard=False."
        )


def _catch_up(last: Mapping[ProcessSet, int]) -> None:
    for process_set in sorted(last, key=lambda each: each.ranks):
        if process_set.size() > 1:
            _catch_up_in(process_set, last[process_set])


def _catch_up_in(process_set: ProcessSet, root_rank: int) -> None:
    group = group_of(process_set)
    for number in flight.count_unfinished(group):
        flight.wait_for(process_set, number)
    own = {number: _progress_of(optimizer) for number, optimizer in _optimizers_in(group).items()}
    latest = broadcast_object(own, root_rank, "join", process_set)
    # A copy gets its number at its first exchange, which this rank may have missed.
    for member in _find(lambda m: m.is_unused_copy and m.rule.process_set is process_set):
        if count_numbered(group) <= max(latest, default=-1):
            member.number()
    optimizers = _optimizers_in(group)
    own_counts = {number: _end_stretch(each._distopt.window) for number, each in optimizers.items()}
    by_rank = allgather_object(own_counts, "join", process_set)
    behind = []
    for number, optimizer in optimizers.items():
        counts = {each.get(number) for each in by_rank}
        if None not in counts and len(counts) > 1:
            _take_over(optimizer, latest[number], root_rank)
            behind.append(optimizer)
    if behind:
        broadcast_followers(behind, root_rank, process_set)


def _optimizers_in(group: Group) -> dict[int, Any]:
    """By number. A member does not keep its optimizer from the collector, so this has to."""
    found = [(number, member.optimizer()) for number, member in sorted(numbered_in(group).items())]
    return {number: optimizer for number, optimizer in found if optimizer is not None}


def _progress_of(optimizer: Any) -> _Progress:
    update = optimizer._distopt
    return _Progress(update.window.updates, update.scaler, update.window.unit)


def _end_stretch(member: Member) -> tuple[int, int]:
    """Returns its updates, and its exchanges since the last join, which count skipped steps too."""
    member.overlap.forget_buckets()
    before, member.exchanges_at_join = member.exchanges_at_join, member.exchanges
    return member.updates, member.exchanges - before


def _take_over(optimizer: Any, progress: _Progress, root_rank: int) -> None:
    member: Member = optimizer._distopt.window
    member.replica.sync(root_rank)
    member.updates, optimizer._distopt.scaler, member.unit = progress


def _find(test: Callable[[Member], bool]) -> list[Member]:
    """An optimizer that the script has dropped does not count."""
    if any(map(test, live_members())):
        gc.collect()
    return list(filter(test, live_members()))


joining.before_join(_refuse_shards)
joining.after_join(_catch_up)
