"""A store in an actor of Ray's."""

import time
from collections import defaultdict
from typing import Any

import ray

from distopt.world.store import Store


class _Rounds:
    def __init__(self, size: int) -> None:
        self._size, self._offers = size, defaultdict[int, dict[int, Any]](dict)

    def offer(self, round: int, rank: int, value: Any) -> list[Any] | None:
        (offers := self._offers[round])[rank] = value
        return [offers[r] for r in range(self._size)] if len(offers) == self._size else None


def make_actor(size: int) -> Any:
    """It lives for as long as its handle."""
    return ray.remote(num_cpus=0)(_Rounds).options(scheduling_strategy="DEFAULT").remote(size)


class RayStore(Store):
    def __init__(self, actor: Any, rank: int) -> None:
        self._actor, self._rank, self._round, self._own = actor, rank, 0, None

    @staticmethod
    def of_ray_train(rank: int, size: int) -> "RayStore":
        from ray.train.collective import broadcast_from_rank_zero

        return RayStore(broadcast_from_rank_zero(None if rank else make_actor(size)), rank)

    def offer(self, own: Any) -> None:
        self._round, self._own = self._round + 1, own

    def collect(self, seconds: float) -> list[Any] | None:
        values: Any = ray.get(self._actor.offer.remote(self._round, self._rank, self._own))
        if values is None:
            time.sleep(min(seconds, 0.02))
        return values  # type: ignore[no-any-return]
