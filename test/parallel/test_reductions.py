"""allreduce and reducescatter against NumPy and exact arithmetic."""

import functools
import itertools

import numpy as np
import pytest

import distopt
from collective_cases import (
    LAYOUTS,
    NumPy,
    assert_reduced,
    assert_same,
    draw,
    draw_shape,
    laid_out,
    load,
    on_each_adapter,
    ops_for,
    pick,
)
from distopt import Average, Max, Min, Product, Sum, _core


def cases(kind, seed, fewest_axes=0):
    """All ranks' values, this rank's tensor, and the call's arguments, for each dtype and op."""
    rng, size, rank = np.random.default_rng(seed), distopt.size(), distopt.rank()
    for dtype, scaled in itertools.product(kind.dtypes, (False, True)):
        for op in ops_for(dtype):
            shape = draw_shape(rng, fewest_axes)
            inputs = [draw(rng, shape, dtype) for _ in range(size)]
            factors = (1.0, 1.0)
            if scaled and inputs[0].dtype.kind in "iu":
                inputs = [np.asarray(values % 11) for values in inputs]
                factors = pick(rng, [(2, 1), (0.5, 3.0), (1.0, 0.25)])
            elif scaled and dtype != "bool":
                factors = pick(rng, [(0.3, 1.0), (1.0, -1.7), (-0.5, 3)])
            layouts = [pick(rng, LAYOUTS) for _ in range(size)]
            tensor = kind.wrap(laid_out(inputs[rank], layouts[rank]))
            names = ("op", "prescale_factor", "postscale_factor")
            yield inputs, tensor, dict(zip(names, (op, *factors), strict=True))


@pytest.mark.ranks
@on_each_adapter
@pytest.mark.parametrize("form", ["allreduce", "allreduce_", "allreduce_async", "allreduce_async_"])
def test_allreduce_of_any_dtype_op_shape_and_layout(adapter, form):
    module, kind = load(adapter)
    results = []
    for inputs, tensor, arguments in cases(kind, seed=len(form)):
        result = getattr(module, form)(tensor, **arguments)
        result = module.synchronize(result) if "async" in form else result
        assert_reduced(kind.values(result), inputs, *arguments.values())
        if form.endswith("_"):
            assert result is tensor
        else:
            assert_same(kind.values(tensor), inputs[module.rank()])
        results.append(kind.values(result))
    for own, first in zip(results, module.broadcast_object(results), strict=True):
        assert_same(own, first)


@pytest.mark.ranks
@on_each_adapter
@pytest.mark.parametrize("form", ["reducescatter", "reducescatter_async"])
def test_reducescatter_of_any_dtype_op_shape_and_layout(adapter, form):
    module, kind = load(adapter)
    for inputs, tensor, arguments in cases(kind, seed=len(form), fewest_axes=1):
        result = getattr(module, form)(tensor, **arguments)
        result = module.synchronize(result) if "async" in form else result
        shares = [np.array_split(values, module.size())[module.rank()] for values in inputs]
        assert_reduced(kind.values(result), shares, *arguments.values())
        assert_same(kind.values(tensor), inputs[module.rank()])


@pytest.mark.ranks
@on_each_adapter
def test_groups_mix_dtypes_and_sizes(adapter):
    module, kind = load(adapter)
    rng, size, rank = np.random.default_rng(3), module.size(), module.rank()
    forms = ["allreduce", "allreduce_", "allreduce_async", "allreduce_async_"]
    for form, count in itertools.product([*forms, "reducescatter", "reducescatter_async"], (0, 25)):
        details = [(draw_shape(rng, 1), pick(rng, kind.dtypes[1:])) for _ in range(count)]
        details[3:3] = [((50_001,), "float32")] if count else []
        inputs = [[draw(rng, *detail) for _ in range(size)] for detail in details]
        tensors = [kind.wrap(laid_out(values[rank], pick(rng, LAYOUTS))) for values in inputs]
        results = getattr(module, f"grouped_{form}")(tensors, op=Sum)
        results = module.synchronize(results) if "async" in form else results
        for result, values in zip(results, inputs, strict=True):
            if "scatter" in form:
                values = [np.array_split(whole, size)[rank] for whole in values]
            assert_reduced(kind.values(result), values, Sum)


@pytest.mark.ranks(2, 3, 4, transports=["auto", "mpi"])
def test_sizes_around_every_boundary_sum_in_rank_order():
    size, rank = distopt.size(), distopt.rank()
    slots = [total // size // 64 * 64 for total in (32 << 10, 128 << 10, 1 << 20)]
    edges = {64, (32 << 10) // size, *slots, *(slot * size for slot in slots), 5 * slots[1] * size}
    rng = np.random.default_rng(0)
    wholes = [rng.standard_normal(max(edges), np.float32) for _ in range(size)]
    total = functools.reduce(np.add, wholes)
    for count in sorted(edge // 4 + step for edge in {*edges, 4 << 20} for step in (-1, 0, 1)):
        count = min(count, len(total))
        guarded = np.concatenate([wholes[rank][:count], np.float32([7])])
        share = distopt.reducescatter(guarded[:-1], op=Sum)
        assert np.array_equal(share, np.array_split(total[:count], size)[rank])
        distopt.allreduce_(guarded[:-1], op=Sum)
        assert np.array_equal(guarded[:-1], total[:count]) and guarded[-1] == 7


@pytest.mark.ranks(3)
def test_every_instruction_set_gives_the_same_bits():
    rng, names = np.random.default_rng(distopt.rank()), _core.instruction_sets()
    try:
        for dtype in NumPy.dtypes:
            values = draw(rng, 70_001, dtype)
            if dtype in ("float16", "bfloat16"):  # subnormals, infinities and NaNs too
                values[: 2**16] = rng.permutation(2**16).astype(np.uint16).view(dtype)
            for op, factor in itertools.product(ops_for(dtype), (1, 0.7)[: 1 + (dtype != "bool")]):
                results = []
                for name in names:
                    _core.use_instruction_set(name)
                    results.append(distopt.allreduce(values, op=op, prescale_factor=factor))
                for result in results[1:]:
                    assert_same(result, results[0])
    finally:
        _core.use_instruction_set(names[-1])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_rounds_to_nearest_even(dtype):
    rng = np.random.default_rng(0)
    inputs = [rng.permutation(2**16).astype(np.uint16).view(dtype) for _ in range(2)]
    with np.errstate(all="ignore"):
        expected = (inputs[0].astype(np.float32) + inputs[1].astype(np.float32)).astype(dtype)
        assert_same(distopt.allreduce(inputs[distopt.rank()], op=Sum), expected)


@pytest.mark.ranks(3)
def test_extreme_values():
    rank = distopt.rank()
    for op in (Min, Max):
        assert np.isnan(distopt.allreduce(np.where(np.arange(3) == rank, np.nan, 1), op=op)).all()
    for dtype in ("int8", "int64", "uint64"):
        ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        assert_same(distopt.allreduce(ends), ends)
    huge = np.full(99, 3e38, np.float32)
    assert np.allclose(distopt.allreduce(huge, prescale_factor=0.25, postscale_factor=4), huge)
    largest = np.array([65504], np.float16)
    assert_same(distopt.allreduce(largest), largest)
    assert distopt.allreduce(np.array([-2, -3, -3])[rank]) == -2
    assert distopt.allreduce(np.array(10), op=Max, postscale_factor=0.3) == 3


@pytest.mark.ranks(2)
def test_average_is_the_default_and_the_older_argument_works():
    value = np.array(2.0 * distopt.rank())
    assert distopt.allreduce(value) == distopt.allreduce(value, True) == 1
    assert distopt.allreduce(value, average=False) == 2
    assert distopt.reducescatter(np.full(2, value)).tolist() == [1]


@pytest.mark.ranks(2)
def test_unusual_arrays(tmp_path):
    base = np.arange(6.0)
    unaligned = np.zeros(49, np.uint8)[1:].view(np.float64)
    mapped = np.memmap(tmp_path / str(distopt.rank()), np.float64, "w+", shape=6)
    marked = np.zeros(6, np.dtype("f8").newbyteorder("<"))
    for array in (unaligned, mapped, marked, np.zeros(6, ">f8"), np.zeros(6)[::-1]):
        array[:] = base
        assert np.array_equal(distopt.allreduce(array, op=Sum), 2 * base)
        assert distopt.allreduce_(array, op=Sum) is array
        assert np.array_equal(array, 2 * base)
    assert distopt.allreduce(np.broadcast_to(3, (2, 2)), op=Sum).tolist() == [[6, 6], [6, 6]]
    assert distopt.allreduce([1.0, 2.0], op=Sum).tolist() == [2, 4]
    assert distopt.allreduce(distopt.rank(), op=Max) == 1


@pytest.mark.ranks(2)
def test_unusual_tensors():
    import torch

    module, _ = load("torch")
    base = torch.tensor([1 + 2j, 3 - 4j])
    for make in (
        lambda: base.clone().conj(),
        lambda: base.clone().conj().imag,
        lambda: base[:1].clone().conj().imag,
        lambda: base.to(torch.complex32),
        lambda: torch.nn.Parameter(torch.ones(3)),
        lambda: torch.arange(24.0).view(1, 2, 3, 4).to(memory_format=torch.channels_last),
        torch.inference_mode()(lambda: torch.ones(3)),
        torch.inference_mode()(lambda: torch.ones(3, 2).t()),
    ):
        tensor, expected = make(), 2 * make().detach().to(torch.complex64)
        for result in (module.allreduce(tensor, op=Sum), module.allreduce_(tensor, op=Sum)):
            assert result.dtype == tensor.dtype
            assert torch.equal(result.to(torch.complex64), expected)
    assert module.allreduce(torch.tensor(2).expand(3), op=Product).tolist() == [4, 4, 4]
    with torch.device("meta"):
        assert torch.equal(module.allreduce(base, op=Average), base)
        assert torch.equal(module.allgather(base)[2:], base)


@pytest.mark.ranks(2)
@on_each_adapter
def test_compression_rounds_floats_only(adapter):
    module, kind = load(adapter)
    floats, integers = np.float32([1.0001, 3.14159]), np.array([2**40 + 1, 3])
    tensors, fp16 = [kind.wrap(floats), kind.wrap(integers)], module.Compression.fp16
    rounded = floats.astype(np.float16).astype(np.float32)
    results = module.grouped_allreduce(tensors, compression=fp16)
    assert_same(kind.values(results[0]), rounded)
    assert_same(kind.values(results[1]), integers)
    assert_same(kind.values(module.allreduce(tensors[0], compression=fp16)), rounded)
    share = module.reducescatter(tensors[0], compression=fp16)
    assert_same(kind.values(share), rounded[[module.rank()]])


@pytest.mark.ranks(2)
def test_a_rank_that_flushes_subnormal_numbers_gets_the_same_bits():
    import torch

    for count in (3, 50_000):
        values = np.full(count, 2.0**-130, np.float32)
        flushes = distopt.rank() == 1 and torch.set_flush_denormal(True)
        try:
            total = distopt.allreduce(values, op=Sum)
            rounded = distopt.allreduce(values, op=Sum, compression=distopt.Compression.bf16)
            still_flushes = not (values + values).view(np.uint32).any()
        finally:
            torch.set_flush_denormal(False)
        assert still_flushes == flushes
        assert_same(total, 2 * values)
        assert_same(rounded, 2 * values)


@pytest.mark.ranks(2, transports=["auto", "mpi"])
def test_more_than_two_to_the_31_elements():
    module, kind = load("torch")
    count, rank = 2**31 + 4099, distopt.rank()
    marks = [0, 2**31 - 1, 2**31, count - 1]
    array = np.zeros(count, np.uint8)
    array[marks] = np.arange(1, 5) + 10 * rank
    module.allreduce_(kind.wrap(array), op=Sum)
    assert array[marks].tolist() == [12, 14, 16, 18]
    array[marks] += np.uint8(rank)
    distopt.broadcast_(array, 1)
    assert array[marks].tolist() == [13, 15, 17, 19] and np.count_nonzero(array) == 4
