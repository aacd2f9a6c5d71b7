"""Sends tensors in a smaller form."""

import importlib
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class Compressor(Protocol):
    """What `compression=` takes: a member of `Compression`, or any object with these methods.

    The compressed tensors are what is reduced, so they need one shape and meaning on all ranks.
    """

    def compress(self, tensor: Any, /) -> tuple[Any, Any]:
        """Returns the tensor to send, and whatever `decompress` needs to know."""

    def decompress(self, tensor: Any, context: Any, /) -> Any:
        """Turns the reduced tensor back."""


class NoCompression:
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, context: Any) -> Any:
        return tensor


@dataclass(frozen=True)
class _ArrayCast:
    wire: str

    def compress(self, array: Any) -> tuple[Any, Any]:
        array = np.asarray(array)
        if array.dtype.kind != "f":
            return array, array.dtype
        return array.astype(np.float16 if self.wire == "float16" else _bfloat16()), array.dtype

    def decompress(self, array: Any, dtype: Any) -> Any:
        return array.astype(dtype, copy=False)


class Compression:
    """Sends floating-point arrays in 16 bits, which rounds them. Others are left as they are."""

    none: Compressor = NoCompression
    fp16: Compressor = _ArrayCast("float16")
    bf16: Compressor = _ArrayCast("bfloat16")


def wire_of(compression: Compressor) -> str | None:
    """The type that the core converts to, in place of calling a built-in compressor, else None."""
    is_built_in = type(compression).__module__.startswith("distopt.")
    return getattr(compression, "wire", None) if is_built_in else None


def _bfloat16() -> Any:
    try:
        return importlib.import_module("ml_dtypes").bfloat16
    except ImportError as error:
        raise ImportError(
            "NumPy has no bfloat16, so this use of Compression.bf16 needs `pip install ml_dtypes`."
        ) from error


def check_compression(compression: Any) -> Compressor:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be one of Compression's members, or have compress and decompress "
            f"methods, but is {compression!r}."
        )
    checked: Compressor = compression
    return checked
