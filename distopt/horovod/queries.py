"""`horovod.common.util`: queries about what is installed, and not only about what is imported."""

import contextlib
import importlib.util

from distopt.world import capabilities

__all__ = [
    "ccl_built",
    "ddl_built",
    "extension_available",
    "gloo_built",
    "gpu_available",
    "mpi_built",
    "nccl_built",
]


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
