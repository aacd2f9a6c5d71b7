"""The adapter for NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distopt.collectives.requests import Requests

Array = NDArray[Any]

_ADDED_BY_A_LIBRARY = 2  # dtype.isbuiltin for ml_dtypes' bfloat16 and 8-bit floats
# By identity, since a dtype that is equal to one of these may carry a byte-order mark.
_PLAIN = {id(dtype): dtype for dtype in map(np.dtype, "?bhilqBHILQefdgFDG")}


class ArrayRequests(Requests[Array]):
    plain_type = np.ndarray

    def dense(self, tensor: Any, in_place: bool) -> Array:
        array = tensor if type(tensor) is np.ndarray else _as_array(tensor, in_place)
        flags, dtype = array.flags, array.dtype
        if id(dtype) in _PLAIN and flags.carray:
            return array
        if dtype.kind not in "biufc" and dtype.isbuiltin != _ADDED_BY_A_LIBRARY:
            raise TypeError(f"tensor must hold numbers or bools, but has dtype {dtype}.")
        if in_place and not flags.writeable:
            raise ValueError("tensor is read-only; copy it, or use the form that is not in place.")
        if not dtype.isnative:
            array = array.astype(dtype.newbyteorder("="))
        # A view by the type's own code drops the byte-order mark that an equal dtype may carry.
        return np.require(array, requirements=["C", "A"]).view(np.dtype(array.dtype.type))

    def export(self, tensors: list[Array]) -> list[Any]:
        return [
            (array.view(f"u{array.itemsize}"), array.dtype.name)
            if array.dtype.isbuiltin == _ADDED_BY_A_LIBRARY
            else array
            for array in tensors
        ]

    def empty_like(self, dense: Array) -> Array:
        return np.empty(dense.shape, dense.dtype)

    def write_back(self, originals: list[Array], dense: list[Array]) -> list[Array]:
        for original, result in zip(originals, dense):  # noqa: B905  (strict costs 0.2 µs)
            if result is not original:
                np.copyto(original, result)
        return originals

    def move_like(self, result: Array, original: Array) -> Array:
        return result

    def from_bytes(self, data: NDArray[np.uint8], rows: int, like: Array) -> Array:
        return data.view(like.dtype).reshape(rows, *like.shape[1:])

    def from_counts(self, counts: list[int]) -> Array:
        return np.array(counts, np.int64)


def _as_array(value: Any, in_place: bool) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("tensor is a masked array, whose mask would be lost; pass its .filled().")
    plain_data = () if in_place else (np.generic, int, float, complex, list, tuple)
    if not isinstance(value, (np.ndarray, *plain_data)):
        kind = type(value)
        adapter = "; use distopt.torch for it" if kind.__module__.startswith("torch") else ""
        raise TypeError(f"tensor must be a NumPy array, not {kind.__name__}{adapter}.")
    return np.asarray(value)
