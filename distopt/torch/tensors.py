"""The adapter for PyTorch's tensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from distopt.collectives.arguments import check_name
from distopt.collectives.calls import Call
from distopt.collectives.requests import Requests
from distopt.torch.distributed import Transfer, channel_of, uses_torch_distributed
from distopt.torch.memory import (
    HAS_EXCHANGE_API,
    dense_on_device,
    export,
    is_plain,
    row_major_copy,
)
from distopt.world.lifecycle import current_world
from distopt.world.process_sets import ProcessSet, group_of

Result = TypeVar("Result")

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


def has_plain_values(tensor: Any) -> TypeGuard[Tensor]:
    """Whether it is a tensor that `check_tensor` would not refuse for its kind."""
    return (
        isinstance(tensor, Tensor)
        and type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    )


def _is_ordinary(tensor: Any) -> bool:
    """The common case, which needs neither `check_tensor` nor a copy."""
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and tensor.is_cpu
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_neg() or tensor.is_conj())
        and tensor.is_contiguous()
        and forward_ad._current_level < 0
    )


def write_back(originals: list[Tensor], dense: list[Tensor]) -> list[Tensor]:
    for original, result in zip(originals, dense):  # noqa: B905  (strict costs 0.2 µs)
        if result is original:
            # Lets autograd notice that a value it saved has changed.
            increment_version(original)
        else:
            with torch.inference_mode(original.is_inference()):
                # torch refuses to write to an expanded tensor, as some buffers are.
                once = tuple(slice(None if step else 1) for step in original.stride())
                original.detach()[once].copy_(result[once])
    return originals


def _check_writable(tensor: Tensor) -> Tensor:
    if any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError(
            "tensor is expanded, so its elements share memory and cannot be written in place; "
            "clone it, or use the form that is not in place."
        )
    return tensor


def _on_device(tensor: Any, in_place: bool) -> Tensor:
    dense = dense_on_device(check_tensor(tensor))
    if in_place and dense is not tensor:
        _check_writable(tensor)
    return dense


def _call(
    transfer: Transfer, process_set: ProcessSet, finish: Callable[[], Result]
) -> Call[Result]:
    group = group_of(process_set)
    call = Call(group.engine, transfer.kind, transfer.name, transfer, finish)
    call.engine = channel_of(group)
    return call


class TensorRequests(Requests[Tensor]):
    export = staticmethod(export)
    write_back = staticmethod(write_back)

    def is_direct(self, tensor: Any) -> bool:
        return (
            HAS_EXCHANGE_API
            and _is_ordinary(tensor)
            and not tensor.requires_grad
            and current_world().settings.transport != "torch"
        )

    def note_write(self, tensor: Tensor) -> None:
        increment_version(tensor)

    def dense(self, tensor: Any, in_place: bool) -> Tensor:
        if _is_ordinary(tensor) or (is_plain(check_tensor(tensor)) and tensor.is_contiguous()):
            dense: Tensor = tensor
            return dense
        return row_major_copy(_check_writable(tensor) if in_place else tensor)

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

    def _same_shape(
        self,
        kind: int,
        tensors: list[Tensor],
        in_place: bool,
        name: str | None,
        details: Sequence[Any],
        process_set: ProcessSet,
    ) -> Call[list[Tensor]]:
        if not uses_torch_distributed(tensors, process_set):
            return super()._same_shape(kind, tensors, in_place, name, details, process_set)
        inputs = [_on_device(tensor, in_place) for tensor in tensors]
        if in_place:
            transfer = Transfer(kind, inputs, None, check_name(name), *details)
            return _call(transfer, process_set, lambda: write_back(tensors, inputs))
        outputs = [tensor.new_empty(tensor.shape) for tensor in inputs]
        transfer = Transfer(kind, inputs, outputs, check_name(name), *details)
        return _call(transfer, process_set, lambda: outputs)

    def _new_rows(
        self,
        kind: int,
        tensors: list[Tensor],
        name: str | None,
        details: Sequence[Any],
        process_set: ProcessSet,
    ) -> Call[list[tuple[Tensor, list[int]]]]:
        if not uses_torch_distributed(tensors, process_set):
            return super()._new_rows(kind, tensors, name, details, process_set)
        inputs = [_on_device(tensor, False) for tensor in tensors]
        transfer = Transfer(kind, inputs, None, check_name(name), *details)
        return _call(transfer, process_set, transfer.take_rows)


requests = TensorRequests()


def nbytes_of(tensor: Tensor) -> int:
    return tensor.nbytes if has_plain_values(tensor) else 0
