"""Runs a function on ranks that are actors of a Ray cluster. It needs the `ray` extra."""

import contextlib
import functools
import math
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distopt.base.checks import check_integer, check_real
from distopt.base.errors import DistoptError
from distopt.launching import tasks
from distopt.world import lifecycle
from distopt.world.launcher import Launcher, assign
from distopt.world.membership import MOST_RANKS
from distopt.world.settings import read_settings
from distopt.world.stores import ray_store

__all__ = ["launch"]

Result = TypeVar("Result")

_SECRET = "DISTOPT_SECRET"


def launch(
    function: Callable[..., Result],
    np: int = 2,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    cpus_per_rank: float = 1,
    gpus_per_rank: float = 0,
    start_timeout: float = 600,
) -> list[Result]:
    """`distopt.launch`, on the Ray cluster that `ray.init` has chosen.

    The ranks get a placement group, on as few nodes as will hold them. If the cluster has not made
    room within `start_timeout` seconds, this raises.
    """
    call = tasks.pack_call(function, args, kwargs)
    with contextlib.closing(Ranks(np, cpus_per_rank, gpus_per_rank, start_timeout)) as ranks:
        return ranks.results(ranks.start(call, is_last=True))


class _Actor:
    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def become(self, rank: int, size: int, store: Any, secret: str) -> None:
        os.environ[_SECRET] = secret
        open_store = functools.partial(ray_store.RayStore, store, rank)
        assign(Launcher("Ray", size, "", rank, speaks_mpi=False, open_store=open_store))

    def run(self, call: str, is_last: bool) -> Any:
        try:
            function, args, kwargs = tasks.unpack(call)
            result = function(*args, **kwargs)
            if is_last:  # a rank that still needs this one must not wait for it
                lifecycle.shutdown()
            return result
        except Exception as error:
            follows_from_others = lifecycle.tell_others(error)
            raise _Raised(follows_from_others, *tasks.pack_error(error)) from None


class _Raised(Exception):
    """Ray would change the class of the script's own exception."""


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
        for name, value in {"cpus_per_rank": cpus, "gpus_per_rank": gpus}.items():
            if not 0 <= check_real(name, value) < math.inf:
                raise ValueError(f"{name} must be zero or more, not {value}.")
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
            environment = {"env_vars": (own := {**_own_settings(), **(variables or {})})}
            # Ray shows a runtime environment on the worker's command line.
            secret = own.pop(_SECRET, "").strip() or secrets.token_hex(32)
            for index in range(size):
                place = PlacementGroupSchedulingStrategy(self._group, index // each)
                options = {"scheduling_strategy": place, "runtime_env": environment}
                actor = ray.remote(_Actor).options(num_cpus=cpus, num_gpus=gpus, **options)
                self._actors.append(actor.remote())
            nodes = dict(
                zip(self._actors, ray.get([a.node.remote() for a in self._actors]), strict=True)
            )
            self._actors.sort(key=nodes.__getitem__)  # so that a host's ranks are consecutive
            self._store = ray_store.make_actor(size)
            places = enumerate(self._actors)
            ray.get([a.become.remote(rank, size, self._store, secret) for rank, a in places])
            undoing.pop_all()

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
                    errors.append(_failure_of(rank, error))
                    end = min(end, time.monotonic() + read_settings().grace_seconds)
        if errors:
            raise min(errors, key=lambda error: error[0])[1]
        return [results[rank] for rank in range(len(references))]

    def close(self) -> None:
        while self._actors:
            ray.kill(self._actors.pop())
        ray.util.remove_placement_group(self._group)


def _failure_of(rank: int, error: Exception) -> tuple[bool, BaseException]:
    """Whether it follows from another rank's, and what to raise."""
    if isinstance(raised := getattr(error, "cause", None), _Raised):
        follows_from_others, packed, trace = raised.args
        return follows_from_others, tasks.unpack_error(rank, packed, trace)
    return False, DistoptError(f"Ray has lost rank {rank}: {error}")


def _own_settings() -> dict[str, str]:
    """Ray's workers do not inherit the driver's variables."""
    return {name: text for name, text in os.environ.items() if name.startswith("DISTOPT_")}
