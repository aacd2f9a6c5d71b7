"""The update on a GPU: one launch of the Triton kernel for each combination of dtypes.

The host never waits for the device. The kernel's table goes up from pinned memory, which torch's
allocator keeps until the copy is done, and a scale that lies on the device is read there.
"""

import functools
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from distopt.torch.fused import triton_kernel
from distopt.torch.fused.rows import Row
from distopt.torch.fused.settings import Settings

_DTYPES = {
    None: None,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}
_PLACES, _NUMBERS = struct.Struct("8q"), struct.Struct("9d")


def update(rows: Sequence[Row], scale: float | Tensor, done: list[Row]) -> None:
    """The rows are on one device, and each is in one layout: the kernel checks nothing.

    Each joins `done` once it is launched.
    """
    device = rows[0].master.device
    device_scale = scale.to(device, torch.float64) if isinstance(scale, Tensor) else None
    host_scale = 1.0 if isinstance(scale, Tensor) else scale
    numbers = functools.cache(lambda settings: _numbers(settings, host_scale))

    launches: dict[Any, _Launch] = defaultdict(_Launch)
    for row in rows:
        if count := row.master.numel():
            addresses = [0 if tensor is None else tensor.data_ptr() for tensor in row.tensors()]
            aligned = not any(address % 16 for address in addresses)
            launch = launches[row.settings.mode, row.dtypes(), aligned]
            launch.add(row, count, addresses, numbers(row.settings))

    with torch.cuda.device_of(rows[0].master):
        for (mode, (master, gradient, _, _, copy, average), aligned), launch in launches.items():
            dtypes = [_DTYPES[dtype] for dtype in (master, gradient, copy, average)]
            triton_kernel.adam_swa[(launch.blocks,)](
                launch.upload(device),
                len(launch.rows),
                device_scale,
                int(mode),
                *dtypes,
                aligned,
                enable_fp_fusion=False,
            )
            done += launch.rows


class _Launch:
    """The table of one launch, with the columns that the kernel names."""

    def __init__(self) -> None:
        self.blocks = 0
        self.rows: list[Row] = []
        self._table = bytearray()

    def add(self, row: Row, count: int, addresses: list[int], numbers: bytes) -> None:
        self._table += _PLACES.pack(self.blocks, count, *addresses) + numbers
        self.blocks += -(-count // triton_kernel.BLOCK.value)
        self.rows.append(row)

    def upload(self, device: torch.device) -> Tensor:
        table = torch.frombuffer(self._table, dtype=torch.int64)
        # Triton's interpreter works on the CPU's memory.
        return table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)


def _numbers(settings: Settings, scale: float) -> bytes:
    return _NUMBERS.pack(
        scale,
        settings.lr,
        settings.beta1,
        settings.beta2,
        settings.eps,
        settings.weight_decay,
        *settings.moment_factors(),
        settings.average_weight,
    )
