"""Which libraries can carry this program's tensors, under Horovod's names.

distopt is built against none of them, so "built" means "can be used here". NCCL, Gloo, CUDA and
ROCm come with PyTorch, so a program that has not imported it has none of them.
"""

import sys
from typing import Any

from distopt.world.lifecycle import current_world, is_initialized, is_worker
from distopt.world.mpi import library as mpi


def mpi_built() -> bool:
    """Whether an MPI library can be loaded. Asking does not start it."""
    return mpi.is_imported() or mpi.can_load()


def mpi_enabled() -> bool:
    """Whether this process has joined a job, and MPI runs in it. Only some launchers start it."""
    return _is_rank() and mpi.is_running()


def mpi_threads_supported() -> bool:
    """Whether the program may use mpi4py while distopt communicates."""
    return mpi.allows_threads() if mpi.is_running() else mpi_built()


def gloo_built() -> bool:
    """Whether PyTorch has Gloo, which carries its CPU tensors under `DISTOPT_TRANSPORT=torch`."""
    distributed = _torch_distributed()
    return bool(distributed and distributed.is_gloo_available())


def gloo_enabled() -> bool:
    """Whether Gloo carries PyTorch's CPU tensors in this job."""
    if not _is_rank():
        return False
    world = current_world()
    return world.settings.transport == "torch" and world.place.size > 1 and gloo_built()


def nccl_built() -> int:
    """The version code of PyTorch's NCCL, such as 22105 for 2.21.5, or 0 if it has none."""
    distributed = _torch_distributed()
    if not (distributed and distributed.is_nccl_available()):
        return 0
    major, minor, patch = sys.modules["torch"].cuda.nccl.version()[:3]
    return int(major * 10000 + minor * 100 + patch)


def cuda_built() -> bool:
    """Whether PyTorch was built for CUDA. There may still be no GPU."""
    return _torch_has("cuda")


def rocm_built() -> bool:
    """Whether PyTorch was built for ROCm. There may still be no GPU."""
    return _torch_has("hip")


def ddl_built() -> bool:
    """False: distopt does not use IBM's DDL."""
    return False


def ccl_built() -> bool:
    """False: distopt does not use Intel's oneCCL."""
    return False


def _is_rank() -> bool:
    return is_initialized() and not is_worker()


def _torch_distributed() -> Any:
    torch = sys.modules.get("torch")
    return torch.distributed if torch and torch.distributed.is_available() else None


def _torch_has(platform: str) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and getattr(torch.version, platform) is not None
