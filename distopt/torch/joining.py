"""What `join()` means for wrapped optimizers: the ranks that have stopped early catch up."""

import gc
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from distopt.base.errors import DistoptError
from distopt.collectives import joining
from distopt.collectives.objects import allgather_object, broadcast_object
from distopt.torch.compiling import untraced
from distopt.torch.followers import broadcast_followers
from distopt.torch.gradients import bucketed
from distopt.torch.gradients.numbering import count_in
from distopt.torch.gradients.weighting import Unit
from distopt.torch.pipeline import Pipeline, all_pipelines
from distopt.torch.unscale import Scaler
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, group_of, registered

_exchanges_at_join: weakref.WeakKeyDictionary[Pipeline, int] = weakref.WeakKeyDictionary()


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
    if _find(lambda each: each.options.shard and _is_in(each, groups)):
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
    for number in bucketed.count_unfinished(group):
        bucketed.wait_for(process_set, number)
    own = {
        number: _progress_of(optimizer._distopt)
        for number, optimizer in _optimizers_in(group).items()
    }
    latest = broadcast_object(own, root_rank, "join", process_set)
    # A copy gets its number at its first exchange, which this rank may have missed.
    for pipeline in _find(lambda each: _is_unused_copy_in(each, process_set)):
        if count_in(group) <= max(latest, default=-1):
            pipeline.exchange.number()
    optimizers = _optimizers_in(group)
    own_counts = {number: _end_stretch(each._distopt) for number, each in optimizers.items()}
    by_rank = allgather_object(own_counts, "join", process_set)
    behind = []
    for number, optimizer in optimizers.items():
        counts = {each.get(number) for each in by_rank}
        if None not in counts and len(counts) > 1:
            _take_over(optimizer._distopt, latest[number], root_rank)
            behind.append(optimizer)
    if behind:
        broadcast_followers(behind, root_rank, process_set)


def _optimizers_in(group: Group) -> dict[int, Any]:
    """By number. A pipeline does not keep its optimizer from the collector, so this has to."""
    found = {p.exchange.number.within(group): p.parameters.optimizer() for p in all_pipelines()}
    numbers = sorted(n for n, optimizer in found.items() if n is not None and optimizer is not None)
    return {number: found[number] for number in numbers}


def _is_in(pipeline: Pipeline, groups: list[Group]) -> bool:
    return any(pipeline.exchange.number.within(group) is not None for group in groups)


def _is_unused_copy_in(pipeline: Pipeline, process_set: ProcessSet) -> bool:
    exchange = pipeline.exchange
    return exchange.number.is_unused_copy and exchange.rule.process_set is process_set


def _progress_of(pipeline: Pipeline) -> _Progress:
    return _Progress(pipeline.window.updates, pipeline.unscale.scaler, pipeline.window.unit)


def _end_stretch(pipeline: Pipeline) -> tuple[int, int]:
    """Returns its updates, and its exchanges since the last join, which count skipped steps too."""
    exchange = pipeline.exchange
    exchange.overlap.forget_buckets()
    before, _exchanges_at_join[pipeline] = _exchanges_at_join.get(pipeline, 0), exchange.count
    return pipeline.window.updates, exchange.count - before


def _take_over(pipeline: Pipeline, progress: _Progress, root_rank: int) -> None:
    pipeline.replica.sync(root_rank)
    pipeline.window.updates, pipeline.unscale.scaler, pipeline.window.unit = progress


def _find(test: Callable[[Pipeline], bool]) -> list[Pipeline]:
    """An optimizer that the script has dropped does not count."""
    if any(map(test, all_pipelines())):
        gc.collect()
    return list(filter(test, all_pipelines()))


joining.before_join(_refuse_shards)
joining.after_join(_catch_up)
