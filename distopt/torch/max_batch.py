"""Finds the largest micro-batch that fits in every rank's memory."""

import errno
import gc
from collections.abc import Callable

import torch

from distopt.base.checks import check_integer
from distopt.base.errors import DistoptError, MismatchError, StallError
from distopt.collectives.objects import allgather_object

# Only the CUDA allocator has an exception class. These failures are plain RuntimeErrors.
_OUT_OF_MEMORY_TEXTS = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "HIP out of memory",
    "MPS backend out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
)
_FITS, _TOO_LARGE, _FAILED = range(3)


def find_max_batch(
    try_batch: Callable[[int], object], limit: int = 2**16, *, bisect: bool = True
) -> int:
    """The largest size up to `limit` at which `try_batch(size)` fits in memory on every rank.

    Sizes double from 1 until one runs out of memory, and then `bisect` narrows the gap. All ranks
    call this, and try each size together. Any other error of `try_batch` is raised, and the other
    ranks raise `DistoptError`. PyTorch's random state is left as it was.

    `try_batch` must not communicate, as one rank can run out of memory before it gets that far:
    search before you wrap the optimizer, or inside its `no_sync()`.
    """
    if not callable(try_batch):
        raise TypeError(f"try_batch must be a function of the batch size, not {try_batch!r}.")
    asked = allgather_object((check_integer("limit", limit, 1), bool(bisect)), "find_max_batch")
    limit, bisect = min(own for own, _ in asked), any(own for _, own in asked)

    # The number of trials depends on the memory, and the training that follows must not.
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        _free_memory()
        fitting, too_large = 0, limit + 1
        while too_large - fitting > 1:
            if too_large > limit:
                size = min(max(1, 2 * fitting), limit)
            elif bisect:
                size = (fitting + too_large) // 2
            else:
                break
            if _fits_everywhere(try_batch, size):
                fitting = size
            else:
                too_large = size
    return fitting


def _fits_everywhere(try_batch: Callable[[int], object], size: int) -> bool:
    outcome, text = _FITS, ""
    try:
        try_batch(size)
    except (MismatchError, StallError) as error:
        raise _explain_communication(size) from error
    except Exception as error:
        if not _is_out_of_memory(error):
            _compare(size, _FAILED, repr(error))
            raise
        outcome, text = _TOO_LARGE, repr(error)
    # Only now is the exception gone, whose traceback held the trial's tensors.
    _free_memory()

    outcomes = _compare(size, outcome, text)
    rank = max(range(len(outcomes)), key=lambda other: outcomes[other][0])
    worst, text = outcomes[rank]
    if worst == _FAILED:
        raise DistoptError(f"try_batch({size}) failed on rank {rank} with {text}.")
    if worst == _TOO_LARGE and size == 1:
        raise DistoptError(
            f"Even a batch of 1 runs out of memory on rank {rank}: {text}. Use shorter samples, a "
            "smaller model, lower precision or activation checkpointing."
        )
    return worst == _FITS


def _compare(size: int, outcome: int, text: str) -> list[tuple[int, str]]:
    try:
        return allgather_object((outcome, text), "find_max_batch")
    except MismatchError as error:
        raise _explain_communication(size) from error


def _explain_communication(size: int) -> DistoptError:
    return DistoptError(
        f"try_batch({size}) communicates, and the ranks did not all get equally far in it. Call "
        "find_max_batch before you wrap the optimizer, or inside optimizer.no_sync()."
    )


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Also where it is the stated cause of another error, as under `torch.compile`."""
    seen = set()
    while error is not None and id(error) not in seen:
        if (
            isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
            or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
            or (
                isinstance(error, RuntimeError)
                and any(text in str(error) for text in _OUT_OF_MEMORY_TEXTS)
            )
        ):
            return True
        seen.add(id(error))
        error = error.__cause__
    return False


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
