"""What the CPU, Triton and foreach forms of the update are given."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from distopt.torch.fused.settings import Settings
from distopt.torch.fused.weight_lists import DTYPES
from distopt.torch.memory import axis_order


class Row(NamedTuple):
    """One parameter's update. With no gradient, there are no moments and only the average moves."""

    settings: Settings
    master: Tensor
    gradient: Tensor | None
    exp_avg: Tensor | None
    exp_avg_sq: Tensor | None
    copy: Tensor | None
    average: Tensor | None

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[1:]

    def dtypes(self) -> tuple[torch.dtype | None, ...]:
        return tuple([None if tensor is None else tensor.dtype for tensor in self.tensors()])

    def is_ready(self) -> bool:
        """Whether a kernel can take the tensors as they are. Quick, since every step asks."""
        master = self.master
        shape, strides, device, dtype = master.shape, master.stride(), master.device, master.dtype
        for tensor in self[2:]:
            if isinstance(tensor, Tensor) and not (
                type(tensor) in (Tensor, Parameter)
                and tensor.layout is torch.strided
                and tensor.shape == shape
                and tensor.stride() == strides
                and tensor.device == device
                and tensor.dtype in DTYPES
            ):
                return False
        return (
            dtype in DTYPES
            and all(each is None or each.dtype is dtype for each in (self.exp_avg, self.exp_avg_sq))
            and axis_order(master) is not None
        )


@contextlib.contextmanager
def in_one_layout(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Rows whose tensors are dense and ordered alike, by way of copies that are written back."""
    written: list[tuple[Tensor, Tensor]] = []

    def arrange(row: Row) -> Row:
        order = axis_order(row.master) or ()
        arranged: list[Any] = list(row.tensors())
        for position, tensor in enumerate(arranged):
            if tensor is None or axis_order(tensor) == order:
                continue
            arranged[position] = torch.empty_permuted(
                tensor.shape,
                order or tuple(range(tensor.dim())),
                dtype=tensor.dtype,
                device=tensor.device,
            ).copy_(tensor)
            if tensor is not row.gradient:
                written.append((tensor, arranged[position]))
        return Row(row.settings, *arranged)

    yield [arrange(row) for row in rows]
    for tensor, result in written:
        tensor.copy_(result)
