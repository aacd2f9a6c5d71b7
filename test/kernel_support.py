"""What the tests of the norm and update kernels share."""

import torch

from distopt import _core

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def each_way(compute):
    """The results of `compute(threads)` on each instruction set, and on 1 and 3 threads."""
    names = _core.instruction_sets()
    results = []
    try:
        for name in names:
            _core.use_instruction_set(name)
            results.append(compute(1))
        return [*results, compute(3)]
    finally:
        _core.use_instruction_set(names[-1])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
