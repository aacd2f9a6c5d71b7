"""`horovod.ray.RayExecutor`, over `distopt.ray`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from distopt.base.errors import DistoptError
from distopt.base.not_offered import ELASTIC, NotOfferedError, placeholder
from distopt.launching import environments, tasks

if TYPE_CHECKING:
    from distopt.ray import Ranks

__all__ = ["ElasticRayExecutor", "RayExecutor"]

ElasticRayExecutor = placeholder("horovod.ray.ElasticRayExecutor", ELASTIC)

_executable: Any = None  # in each worker


@dataclass(frozen=True)
class Settings:
    placement_group_timeout_s: float = 100
    nics: Iterable[str] | None = None


class RayExecutor:
    """Workers that make one job, and keep their state from `start()` to `shutdown()`."""

    def __init__(
        self,
        settings: Settings | None = None,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        **others: Any,
    ) -> None:
        others.pop("use_current_placement_group", None)
        if given := [name for name, value in others.items() if value is not None]:
            raise NotOfferedError(f"{given[0]} cannot be used: distopt does not offer {ELASTIC}")
        if (num_workers is None) == (num_hosts is None):
            raise ValueError("Give either num_workers or num_hosts.")
        if gpus_per_worker and not use_gpu:
            raise ValueError("gpus_per_worker needs use_gpu=True.")
        self.num_workers = num_workers or (num_hosts or 0) * num_workers_per_host
        self._settings, self._hosts = settings or Settings(), num_hosts
        self._resources = cpus_per_worker, gpus_per_worker or float(use_gpu)
        self._ranks: Ranks | None = None

    @staticmethod
    def create_settings(
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> Settings:
        """The first three have no effect, since the workers meet through Ray."""
        return Settings(placement_group_timeout_s, nics)

    def start(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Iterable[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, str] | None = None,
    ) -> None:
        """Each worker makes an `executable_cls`, for `execute`."""
        from distopt.ray import Ranks

        self.shutdown()
        variables = environments.for_network(list(self._settings.nics or ()))
        variables.update(extra_env_vars or {})
        timeout = self._settings.placement_group_timeout_s
        self._ranks = Ranks(self.num_workers, *self._resources, timeout, variables, self._hosts)
        if executable_cls:
            self.run(_make, [executable_cls, *(executable_args or ())], executable_kwargs)

    def run(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        return self._started().results(self.run_remote(fn, args, kwargs))

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Ray's references to the results."""
        return self._started().start(tasks.pack_call(fn, args or (), kwargs))

    def execute(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Gives `fn` each worker's executable."""
        return self.run(_apply, [fn])

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """The same on rank 0 alone."""
        ranks = self._started()
        return ranks.results(ranks.start(tasks.pack_call(_apply, [fn], None), only_first=True))[0]

    def shutdown(self) -> None:
        if self._ranks:
            self._ranks.close()
        self._ranks = None

    def _started(self) -> Ranks:
        if self._ranks is None:
            raise DistoptError("The executor has no workers. Call start() first.")
        return self._ranks


def _make(kind: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    global _executable
    _executable = kind(*args, **kwargs)


def _apply(function: Callable[[Any], Any]) -> Any:
    return function(_executable)
