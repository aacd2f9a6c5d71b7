"""Sends tensors in a smaller form."""

import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from distopt.collectives.arguments import Adasum, ReduceOp

T = TypeVar("T")


class Compressor(Protocol):
    """What `compression=` takes: a member of `Compression`, or any object with these methods.

    The compressed tensors are what is reduced, so they need one shape and meaning on all ranks.
    """

    def compress(self, tensor: Any, /) -> tuple[Any, Any]:
        """Returns the tensor to send, and whatever `decompress` needs to know."""

    def decompress(self, tensor: Any, context: Any, /) -> Any:
        """Turns the reduced tensor back."""


class NoCompression:
    __module__, __qualname__ = "distopt", "Compression.none"  # what a pickle names

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, context: Any) -> Any:
        return tensor


@dataclass(frozen=True)
class Cast:
    """Takes the tensors of any framework. Where it can, the core converts instead (`wire_of`)."""

    wire: str

    def compress(self, tensor: Any) -> tuple[Any, Any]:
        tensor = tensor if hasattr(tensor, "dtype") else np.asarray(tensor)
        is_float = "float" in _name_of(tensor.dtype)
        return _cast(tensor, self.wire) if is_float else tensor, tensor.dtype

    def decompress(self, tensor: Any, dtype: Any) -> Any:
        return _cast(tensor, _name_of(dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (Compression, name_of_built_in(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of format 1 hold one field, which may be a framework's own dtype."""
        [dtype] = state.values()
        object.__setattr__(self, "wire", _name_of(dtype))


_ArrayCast = Cast  # as pickles of format 1 call it


class Compression:
    """Sends floating-point tensors in 16 bits, which rounds them. Others are left as they are."""

    __module__ = "distopt"  # what a pickle names

    none: Compressor = NoCompression
    fp16: Compressor = Cast("float16")
    bf16: Compressor = Cast("bfloat16")


BUILT_IN: dict[str, Compressor] = {
    name: getattr(Compression, name) for name in ("none", "fp16", "bf16")
}


def name_of_built_in(compression: Compressor) -> str | None:
    return next((name for name, known in BUILT_IN.items() if known == compression), None)


def check_compression(compression: Any) -> Compressor:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise TypeError(
            "compression must be one of Compression's members, or have compress and decompress "
            f"methods, but is {compression!r}."
        )
    checked: Compressor = compression
    return checked


def wire_of(compression: Compressor, op: ReduceOp) -> str | None:
    """The type that the core converts to as it reduces, if that can take the compressor's place."""
    return compression.wire if isinstance(compression, Cast) and op is not Adasum else None


def run_compressed(
    compression: Compressor, tensors: Sequence[T], collective: Callable[[list[T]], list[T]]
) -> list[T]:
    pairs = list(map(compression.compress, tensors))
    results = collective([sent for sent, _ in pairs])
    return list(map(compression.decompress, results, [context for _, context in pairs]))


def _name_of(dtype: Any) -> str:
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def _cast(tensor: Any, dtype: str) -> Any:
    if (torch := sys.modules.get("torch")) and torch.is_tensor(tensor):
        return tensor.to(getattr(torch, dtype))
    if (tf := sys.modules.get("tensorflow")) and tf.is_tensor(tensor):
        return tf.cast(tensor, dtype)
    return tensor.astype(_bfloat16() if dtype == "bfloat16" else dtype)


def _bfloat16() -> Any:
    try:
        return importlib.import_module("ml_dtypes").bfloat16
    except ImportError as error:
        raise ImportError(
            "NumPy has no bfloat16, so this use of Compression.bf16 needs `pip install ml_dtypes`."
        ) from error
