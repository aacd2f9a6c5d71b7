"""How the replica's check reads PyTorch's tensors, without making the host wait for a GPU."""

import enum
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from distopt import _core
from distopt.torch.memory import bytes_of, dense_on_device, export, is_on_host, row_major_copy
from distopt.torch.tensors import has_plain_values
from distopt.training.active import Table
from distopt.training.comparison import Array

_ROW_BYTES = 4 << 10
_BATCH_BYTES = 32 << 20  # the most that is copied on a device at a time


class TorchTensors:
    """A device's tensors are joined and summed there, in a few launches however many they are."""

    def __init__(self) -> None:
        self._pieces: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
        self._piece_bytes = 0
        self._sums: list[_Sums] = []
        self._earlier_sums: list[_Sums] = []

    def convert(self, value: Any, first: float, last: float) -> Any:
        if isinstance(value, enum.Enum):
            return value.name
        if (tensor := _dense(value)) is None:
            return None
        memory = bytes_of(dense_on_device(tensor))
        if is_on_host(tensor):
            return export([memory])
        begin, end = (math.ceil(share * len(memory)) for share in (first, last))
        for piece in memory[begin:end].split(_BATCH_BYTES):
            if self._piece_bytes + len(piece) > _BATCH_BYTES:
                self._launch()
            self._pieces[piece.device].append(piece)
            self._piece_bytes += len(piece)
        return tuple(tensor.shape)

    def collect(self, waits: bool) -> int:
        if not (self._pieces or self._sums or self._earlier_sums):
            return 0
        self._launch()
        due = self._sums if waits else self._earlier_sums
        self._earlier_sums, self._sums = [] if waits else self._sums, []
        return _core.fingerprint([sums.read() for sums in due]) if due else 0

    def as_array(self, value: Any) -> Array | None:
        if (tensor := _dense(value)) is None:
            return None
        is_float = tensor.is_floating_point() or tensor.is_complex()
        wide = torch.complex64 if tensor.is_complex() else torch.float32
        dtype = wide if is_float and tensor.dtype.itemsize < wide.itemsize else tensor.dtype

        def read() -> Table:
            return row_major_copy(tensor).to(dtype).numpy()

        def write(values: Table) -> None:
            # Unseen by autograd: a graph that is still to be run may have saved the tensor.
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(torch.from_numpy(values))

        return Array(read, write, torch.finfo(tensor.dtype).eps if is_float else 0.0)

    def _launch(self) -> None:
        self._sums += map(_Sums, self._pieces.values())
        self._pieces.clear()
        self._piece_bytes = 0


class _Sums:
    """Of the rows and of the columns of some memory, on their way to the host."""

    def __init__(self, pieces: list[Tensor]) -> None:
        padding = pieces[0].new_zeros(_ROW_BYTES - sum(map(len, pieces)) % _ROW_BYTES)
        words = torch.cat([*pieces, padding]).view(-1, _ROW_BYTES).view(torch.int32)
        sums = torch.cat([words.sum(0), words.sum(1)])
        self._values = sums.to("cpu", non_blocking=sums.is_cuda)
        self._copied = (
            torch.cuda.current_stream(sums.device).record_event() if sums.is_cuda else None
        )

    def read(self) -> Table:
        if self._copied:
            self._copied.synchronize()
        return self._values.numpy()


def fingerprint_now(value: Any, last: float = 1.0) -> int:
    """Up to the share `last` of each tensor. The host waits for those on a device."""
    tensors = TorchTensors()
    return _core.fingerprint(value, 0.0, last, tensors.convert) ^ tensors.collect(waits=True)


def _dense(value: Any) -> Tensor | None:
    if isinstance(value, Tensor) and value.is_sparse:
        value = value.detach().coalesce().values()
    return value.detach() if has_plain_values(value) else None
