"""How the ranks' gradients are combined. An adapter supplies the allreduce."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from distopt.collectives.arguments import ReduceOp
from distopt.collectives.compression import (
    Compressor,
    Int8,
    Lossy,
    NoCompression,
    PowerSgd,
    run_compressed,
    wire_of,
)
from distopt.training.lossy import Int8Reducer, LossyReducer
from distopt.training.power_sgd import PowerSgdReducer
from distopt.world.process_sets import ProcessSet

T = TypeVar("T")
Allreduce = Callable[[dict[int, T]], dict[int, T]]


class Reducer(ABC):
    """An optimizer keeps its reducer, which can therefore keep state from one step to the next.

    Attributes:
        wire: The type that the core converts floats to while they travel, if any.
        is_plain: Whether `reduce` is just one allreduce of the gradients as they are. An adapter
            may then make that allreduce by itself: in place, in buckets, during backward, or
            twice. Any other reducer must see each gradient once, and only a final one.
    """

    wire: str | None = None
    is_plain = False

    @abstractmethod
    def reduce(self, gradients: dict[int, T], allreduce: Allreduce[T]) -> dict[int, T]:
        """Combines dense gradients, which are keyed by the position of their parameter.

        All ranks pass the same keys and shapes. `allreduce` applies the op, the ranks' weights and
        `wire`, and may overwrite what it is given.
        """


@dataclass
class Mean(Reducer):
    """Or whatever else the op is. It is exact, unless it casts to a `wire`."""

    wire: str | None = None
    is_plain = True

    def reduce(self, gradients: dict[int, T], allreduce: Allreduce[T]) -> dict[int, T]:
        return allreduce(gradients)


@dataclass
class Compressed(Reducer):
    """Reduces what a compressor makes of each gradient. The compressor may keep state."""

    compressor: Compressor

    def reduce(self, gradients: dict[int, T], allreduce: Allreduce[T]) -> dict[int, T]:
        def in_order(compressed: list[T]) -> list[T]:
            return list(allreduce(dict(zip(gradients, compressed, strict=True))).values())

        results = run_compressed(self.compressor, list(gradients.values()), in_order)
        return dict(zip(gradients, results, strict=True))


def reducer_for(compression: Compressor, op: ReduceOp) -> Reducer:
    """With a lossy compression, it is the one for what that does not take."""
    wire = wire_of(compression, op)
    is_plain = wire or compression is NoCompression or isinstance(compression, Lossy)
    return Mean(wire) if is_plain else Compressed(compression)


def lossy_reducer_for(compression: Compressor, process_set: ProcessSet) -> LossyReducer | None:
    if isinstance(compression, PowerSgd):
        return PowerSgdReducer(process_set, compression)
    return Int8Reducer(process_set) if isinstance(compression, Int8) else None
