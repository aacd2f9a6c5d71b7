"""The adapter for PyTorch's tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._C import _to_dlpack
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from distopt.collectives.requests import Requests

# With this API the core reads a tensor directly, in a fifth of the time that a capsule takes.
_HAS_EXCHANGE_API = type(getattr(Tensor, "__dlpack_c_exchange_api__", None)).__name__ == "PyCapsule"
_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def check_tensor(tensor: Any, label: str = "tensor") -> Tensor:
    """Refuses what has no dense values that distopt could read."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{label} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{label} is sparse or nested; convert it to a dense tensor first.")
    if tensor.is_quantized:
        raise TypeError(f"{label} is quantized; dequantize it first.")
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise ValueError(
            f"{label} has no values yet. Create them first: run a lazy module once, or move a "
            "model off the meta device."
        )
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        raise TypeError(f"{label} is a {type(tensor).__name__}; pass the plain tensor inside it.")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError(f"{label} has a forward-mode tangent, which would be lost; use backward().")
    return tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether the values lie in the CPU's memory as they read, with no sign flip pending."""
    return tensor.is_cpu and not tensor.is_neg() and not tensor.is_conj()


def _is_ordinary(tensor: Any) -> bool:
    """The common case, which needs neither `check_tensor` nor a copy."""
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and is_plain(tensor)
        and tensor.is_contiguous()
        and forward_ad._current_level < 0
    )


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


def export(tensors: Sequence[Tensor | None]) -> list[Any]:
    if _HAS_EXCHANGE_API:
        return tensors if type(tensors) is list else list(tensors)
    return [None if tensor is None else _to_dlpack(tensor.detach()) for tensor in tensors]


def write_back(originals: list[Tensor], dense: list[Tensor]) -> list[Tensor]:
    for original, result in zip(originals, dense):  # noqa: B905  (strict costs 0.2 µs)
        if result is original:
            # Lets autograd notice that a value it saved has changed.
            increment_version(original)
        else:
            with torch.inference_mode(original.is_inference()):
                original.detach().copy_(result)
    return originals


class TensorRequests(Requests[Tensor]):
    export = staticmethod(export)
    write_back = staticmethod(write_back)

    def is_direct(self, tensor: Any) -> bool:
        return _HAS_EXCHANGE_API and _is_ordinary(tensor) and not tensor.requires_grad

    def note_write(self, tensor: Tensor) -> None:
        increment_version(tensor)

    def dense(self, tensor: Any, in_place: bool) -> Tensor:
        if _is_ordinary(tensor) or (is_plain(check_tensor(tensor)) and tensor.is_contiguous()):
            dense: Tensor = tensor
            return dense
        if in_place and any(
            n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise ValueError(
                "tensor is expanded, so its elements share memory and cannot be written in place; "
                "clone it, or use the form that is not in place."
            )
        return row_major_copy(tensor)

    def empty_like(self, dense: Tensor) -> Tensor:
        return torch.empty_like(dense)

    def move_like(self, result: Tensor, original: Tensor) -> Tensor:
        return result if original.is_cpu else result.to(original.device)

    def from_bytes(self, data: NDArray[np.uint8], rows: int, like: Tensor) -> Tensor:
        shape = (rows, *like.shape[1:])
        if data.size == 0:
            return like.new_empty(shape)
        # Not a view, which autograd would forbid the caller to change in place.
        storage = torch.from_numpy(data).untyped_storage()
        return like.new_empty(0).set_(storage, 0, shape, ())

    def from_counts(self, counts: list[int]) -> Tensor:
        return torch.tensor(counts, dtype=torch.int64, device="cpu")


requests = TensorRequests()
