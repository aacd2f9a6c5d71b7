"""Evaluation in which each sample counts once."""

import math
from collections.abc import Mapping, Sized
from typing import Any

from distopt.base.checks import check_integer, check_real
from distopt.collectives.objects import allgather_object
from distopt.training.batches.plan import share
from distopt.training.batches.sampler import length_of
from distopt.world import queries


def evaluation_split(
    dataset: Sized | int, *, rank: int | None = None, world_size: int | None = None
) -> range:
    """This rank's indices into a data set, or into one of that length. None is repeated.

    The ranks' runs are consecutive, so `allgather` puts results back in order. They differ in
    length by one at most, and can be empty. A `DataLoader` takes one as its `sampler`.

    >>> evaluation_split(10, rank=1, world_size=3)
    range(4, 7)
    """
    if (rank is None) != (world_size is None):
        raise ValueError("Pass both rank and world_size, or neither.")
    if rank is None:
        rank, world_size = queries.rank(), queries.size()
    world_size = check_integer("world_size", world_size, 1)
    return share(length_of(dataset), world_size, check_integer("rank", rank, 0, world_size - 1))


class WeightedMean:
    """Means of metrics over batches and ranks of different sizes.

    >>> mean = WeightedMean()
    >>> mean.add({"accuracy": 1.0}, weight=3)
    >>> mean.add({"accuracy": 0.0}, weight=1)
    >>> mean.compute()
    {'accuracy': 0.75}
    """

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}

    def add(self, metrics: Mapping[str, Any], weight: Any) -> None:
        """Counts metrics that are means over `weight` items. It does not communicate.

        They are numbers, or any framework's scalars. With a weight of 0 even a NaN is ignored.
        """
        if not isinstance(metrics, Mapping):
            raise TypeError(
                f"metrics must be a dict such as {{'loss': loss}}, not {type(metrics).__name__}."
            )
        weight = _to_float("weight", weight)
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight must be zero or more, and finite, not {weight}.")
        values = {name: _to_float(f"The metric {name!r}", value) for name, value in metrics.items()}
        for name, value in values.items():
            _add_to(self._sums, name, value * weight if weight else 0.0, weight)

    def compute(self) -> dict[str, float]:
        """Each metric's mean over all ranks, or NaN if its weights add up to 0.

        All ranks call this, even those that added nothing, and get the same numbers.
        """
        sums: dict[str, tuple[float, float]] = {}
        for ranks_sums in allgather_object(self._sums, "weighted mean"):
            for name, (total, weight) in ranks_sums.items():
                _add_to(sums, name, total, weight)
        return {name: total / count if count else math.nan for name, (total, count) in sums.items()}


def _add_to(sums: dict[str, tuple[float, float]], name: str, total: float, weight: float) -> None:
    total_before, weight_before = sums.get(name, (0.0, 0.0))
    sums[name] = total_before + total, weight_before + weight


def _to_float(label: str, value: Any) -> float:
    # float() of a tensor that needs a gradient warns.
    return check_real(label, value.detach() if hasattr(value, "detach") else value)
