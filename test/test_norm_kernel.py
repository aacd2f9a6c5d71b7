"""The core's norms, against exactly rounded sums."""

import math

import numpy as np
import pytest
import torch

from distopt import _core
from kernel_support import FLOATS, each_way

SIZES = [0, 1, 31, 32, 33, 4095, 4097, 140_001]
POWERS = [1, 2, 3, 0.5, 2.5, 1.7, math.inf]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("power", POWERS)
def test_norms_are_accurate_and_the_same_every_way(dtype, power):
    torch.manual_seed(0)
    tensors = [torch.randn(size, dtype=dtype) for size in SIZES]
    [first, *others] = each_way(lambda threads: _core.norms(tensors, power, threads))
    assert all(other == first for other in others)
    for tensor, result in zip(tensors, first, strict=True):
        sizes = np.abs(tensor.to(torch.complex128).numpy())
        wanted = sizes.max(initial=0) if power == math.inf else math.fsum(sizes**power)
        assert result == pytest.approx(wanted, rel=1e-14)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64], ids=str)
@pytest.mark.parametrize("power", POWERS)
def test_nan_beats_infinity_wherever_it_lies(dtype, power):
    tensors = [torch.ones(9001, dtype=dtype) for _ in range(4)]
    for tensor, position in zip(tensors, [0, 4100, 9000], strict=False):
        tensor[position] = -math.nan
    for tensor in tensors:
        tensor[5000] = -math.inf
    for results in each_way(lambda threads: _core.norms(tensors, power, threads)):
        assert list(map(str, results)) == ["nan", "nan", "nan", "inf"]


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_squares_neither_overflow_nor_vanish(dtype):
    limits = torch.finfo(dtype)
    values = [limits.max, limits.smallest_normal * limits.eps]
    tensors = [torch.full((64,), value, dtype=dtype) for value in values]
    assert _core.norms(tensors, 2) == [64 * value**2 for value in values]


def test_norms_take_any_dense_layout_and_numpy():
    values = torch.arange(24.0).view(2, 3, 4)
    assert _core.norms([values.permute(2, 0, 1), values.numpy(), values[1, 1, 1]], 1) == [
        276,
        276,
        17,
    ]


def test_norms_refuse_what_they_cannot_read():
    with pytest.raises(_core.NeedsCopy):
        _core.norms([torch.ones(8)[::2]], 2)
    with pytest.raises(TypeError, match=r"tensors\[1\] is int64"):
        _core.norms([torch.ones(2), torch.arange(2)], 2)
    for power in (0, -1, math.nan):
        with pytest.raises(ValueError, match="positive"):
            _core.norms([], power)
