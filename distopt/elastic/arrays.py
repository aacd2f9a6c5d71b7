"""What a commit needs of each framework's tensors."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from distopt.world.objects import Bytes


class Form(NamedTuple):
    """With its bytes, all that there is to an array."""

    kind: str
    dtype: str
    shape: tuple[int, ...]
    device: str = "cpu"


class Kind(ABC):
    name: str

    @abstractmethod
    def owns(self, value: Any) -> bool: ...

    @abstractmethod
    def identity(self, array: Any) -> Hashable:
        """The same for two views of the same elements, such as tied weights."""

    @abstractmethod
    def form(self, array: Any) -> Form: ...

    @abstractmethod
    def copy(self, arrays: Sequence[Any], spares: Sequence[Any]) -> list[Any]:
        """Each into its spare, if that is an array of the same form."""

    @abstractmethod
    def to_bytes(self, array: Any) -> Bytes:
        """In row-major order, without a copy where that can be."""

    @abstractmethod
    def from_bytes(self, data: Bytes, form: Form) -> Any: ...


class _NumPy(Kind):
    name = "numpy"

    def owns(self, value: Any) -> bool:
        if type(value) is not np.ndarray or not value.dtype.isnative:
            return False
        return value.dtype.kind in "biufc" or value.dtype.type.__module__ == "ml_dtypes"

    def identity(self, array: Any) -> Hashable:
        return id(array)

    def form(self, array: Any) -> Form:
        return Form(self.name, array.dtype.name, array.shape)

    def copy(self, arrays: Sequence[Any], spares: Sequence[Any]) -> list[Any]:
        copies = []
        for array, spare in zip(arrays, spares, strict=True):
            fits = self.owns(spare) and (spare.dtype, spare.shape) == (array.dtype, array.shape)
            copies.append(spare if fits else np.empty(array.shape, array.dtype))
            np.copyto(copies[-1], array)
        return copies

    def to_bytes(self, array: Any) -> Bytes:
        data: Bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return data

    def from_bytes(self, data: Bytes, form: Form) -> Any:
        return data.view(form.dtype).reshape(form.shape)


KINDS: dict[str, Kind] = {"numpy": _NumPy()}  # an adapter adds its own


def kind_of(value: Any) -> Kind | None:
    return next((kind for kind in KINDS.values() if kind.owns(value)), None)
