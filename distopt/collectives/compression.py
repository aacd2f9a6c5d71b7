"""Sends tensors in a smaller form."""

from typing import Any, Protocol

import numpy as np


class Compressor(Protocol):
    """What `compression=` takes. The compressed tensors are what is reduced."""

    def compress(self, tensor: Any, /) -> tuple[Any, Any]:
        """Returns the tensor to send, and whatever `decompress` needs to know."""

    def decompress(self, tensor: Any, context: Any, /) -> Any: ...


class NoCompression:
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, context: Any) -> Any:
        return tensor


class _ArrayToFloat16:
    wire = "float16"

    @staticmethod
    def compress(array: Any) -> tuple[Any, Any]:
        array = np.asarray(array)
        return array.astype(np.float16) if array.dtype.kind == "f" else array, array.dtype

    @staticmethod
    def decompress(array: Any, dtype: Any) -> Any:
        return array.astype(dtype, copy=False)


class Compression:
    """The built-in compressors for NumPy arrays. They change floating-point arrays only."""

    none: Compressor = NoCompression
    fp16: Compressor = _ArrayToFloat16


def check_compression(compression: Any) -> Compressor:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be one of Compression's members, or have compress and decompress "
            f"methods, but is {compression!r}."
        )
    checked: Compressor = compression
    return checked
