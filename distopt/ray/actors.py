"""The actor that is a rank."""

import functools
import math
import os
import secrets
from collections.abc import Mapping
from typing import Any

import ray

from distopt.base.checks import check_real
from distopt.base.errors import DistoptError
from distopt.launching import tasks
from distopt.world import lifecycle
from distopt.world.launcher import Launcher, assign
from distopt.world.settings import is_setting
from distopt.world.stores import ray_store

_SECRET = "DISTOPT_SECRET"
_EARLY = ("LD_", "PYTHON", "OMP_", "MKL_", "OPENBLAS_", "MALLOC_")  # read as a process starts


class Maker:
    def __init__(self, cpus: float, gpus: float, variables: Mapping[str, str] | None) -> None:
        for name, value in {"cpus_per_rank": cpus, "gpus_per_rank": gpus}.items():
            if not 0 <= check_real(name, value) < math.inf:
                raise ValueError(f"{name} must be zero or more, not {value}.")
        # Ray's workers do not inherit the driver's variables.
        own = {name: text for name, text in os.environ.items() if is_setting(name)}
        self.variables = {**own, **(variables or {})}
        self.variables[_SECRET] = self.variables.get(_SECRET, "").strip() or secrets.token_hex(32)
        # Ray expands the `$` in a runtime environment, and shows that on a command line.
        early = {n: self.variables.pop(n) for n in list(self.variables) if n.startswith(_EARLY)}
        self._options = {"num_cpus": cpus, "num_gpus": gpus, "runtime_env": {"env_vars": early}}

    def make(self, **options: Any) -> Any:
        return ray.remote(_Actor).options(**self._options, **options).remote(self.variables)


class _Actor:
    def __init__(self, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def gpu(self) -> str:
        return str(ray.get_gpu_ids()[0])

    def see(self, gpus: list[str]) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)

    def become(self, rank: int, size: int, store: Any) -> None:
        open_store = functools.partial(ray_store.RayStore, store, rank)
        assign(Launcher("Ray", size, "", rank, speaks_mpi=False, open_store=open_store))

    def become_elastic(self, worker: int, coordinator: Any) -> None:
        def ask(*question: Any) -> Any:
            return ray.get(coordinator.answer.remote(worker, *question))

        assign(Launcher("Ray", None, "", speaks_mpi=False, ask_coordinator=ask))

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


def has_raised(error: Exception) -> bool:
    """Otherwise Ray has lost the actor."""
    return isinstance(getattr(error, "cause", None), _Raised)


def failure_of(rank: int, error: Any) -> tuple[bool, BaseException]:
    """Whether it follows from another rank's, and what to raise."""
    if has_raised(error):
        follows_from_others, packed, trace = error.cause.args
        return follows_from_others, tasks.unpack_error(rank, packed, trace)
    return False, DistoptError(f"Ray has lost rank {rank}: {error}")
