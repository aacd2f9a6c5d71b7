"""PyTorch's tensors in a commit. The copies stay on their devices."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.elastic.arrays import Form, Kind
from distopt.torch import launches
from distopt.torch.memory import bytes_of, readable
from distopt.torch.tensors import has_plain_values
from distopt.world.objects import Bytes


class Tensors(Kind):
    name = "torch"

    def owns(self, value: Any) -> bool:
        return has_plain_values(value)

    def identity(self, array: Tensor) -> Hashable:
        return array.data_ptr() or id(array), array.dtype, array.shape, array.stride()

    def form(self, array: Tensor) -> Form:
        dtype = str(array.dtype).removeprefix("torch.")
        return Form(self.name, dtype, tuple(array.shape), array.device.type)

    @torch.no_grad()
    def copy(self, arrays: Sequence[Tensor], spares: Sequence[Any]) -> list[Tensor]:
        with torch.inference_mode(False):
            copies = [
                spare if _fits(spare, array) else torch.empty_like(array, requires_grad=False)
                for array, spare in zip(arrays, spares, strict=True)
            ]
        sources = dict(zip(map(id, copies), arrays, strict=True))
        for alike in launches.alike(copies):
            torch._foreach_copy_(alike, [sources[id(each)] for each in alike])
        return copies

    def to_bytes(self, array: Tensor) -> Bytes:
        return bytes_of(readable(array.detach(), keep_layout=False)).numpy()

    def from_bytes(self, data: Bytes, form: Form) -> Tensor:
        tensor = torch.empty(form.shape, dtype=getattr(torch, form.dtype), device="cpu")
        bytes_of(tensor).numpy()[:] = data
        return tensor.cuda() if form.device == "cuda" and torch.cuda.is_available() else tensor


def _fits(spare: Any, array: Tensor) -> bool:
    return (
        type(spare) is Tensor
        and spare.shape == array.shape
        and spare.dtype is array.dtype
        and spare.device == array.device
    )
