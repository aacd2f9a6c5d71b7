"""A wrapped optimizer's part in `join()`."""

import gc
import weakref
from collections.abc import Mapping
from typing import Any

from torch.nn.parameter import is_lazy

from distopt.base.errors import DistoptError
from distopt.collectives import joining
from distopt.collectives.objects import broadcast_object
from distopt.torch.compiling import untraced
from distopt.torch.gradients import bucketed
from distopt.torch.pipeline import Pipeline
from distopt.training.catch_up import Learner
from distopt.training.merging import keeping_residuals
from distopt.world.process_sets import ProcessSet, group_of

_learners: weakref.WeakKeyDictionary[Pipeline, Learner] = weakref.WeakKeyDictionary()


@untraced
def join(device: int = -1) -> int:
    """Says that this rank has run out of data, and returns once all have: the last to do so.

    Until then, optimizers on the other ranks average over those that are active. When it returns,
    every rank has the last one's model, optimizer state and attached objects.

    >>> for batch in this_ranks_batches:
    ...     train_on(batch)
    >>> join()
    """
    return joining.join(device)


def take_part(optimizer: Any) -> None:
    """For as long as the optimizer lives."""
    _learners[optimizer._distopt] = _Optimizer(optimizer)


class _Optimizer(Learner):
    def __init__(self, optimizer: Any) -> None:
        exchange = optimizer._distopt.exchange
        super().__init__(exchange.rule.process_set, exchange.number)
        self._optimizer, self._is_sharded = weakref.ref(optimizer), optimizer._distopt.options.shard
        self._exchanges_at_join = 0

    def owner(self) -> Any:
        return self._optimizer()

    def outline(self) -> list[Any]:
        parameters = self.owner()._distopt.parameters
        local = set(map(id, parameters.local))
        shapes = [tuple(p.size()) for p in parameters.held if not (id(p) in local or is_lazy(p))]
        return [type(self.owner()).__name__, *shapes]

    def progress(self) -> tuple[int, int]:
        """Exchanges count skipped steps too."""
        pipeline = self.owner()._distopt
        return pipeline.window.updates, pipeline.exchange.count - self._exchanges_at_join

    def before_join(self) -> None:
        if (optimizer := self.owner()) is not None and optimizer._distopt.options.local_steps:
            optimizer.merge()  # which raises unless all have made the same number of updates
        del optimizer
        if not self._is_sharded or self.process_set.size() == 1:
            return
        gc.collect()  # an optimizer that the script has dropped does not count
        if self.owner() is not None:
            raise DistoptError(
                "join() cannot be used with shard=True, as every rank updates a part of the "
                "parameters in every step. Give all ranks the same number of steps, with weight=0 "
                "for those that have no data, or wrap with shard=False."
            )

    def broadcast(self, root_rank: int) -> None:
        pipeline = self.owner()._distopt
        window, unscale = pipeline.window, pipeline.unscale
        with keeping_residuals(pipeline.update.memory):
            pipeline.replica.sync(root_rank)
        own = window.updates, window.unit, unscale.scaler
        latest = broadcast_object(own, root_rank, "join", self.process_set)
        window.updates, window.unit, unscale.scaler = latest

    def after_join(self, is_paired: bool) -> None:
        exchange = self.owner()._distopt.exchange
        exchange.overlap.forget_buckets()
        self._exchanges_at_join = exchange.count


def _collect_buckets(last: Mapping[ProcessSet, int]) -> None:
    for process_set in last:
        for number in bucketed.count_unfinished(group_of(process_set)):
            bucketed.wait_for(process_set, number)


joining.after_join(_collect_buckets)
