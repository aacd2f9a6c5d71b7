"""`horovod.ray.RayExecutor`, over `distopt.ray`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from distopt.base.errors import DistoptError
from distopt.base.not_offered import NotOfferedError
from distopt.horovod import install
from distopt.launching import environments, tasks
from distopt.world.elastic.bounds import TIMEOUT_SECONDS, Bounds

if TYPE_CHECKING:
    from distopt.ray.ranks import Ranks

__all__ = ["ElasticRayExecutor", "RayExecutor"]

_executable: Any = None  # in each worker


@dataclass(frozen=True)
class Settings:
    placement_group_timeout_s: float = 100
    nics: Iterable[str] | None = None
    elastic: Mapping[str, Any] = field(default_factory=dict)  # arguments of `RayExecutor`


class RayExecutor:
    """Workers that make one job, and keep their state from `start()` to `shutdown()`.

    With `min_workers` the job is elastic, and each `run` has workers of its own.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Any = None,
        elastic_timeout: float = TIMEOUT_SECONDS,
        override_discovery: bool = True,
    ) -> None:
        if not override_discovery:
            raise NotOfferedError("Ray itself finds room for the workers: keep override_discovery.")
        if [num_workers, num_hosts, min_workers].count(None) != 2:
            raise ValueError("Give one of num_workers, num_hosts and min_workers.")
        self._limits = min_workers, max_workers, elastic_timeout, reset_limit
        self._variables: dict[str, str] | None = None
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
        from distopt.ray.ranks import Ranks

        self.shutdown()
        variables = environments.for_network(list(self._settings.nics or ()))
        variables.update(extra_env_vars or {})
        if self._limits[0]:
            self._variables = variables
            return
        timeout = self._settings.placement_group_timeout_s
        self._ranks = Ranks(self.num_workers, *self._resources, timeout, variables, self._hosts)
        if self._resources[1] == 1:
            self._ranks.share_gpus()
        if executable_cls:
            self.run(_make, [executable_cls, *(executable_args or ())], executable_kwargs)

    def run(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        if self._variables is not None:
            return self._run_elastically(_pack(fn, args, kwargs))
        return self._started().results(self.run_remote(fn, args, kwargs))

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Ray's references to the results."""
        return self._started().start(_pack(fn, args, kwargs))

    def execute(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Gives `fn` each worker's executable."""
        return self.run(_apply, [fn])

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """The same on rank 0 alone."""
        ranks = self._started()
        return ranks.results(ranks.start(_pack(_apply, [fn], None), only_first=True))[0]

    def shutdown(self) -> None:
        if self._ranks:
            self._ranks.close()
        self._ranks = self._variables = None

    def _run_elastically(self, call: str) -> list[Any]:
        import ray

        from distopt.ray.elastic import ElasticRanks

        least, most, *others = self._limits
        needs = zip(("CPU", "GPU"), self._resources, strict=True)
        room = min(ray.cluster_resources().get(name, 0) // each for name, each in needs if each)
        bounds = Bounds.checked(least, least, most or max(least or 0, int(room)), *others)
        return ElasticRanks(bounds, *self._resources, self._variables).run(call)

    def _started(self) -> Ranks:
        if self._variables is not None:
            raise NotOfferedError("An elastic executor has only run(), since its workers change.")
        if self._ranks is None:
            raise DistoptError("The executor has no workers. Call start() first.")
        return self._ranks


class ElasticRayExecutor(RayExecutor):
    """Horovod's older way to the same."""

    def __init__(
        self,
        settings: Settings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float | None = None,
        env_vars: Mapping[str, str] | None = None,
        override_discovery: bool = True,
    ) -> None:
        resources = cpus_per_slot, use_gpu, gpus_per_slot
        options = {"override_discovery": override_discovery, **settings.elastic}
        super().__init__(settings, None, None, 1, *resources, **options)
        self._given_variables = env_vars

    @staticmethod
    def create_settings(  # type: ignore[override]
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float = TIMEOUT_SECONDS,
        nics: Iterable[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        **without_effect: Any,
    ) -> Settings:
        sizes = {"min_workers": min_np or min_num_proc, "max_workers": max_np or max_num_proc}
        limits = {"reset_limit": reset_limit, "elastic_timeout": elastic_timeout}
        return Settings(nics=nics, elastic={**sizes, **limits})

    def start(self) -> None:  # type: ignore[override]
        super().start(extra_env_vars=self._given_variables)


def _pack(
    function: Callable[..., Any], args: Iterable[Any] | None, kwargs: Mapping[str, Any] | None
) -> str:
    """A worker has not got the driver's path, and unpickling may import `horovod`."""
    return tasks.pack_call(_install_and_call, [tasks.pack_call(function, args or (), kwargs)], None)


def _install_and_call(call: str) -> Any:
    install()
    function, args, kwargs = tasks.unpack(call)
    return function(*args, **kwargs)


def _make(kind: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    global _executable
    _executable = kind(*args, **kwargs)


def _apply(function: Callable[[Any], Any]) -> Any:
    return function(_executable)
