"""Sends each parameter's update to the form that suits its device."""

import contextlib
import functools
import importlib.util
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distopt.base.log import logger
from distopt.torch.fused import cpu, foreach
from distopt.torch.fused.rows import Row, in_one_layout

Update = Callable[[Sequence[Row], float | Tensor], None]

_triton_has_failed = False


def update(rows: Sequence[Row], scale: float | Tensor, check: Callable[[], None]) -> None:
    """`check` raises if tensors do not fit together. It is slow, so it runs only in doubt."""
    by_device = defaultdict(list)
    for row in rows:
        by_device[row.master.device].append(row)
    if [update_for(device) for device in by_device] == [cpu.update]:
        # The core checks faster than Python can, and writes nothing if it refuses.
        with contextlib.suppress(ValueError, TypeError, BufferError):
            return cpu.update(rows, scale)
    if not (ready := all(map(Row.is_ready, rows))):
        check()
    for device, own_rows in by_device.items():
        with contextlib.nullcontext(own_rows) if ready else in_one_layout(own_rows) as arranged:
            update_for(device)(arranged, scale)


def update_for(device: torch.device) -> Update:
    if device.type == "cpu":
        return cpu.update
    is_usable = device.type == "cuda" and not _triton_has_failed and _has_triton(device)
    return by_triton if is_usable else foreach.update


def by_triton(rows: Sequence[Row], scale: float | Tensor) -> None:
    """A launch that fails has written nothing. Its rows, and all later ones, go by foreach."""
    global _triton_has_failed
    done: list[Row] = []
    try:
        from distopt.torch.fused import cuda

        cuda.update(rows, scale, done)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # of Triton's, of a C compiler's, or of the driver's
        _triton_has_failed = True
        logger.warning("FusedAdamSWA is slower here, since Triton fails: %.500r", error)
        updated = set(map(id, done))
        foreach.update([row for row in rows if id(row) not in updated], scale)


@functools.cache
def _has_triton(device: torch.device) -> bool:
    is_installed = importlib.util.find_spec("triton") is not None
    return is_installed and torch.cuda.get_device_capability(device) >= (8, 0)
