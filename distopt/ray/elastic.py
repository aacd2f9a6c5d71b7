"""An elastic job on Ray. The driver keeps asking for actors, and Ray grants them when it can."""

import itertools
import math
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distopt.base.errors import DistoptError
from distopt.base.log import logger
from distopt.ray.actors import Maker, failure_of, has_raised
from distopt.world.elastic.bounds import COOLDOWN_SECONDS, Bounds
from distopt.world.elastic.coordinator import Coordinator
from distopt.world.settings import read_settings

_TICK_SECONDS = 0.1


class _Coordinator(Coordinator):
    def report(self) -> tuple[Any, ...]:
        return self.tick(), self.members, self.is_open, self.failure

    def report_members(self) -> list[int]:
        return self.members


class ElasticRanks:
    """For one call."""

    def __init__(
        self, bounds: Bounds, cpus: float, gpus: float, variables: Mapping[str, str] | None = None
    ) -> None:
        self._bounds, self._maker = bounds, Maker(cpus, gpus, variables)
        self._settings = read_settings(self._maker.variables)
        self._numbers = itertools.count()
        self._actors: dict[int, Any] = {}
        self._awaited: dict[Any, int] = {}  # the worker of each of Ray's references
        self._placed: set[int] = set()
        self._results: dict[int, Any] = {}
        self._errors: dict[int, tuple[bool, BaseException]] = {}
        self._members: list[int] = []
        self._paused_until, self._give_up_at = 0.0, math.inf

    def run(self, call: str) -> list[Any]:
        # With the driver, whose node the job cannot do without anyway.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        kind = ray.remote(_Coordinator).options(num_cpus=0, scheduling_strategy=here)
        self._coordinator = kind.remote(self._bounds, self._settings.drop_seconds)
        try:
            failure = self._supervise(ray.put(call))
        finally:
            for actor in (*self._actors.values(), self._coordinator):
                ray.kill(actor)
        members = self._members
        if causes := [self._errors[w] for w in members or self._errors if w in self._errors]:
            raise min(causes, key=lambda cause: cause[0])[1]
        if not members or not self._results.keys() >= set(members):
            raise DistoptError(failure or "The job has failed.")
        return [self._results[worker] for worker in members]

    def _supervise(self, call: Any) -> str | None:
        while True:
            drops, self._members, is_open, failure = ray.get(self._coordinator.report.remote())
            for worker, reason, blames_host in drops:
                if blames_host:
                    self._paused_until = time.monotonic() + COOLDOWN_SECONDS[0]
                if worker in self._actors and reason:
                    self._lose(worker, DistoptError(f"Worker {worker} {reason}."))
                self._kill(worker)
            is_running = any(member in self._awaited.values() for member in self._members)
            if not (is_open or is_running) or time.monotonic() > self._give_up_at:
                return failure  # type: ignore[no-any-return]
            is_wanted = is_open and time.monotonic() >= self._paused_until
            for _ in range(self._bounds.max_np - len(self._actors) if is_wanted else 0):
                self._actors[worker := next(self._numbers)] = actor = self._maker.make()
                self._awaited[actor.node.remote()] = worker
            done = ray.wait(list(self._awaited), timeout=_TICK_SECONDS)[0] if self._awaited else []
            for reference in done:
                self._take(self._awaited.pop(reference), reference, call)
            time.sleep(0 if self._awaited else _TICK_SECONDS)

    def _take(self, worker: int, reference: Any, call: Any) -> None:
        actor, coordinator = self._actors[worker], self._coordinator
        try:
            value = ray.get(reference)
        except ray.exceptions.RayError as error:
            return self._fail(worker, error)
        if worker in self._placed:
            self._results[worker] = value
            ray.get(coordinator.end.remote(worker))
        else:
            self._placed.add(worker)
            ray.get(coordinator.add.remote(worker, value, 1))
            actor.become_elastic.remote(worker, coordinator)
            self._awaited[actor.run.remote(call, True)] = worker

    def _fail(self, worker: int, error: Exception) -> None:
        members = ray.get(self._coordinator.report_members.remote())
        cause = failure_of(members.index(worker) if worker in members else worker, error)
        if has_raised(error) and (worker in members or not members):
            self._errors[worker] = cause
            self._coordinator.end.remote(worker)
            self._give_up_at = min(
                self._give_up_at, time.monotonic() + self._settings.grace_seconds
            )
            return
        self._lose(worker, cause[1])
        self._kill(worker)
        if worker not in members:
            self._paused_until = time.monotonic() + COOLDOWN_SECONDS[0]

    def _lose(self, worker: int, error: BaseException) -> None:
        logger.warning("worker %d is lost. %.500s", worker, error)
        self._errors[worker] = False, error
        self._coordinator.lose.remote(worker)

    def _kill(self, worker: int) -> None:
        self._awaited = {ref: each for ref, each in self._awaited.items() if each != worker}
        if actor := self._actors.pop(worker, None):
            ray.kill(actor)
