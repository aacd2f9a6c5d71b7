"""Sends tensors in a smaller form."""

import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np

from distopt.base.checks import check_integer
from distopt.collectives.arguments import Adasum, Average, ReduceOp

T = TypeVar("T")

_MOST_RANK = 1 << 12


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


class Lossy:
    """Feeds its error back into the next update, for which it needs an optimizer's memory."""

    def compress(self, tensor: Any, context: Any = None) -> NoReturn:
        raise TypeError(
            f"{self!r} keeps what it has left out for the next update, so only a "
            "DistributedOptimizer takes it. Use Compression.bf16 here."
        )

    decompress = compress


@dataclass(frozen=True)
class Int8(Lossy):
    def __repr__(self) -> str:
        return "Compression.int8"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (Compression, "int8")


@dataclass(frozen=True)
class PowerSgd(Lossy):
    rank: int
    start: int

    def __repr__(self) -> str:
        return f"Compression.powersgd(rank={self.rank}, start={self.start})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Compression.powersgd, (self.rank, self.start)


class Compression:
    """Sends floating-point tensors in a smaller form. Others are left as they are.

    `fp16` and `bf16` round them to 16 bits. `int8` and `powersgd` are for optimizers, which add
    what one update has lacked to the next.
    """

    __module__ = "distopt"  # what a pickle names

    none: Compressor = NoCompression
    fp16: Compressor = Cast("float16")
    bf16: Compressor = Cast("bfloat16")
    int8: Compressor = Int8()

    @staticmethod
    def powersgd(rank: int = 4, start: int = 10) -> Compressor:
        """Sends each matrix as two factors of that `rank`, after `start` exact updates."""
        return PowerSgd(
            check_integer("rank", rank, 1, _MOST_RANK), check_integer("start", start, 0, 2**31 - 1)
        )

    powersgd.__func__.__module__ = "distopt"  # type: ignore[attr-defined]


BUILT_IN: dict[str, Compressor] = {
    name: getattr(Compression, name) for name in ("none", "fp16", "bf16", "int8")
}


def name_of_built_in(compression: Compressor) -> str | None:
    return next((name for name, known in BUILT_IN.items() if known == compression), None)


def check_compression(compression: Any, op: ReduceOp = Average) -> Compressor:
    if isinstance(compression, Lossy) and op is not Average:
        raise ValueError(f"{compression!r} needs op=Average, not op={op.name}.")
    if compression is Compression.powersgd:
        raise TypeError("Call it, as in compression=Compression.powersgd(rank=4).")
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
