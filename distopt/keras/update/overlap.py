"""Cuts the exchange into buckets, so that a graph can send one while it computes the next."""

import math
from collections.abc import Sequence

from distopt.collectives.arguments import Adasum
from distopt.keras.settings import Settings
from distopt.keras.update.gradients import Gradient
from distopt.keras.update.ranks import Ranks
from distopt.training.buckets import bucket_bytes_for, fill
from distopt.world.process_sets import group_of
from distopt.world.settings import read_settings

_BYTES = 4  # of a value, as a rule


class Overlap:
    """Ranks trace by themselves, so the buckets follow from the variables and settings alone."""

    def __init__(self, ranks: Ranks, settings: Settings) -> None:
        job = read_settings()
        is_possible = ranks.framework.can_overlap and settings.op is not Adasum
        self._setting, self._threshold = is_possible and job.overlap, job.fusion_threshold
        self._process_set = ranks.process_set

    def buckets(self, gradients: Sequence[Gradient]) -> list[list[int]]:
        """Indices into `gradients`. A backward pass is likely to make the last ones first."""
        indices = list(range(len(gradients)))
        is_on = group_of(self._process_set).spans_hosts if self._setting is None else self._setting
        if not (is_on and gradients):
            return [indices]
        sizes = [_BYTES * math.prod(each.variable.shape) for each in reversed(gradients)]
        limit = bucket_bytes_for(sum(sizes)) if self._threshold is None else self._threshold
        return [[indices[~i] for i in each] for each in fill(((0, size) for size in sizes), limit)]
