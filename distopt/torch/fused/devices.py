"""Sends each parameter's update to the form that suits its device."""

import contextlib
import functools
import importlib.util
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from distopt.torch.fused import cpu, foreach
from distopt.torch.fused.rows import Row, in_one_layout

Update = Callable[[Sequence[Row], float | Tensor], None]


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


@functools.cache
def update_for(device: torch.device) -> Update:
    if device.type == "cpu":
        return cpu.update
    if device.type == "cuda" and _has_triton(device):
        from distopt.torch.fused import cuda

        return cuda.update
    return foreach.update


def _has_triton(device: torch.device) -> bool:
    is_installed = importlib.util.find_spec("triton") is not None
    return is_installed and torch.cuda.get_device_capability(device) >= (8, 0)
