"""`horovod.common.util`. Its queries are about what is installed, and not only what is imported."""

import contextlib
import importlib.util
from collections.abc import Sequence
from typing import TypeVar

from packaging.version import Version

from distopt.base.checks import check_integer
from distopt.training.batches.plan import share
from distopt.world import capabilities

__all__ = [
    "ccl_built",
    "check_extension",
    "ddl_built",
    "extension_available",
    "gloo_built",
    "gpu_available",
    "is_version_greater_equal_than",
    "mpi_built",
    "nccl_built",
    "split_list",
]

T = TypeVar("T")


def split_list(l: Sequence[T], n: int) -> list[Sequence[T]]:  # noqa: E741  (Horovod's name)
    """Cuts a list into `n` runs. Where it does not divide evenly, the first get one more."""
    runs = (share(len(l), n, index) for index in range(check_integer("n", n, 1)))
    return [l[run.start : run.stop] for run in runs]


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Compares two versions, such as "2.13.0+cpu" and "2.4.0", as pip does."""
    return Version(ver) >= Version(target)


def check_extension(ext_name: str, ext_env_var: str, pkg_path: str, *args: str) -> None:
    """Raises `ImportError` unless a module such as "horovod.torch" can be used."""
    framework = ext_name.removeprefix("horovod.").partition(".")[0]
    if not extension_available(framework):
        raise ImportError(
            f"{ext_name} cannot be used: distopt works with torch, tensorflow and keras, and the "
            "one that you choose must be installed."
        )


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether distopt works with the framework of this name, and it is installed."""
    is_known = ext_base_name in ("torch", "tensorflow", "keras")
    return is_known and importlib.util.find_spec(ext_base_name) is not None


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether that framework's tensors can travel from GPU to GPU."""
    return ext_base_name == "torch" and nccl_built()


def mpi_built(verbose: bool = False) -> bool:
    return capabilities.mpi_built()


def gloo_built(verbose: bool = False) -> bool:
    _import_torch()
    return capabilities.gloo_built()


def nccl_built(verbose: bool = False) -> bool:
    _import_torch()
    return bool(capabilities.nccl_built())


def ddl_built(verbose: bool = False) -> bool:
    return capabilities.ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    return capabilities.ccl_built()


def _import_torch() -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("torch")
