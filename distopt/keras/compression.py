"""The built-in compressors for Keras, which take the tensors of any backend."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from distopt.collectives.compression import Compressor, NoCompression, check_compression, wire_of

_FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Cast:
    dtype: str

    @property
    def wire(self) -> str:
        return self.dtype

    def compress(self, tensor: Any) -> tuple[Any, str]:
        dtype = _name_of(tensor.dtype)
        return _cast(tensor, self.dtype) if dtype in _FLOATS else tensor, dtype

    def decompress(self, tensor: Any, dtype: str) -> Any:
        return _cast(tensor, dtype)


class Compression:
    """Sends floating-point tensors in 16 bits, which rounds them. Others are left as they are."""

    none: Compressor = NoCompression
    fp16: Compressor = Cast("float16")
    bf16: Compressor = Cast("bfloat16")


BUILT_IN = {name: getattr(Compression, name) for name in ("none", "fp16", "bf16")}


def own_form_of(compressor: Any) -> Compressor:
    """Takes the other adapters' built-in compressors for the same as these."""
    if wire := wire_of(compressor):
        return Cast(wire)
    return check_compression(compressor)


def _name_of(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def _cast(tensor: Any, dtype: str) -> Any:
    if (tf := sys.modules.get("tensorflow")) and tf.is_tensor(tensor):
        return tf.cast(tensor, dtype)
    if (torch := sys.modules.get("torch")) and torch.is_tensor(tensor):
        return tensor.to(getattr(torch, dtype))
    return tensor.astype(np.dtype(dtype))
