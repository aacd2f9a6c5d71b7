"""Seeded tensors for the collectives' tests, and NumPy's answers.

Every rank draws all ranks' values from one seed, so a reference needs no communication.
"""

import functools
import importlib
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from distopt import Average, Max, Min, Product, Sum

OPS = (Average, Sum, Min, Max, Product)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
LAYOUTS = ("contiguous", "transposed", "strided", "offset")

on_each_adapter = pytest.mark.parametrize("adapter", ["numpy", "torch"])


class NumPy:
    module = "distopt"
    dtypes = ("bool", *INTEGERS, *FLOATS, "longdouble", "complex64", "complex128", "clongdouble")

    def wrap(self, array):
        return array

    def values(self, tensor):
        assert type(tensor) is np.ndarray
        return tensor


class Torch:
    module = "distopt.torch"
    dtypes = ("bool", *INTEGERS, *FLOATS, "complex64", "complex128")

    def wrap(self, array):
        """Over the same memory, with the same strides."""
        import torch

        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def values(self, tensor):
        import torch

        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()


def load(adapter):
    """The adapter's module, and how to convert its tensors."""
    kind = {"numpy": NumPy, "torch": Torch}[adapter]()
    return importlib.import_module(kind.module), kind


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw_shape(rng, fewest_axes=0):
    sizes = [0, 1, 1, 2, 2, 3, 3, 5, 5, 8, 17]
    return tuple(pick(rng, sizes) for _ in range(rng.integers(fewest_axes, 4)))


def draw(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    values = rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype.kind == "c" else 0)
    return np.asarray(values).astype(dtype)


def laid_out(array, layout):
    """A copy with equal values."""
    if layout == "transposed":
        return array.copy(order="F")
    if layout == "strided" and array.ndim:
        copy = np.zeros((*array.shape[:-1], 2 * array.shape[-1]), array.dtype)[..., ::2]
    else:
        first = int(layout == "offset")
        copy = np.zeros(array.size + first, array.dtype)[first:].reshape(array.shape)
    copy[...] = array
    return copy


def ops_for(dtype):
    kind = np.dtype(dtype).kind
    return {"b": OPS[1:], "c": (Average, Sum, Product)}.get(kind, OPS)


def assert_same(actual, expected):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.name == "bfloat16":
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)


def assert_reduced(actual, inputs, op, prescale=1.0, postscale=1.0):
    """Integers exactly; floats within the rounding error of their arithmetic."""
    dtype, size = inputs[0].dtype, len(inputs)
    if dtype.kind == "b":
        return assert_same(actual, (np.any if op in (Sum, Max) else np.all)(inputs, axis=0))
    if dtype.kind in "iu":
        return assert_same(actual, _reduce_integers(inputs, op, prescale, postscale))
    assert (actual.dtype, actual.shape) == (dtype, inputs[0].shape)
    stack = _widen(np.stack(inputs)) * prescale
    combine = {Min: np.min, Max: np.max, Product: np.prod}.get(op, np.sum)
    factor = np.longdouble(postscale) / (size if op is Average else 1)
    exact = combine(stack, axis=0) * factor
    magnitude = abs(stack).sum(axis=0) * abs(factor) if op in (Sum, Average) else abs(exact)
    stored = (ml_dtypes if dtype.name == "bfloat16" else np).finfo(dtype)
    computed = np.finfo(np.float32) if dtype.itemsize == 2 else stored
    # 16-bit floats are rounded once, however many ranks there are.
    bound = 2 * (size + 1) * computed.eps * magnitude + abs(exact) * float(stored.eps) / 2
    assert np.all(abs(_widen(actual) - exact) <= bound + float(stored.smallest_subnormal))
    return None


def _widen(array):
    if array.dtype.itemsize == 2:
        array = array.astype(np.float32)
    return array.astype(np.result_type(array.dtype, np.longdouble))


def _reduce_integers(inputs, op, prescale, postscale):
    combine = {Min: min, Max: max, Product: math.prod}.get(op, sum)
    factor = Fraction(postscale) / (len(inputs) if op is Average else 1)
    scale = functools.partial(map, lambda value: int(value * Fraction(prescale)))
    columns = zip(*(array.ravel().tolist() for array in inputs), strict=True)
    results = [int(combine(scale(column)) * factor) % 2**64 for column in columns]
    return np.array(results, np.uint64).astype(inputs[0].dtype).reshape(inputs[0].shape)
