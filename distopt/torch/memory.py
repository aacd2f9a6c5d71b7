"""How a tensor lies in memory, and the forms in which it can travel."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _to_dlpack
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

# With this API the core reads a tensor directly, in a fifth of the time that a capsule takes.
HAS_EXCHANGE_API = type(getattr(Tensor, "__dlpack_c_exchange_api__", None)).__name__ == "PyCapsule"

# To read a value anywhere else makes the host wait for the device.
is_on_host = operator.attrgetter("is_cpu")


def is_plain(tensor: Tensor) -> bool:
    """Whether the values lie in the CPU's memory as they read, with no sign flip pending."""
    return tensor.is_cpu and not tensor.is_neg() and not tensor.is_conj()


def row_major_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def axis_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The axes from slowest to fastest in memory: `()` if row-major, None if not dense."""
    if tensor.is_contiguous():
        return ()
    strides = [0 if n == 1 else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    order = tuple(sorted(range(tensor.dim()), key=lambda axis: -strides[axis]))
    return order if tensor.permute(order).is_contiguous() else None


def readable(tensor: Tensor, keep_layout: bool) -> Tensor:
    """The tensor itself if the core can use it, else a row-major copy."""
    if is_plain(tensor) and (tensor.is_contiguous() or (keep_layout and axis_order(tensor))):
        return tensor
    return row_major_copy(tensor)


def dense_on_device(tensor: Tensor) -> Tensor:
    """The tensor itself if torch.distributed can carry it, else a row-major copy beside it."""
    if axis_order(tensor) is not None and not tensor.is_neg() and not tensor.is_conj():
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor.detach())


def bytes_of(dense: Tensor) -> Tensor:
    """A view of its memory, whatever its dtype and the order of its axes."""
    # An empty or one-element tensor counts as contiguous whatever its stride, which view() minds.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def flatten(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Their values in a row. One contiguous tensor that is on `device` is not copied."""
    flat: Tensor = _flatten_dense_tensors(
        [t if t.device == device else t.to(device) for t in tensors]
    )
    return flat


def unflatten(flat: Tensor, targets: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, _unflatten_dense_tensors(flat, targets))


def export(tensors: Sequence[Tensor | None]) -> list[Any]:
    if HAS_EXCHANGE_API:
        return tensors if type(tensors) is list else list(tensors)
    return [None if tensor is None else _to_dlpack(tensor.detach()) for tensor in tensors]


def gradient_dtype(param: Tensor) -> torch.dtype:
    return getattr(param, "grad_dtype", None) or param.dtype


def overlapping(tensors: Sequence[Tensor | None]) -> Iterator[tuple[int, int]]:
    """Pairs of dense tensors that share memory. Without the second of each, none does."""
    spans = [(t.data_ptr(), t.nbytes, i) for i, t in enumerate(tensors) if t is not None]
    end = holder = 0
    for start, length, position in sorted(spans):
        if start < end:
            yield holder, position
        else:
            end, holder = start + length, position


def storage_of(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def may_overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the ranges of memory meet in which two tensors lie, whatever their strides."""
    if first.is_sparse or second.is_sparse:
        return first is second
    return first.data_ptr() < _end_of(second) and second.data_ptr() < _end_of(first)


def _end_of(tensor: Tensor) -> int:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size() if tensor.numel() else 0
