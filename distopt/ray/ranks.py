"""A job of fixed ranks, in a placement group."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distopt.base.checks import check_integer
from distopt.base.errors import DistoptError
from distopt.ray.actors import Maker, failure_of
from distopt.world.membership import MOST_RANKS
from distopt.world.settings import read_settings
from distopt.world.stores import ray_store


class Ranks:
    """Actors that make one job. They last for any number of calls, until one of those fails."""

    def __init__(
        self,
        size: int,
        cpus: float,
        gpus: float,
        start_timeout: float,
        variables: Mapping[str, str] | None = None,
        hosts: int | None = None,
    ) -> None:
        """With `hosts`, that many nodes get equally many ranks."""
        check_integer("np", size, 1, MOST_RANKS)
        maker = Maker(cpus, gpus, variables)
        self._grace_seconds = read_settings(maker.variables).grace_seconds
        each = size // (hosts or size)
        bundle = {"CPU": cpus * each, "GPU": gpus * each}
        self._actors: list[Any] = []
        self._group = ray.util.placement_group(
            [bundle] * (hosts or size), "STRICT_SPREAD" if hosts else "PACK"
        )
        with contextlib.ExitStack() as undoing:
            undoing.callback(self.close)
            if not self._group.wait(start_timeout):
                raise DistoptError(
                    f"Ray has not found room for {size} ranks, each with {cpus:g} CPUs and "
                    f"{gpus:g} GPUs, in {start_timeout:g} s. The cluster has "
                    f"{ray.available_resources()}. Ask for less, or wait longer."
                )
            for index in range(size):
                place = PlacementGroupSchedulingStrategy(self._group, index // each)
                self._actors.append(maker.make(scheduling_strategy=place))
            nodes = dict(
                zip(self._actors, ray.get([a.node.remote() for a in self._actors]), strict=True)
            )
            self._actors.sort(key=nodes.__getitem__)  # so that a host's ranks are consecutive
            self._store = ray_store.make_actor(size)
            places = enumerate(self._actors)
            ray.get([a.become.remote(rank, size, self._store) for rank, a in places])
            undoing.pop_all()

    def share_gpus(self) -> None:
        """For ranks with one GPU each, which is then number `local_rank()` and not 0."""
        nodes = ray.get([actor.node.remote() for actor in self._actors])
        gpus = ray.get([actor.gpu.remote() for actor in self._actors])
        for actor, own in zip(self._actors, nodes, strict=True):
            actor.see.remote([gpu for gpu, node in zip(gpus, nodes, strict=True) if node == own])

    def start(self, call: str, only_first: bool = False, is_last: bool = False) -> list[Any]:
        stored, actors = ray.put(call), self._actors[: 1 if only_first else None]
        return [actor.run.remote(stored, is_last) for actor in actors]

    def results(self, references: Sequence[Any]) -> list[Any]:
        """After a failure the others get their grace, and the first cause is raised."""
        pending, end = list(references), math.inf
        results, errors = dict[int, Any](), list[tuple[bool, BaseException]]()
        while pending and time.monotonic() < end:
            done, pending = ray.wait(pending, timeout=0.2)
            for rank in map(references.index, done):
                try:
                    results[rank] = ray.get(references[rank])
                except ray.exceptions.RayError as error:
                    errors.append(failure_of(rank, error))
                    end = min(end, time.monotonic() + self._grace_seconds)
        if errors:
            raise min(errors, key=lambda error: error[0])[1]
        return [results[rank] for rank in range(len(references))]

    def close(self) -> None:
        while self._actors:
            ray.kill(self._actors.pop())
        ray.util.remove_placement_group(self._group)
