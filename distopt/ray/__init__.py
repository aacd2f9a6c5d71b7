"""Runs a function on ranks that are actors of a Ray cluster. It needs the `ray` extra."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from distopt.launching import tasks
from distopt.ray.elastic import ElasticRanks
from distopt.ray.ranks import Ranks
from distopt.world.elastic.bounds import Bounds

__all__ = ["launch"]

Result = TypeVar("Result")


def launch(
    function: Callable[..., Result],
    np: int = 2,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    cpus_per_rank: float = 1,
    gpus_per_rank: float = 0,
    start_timeout: float = 600,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Result]:
    """`distopt.launch`, on the Ray cluster that `ray.init` has chosen.

    The ranks get a placement group, on as few nodes as will hold them. If the cluster has not made
    room within `start_timeout` seconds, this raises.

    With `min_np` or `max_np` the job is elastic. Ray then places each rank wherever and whenever
    it has room, and `start_timeout` is also how long the job waits below `min_np`.
    """
    call, resources = tasks.pack_call(function, args, kwargs), (cpus_per_rank, gpus_per_rank)
    if min_np is not None or max_np is not None:
        return ElasticRanks(Bounds.checked(np, min_np, max_np, start_timeout), *resources).run(call)
    with contextlib.closing(Ranks(np, *resources, start_timeout)) as ranks:
        return ranks.results(ranks.start(call, is_last=True))
