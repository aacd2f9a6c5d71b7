"""What the built-in compressors round, and where."""

import functools
import itertools

import numpy as np
import pytest

import distopt
from collective_cases import assert_same
from distopt import Compression, _core
from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Average, Max, Sum
from distopt.world.lifecycle import current_world

WIRES = {"float16": Compression.fp16, "bfloat16": Compression.bf16}


def reduced(inputs, wire, op, prescale, postscale):
    dtype = inputs[0].dtype
    sent = [(values * dtype.type(prescale)).astype(wire).astype(np.float32) for values in inputs]
    total = functools.reduce(np.maximum if op is Max else np.add, sent)
    mean = total / np.float32(len(inputs) if op is Average else 1)
    return mean.astype(wire).astype(dtype) * dtype.type(postscale)


@pytest.mark.ranks
@pytest.mark.parametrize("counts", [(0, 1, 300, 9001, 400_003)], ids=["sizes"])
def test_each_contribution_and_the_result_are_rounded(counts):
    size, rank = distopt.size(), distopt.rank()
    ways = itertools.cycle([(Average, 1, 1), (Sum, 0.3, -2.5), (Max, 1, 1e-9), (Average, 3, 1e9)])
    for count, wire, dtype in itertools.product(counts, WIRES, ("float32", "float64")):
        # Multiples of 1/4096, whose sums float32 holds exactly, in whatever order.
        inputs = np.random.default_rng(count).integers(-9999, 9999, (size, count)) / 4096
        inputs = inputs.astype(dtype)
        for op, prescale, postscale in itertools.islice(ways, 3 if count < 10_000 else 1):
            prescale = prescale if dtype == "float32" else 0.5  # ml_dtypes rounds a double twice
            expected = reduced(inputs, wire, op, prescale, postscale)
            how = {"op": op, "prescale_factor": prescale, "postscale_factor": postscale}
            parts = np.split(inputs[rank], [count // 3])
            results = distopt.grouped_allreduce(parts, compression=WIRES[wire], **how)
            assert_same(np.concatenate(results), expected)
            if not current_world().spans_hosts:
                share = distopt.reducescatter(inputs[rank], compression=WIRES[wire], **how)
                assert_same(share, np.array_split(expected, size)[rank])


@pytest.mark.ranks(1)
def test_every_instruction_set_rounds_as_numpy_does():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = np.append((halves[1:] + halves[:-1]) / 2, [65520, 1e300, 1e-300, np.inf, np.nan])
    doubles = np.concatenate([ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)])
    floats = np.random.default_rng(0).integers(2**32, size=99_999, dtype=np.uint32).view("f4")
    names = _core.instruction_sets()
    try:
        for name in names:
            _core.use_instruction_set(name)
            for values, wire in [(doubles, "float16"), *((floats, wire) for wire in WIRES)]:
                with np.errstate(all="ignore"):
                    expected = values.astype(wire).astype(values.dtype)
                assert_same(distopt.allreduce(values, compression=WIRES[wire]), expected)
    finally:
        _core.use_instruction_set(names[-1])


@pytest.mark.ranks(3, 4)
def test_only_what_cannot_travel_overflows():
    for count in (4, 50_000):
        values = np.full(count, 60_000, np.float32)
        values[:3] = (1e5, -np.inf, np.nan) if distopt.rank() == 1 else 0
        result = distopt.allreduce(values, compression=Compression.fp16)
        assert_same(result[:4], np.float32([np.inf, -np.inf, np.nan, 60_000]))
        values[:] = 2**30
        scales = {"prescale_factor": 2**-20, "postscale_factor": 2**20}
        assert_same(distopt.allreduce(values, compression=Compression.fp16, **scales), values)


@pytest.mark.ranks(2)
def test_a_large_total_weight_does_not_underflow():
    for count in (4, 50_000):
        values = np.full(count, 3 * 2.0**-10, np.float32)
        request = _core.Request(ALLREDUCE, [values], None, "", Average, 1.0, 2.0**30)
        request.wire, request.weighted, request.sums = "float16", True, (2.0**30, 0, 0, 0)
        current_world().engine.run(request)
        assert (values == 3 * 2.0**-10).all()


@pytest.mark.ranks(2)
def test_a_compressor_of_ones_own():
    class Tenths:
        wire = "copper"

        def compress(self, array):
            return np.rint(array * 10).astype(np.int16), array.dtype

        def decompress(self, array, dtype):
            return array.astype(dtype) / 10

    result = distopt.allreduce(np.array([0.26, -1.01]), op=Sum, compression=Tenths())
    assert result.tolist() == [0.6, -2]
