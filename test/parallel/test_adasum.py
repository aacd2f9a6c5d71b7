"""`op=Adasum`, against the formula of Maleki et al. (2021)."""

import ml_dtypes
import numpy as np
import pytest

import distopt
from distopt import Adasum, _core
from hosts.namespaces import hosts_or_skip

# The result is rounded once, so it is within a unit in the last place.
EPSILONS = {np.float16: 2**-10, ml_dtypes.bfloat16: 2**-7, np.float32: 2**-23, np.float64: 1e-13}


def formula(vectors):
    """The paper's recursion, where the left half is the largest power of two that leaves a rest."""
    if len(vectors) == 1:
        return np.asarray(vectors[0], np.float64)
    half = 1 << (len(vectors) - 1).bit_length() - 1
    a, b = formula(vectors[:half]), formula(vectors[half:])
    if not (a.any() and b.any()):
        return a + b
    dot = np.vdot(a, b)
    return (1 - dot / (2 * np.vdot(a, a))) * a + (1 - dot / (2 * np.vdot(b, b))) * b


def gradients(shape, dtype=np.float32, seed=0):
    """Every rank's, of different lengths and neither parallel nor orthogonal."""
    random = np.random.default_rng(seed)
    common = random.normal(size=shape)
    return [
        np.asarray((common + random.normal(size=shape)) * (rank + 1), dtype)
        for rank in range(distopt.size())
    ]


def check(result, everyones, factor=1.0):
    expected = formula(everyones) * factor
    assert (result.dtype, result.shape) == (everyones[0].dtype, everyones[0].shape)
    epsilon, greatest = EPSILONS[result.dtype.type], np.abs(expected).max(initial=0)
    slack = 1e-13 * greatest + (2**-24 if result.dtype == np.float16 else 0)
    np.testing.assert_allclose(result.astype(np.float64), expected, epsilon, slack)
    assert len(set(distopt.allgather_object(result.tobytes()))) == 1


@pytest.mark.ranks
def test_every_dtype_and_size_follows_the_formula():
    for dtype in EPSILONS:
        for shape in [(), (0,), (1,), (3,), (4, 3), (1031,), (300_007,)]:
            everyones = gradients(shape, dtype)
            own = everyones[distopt.rank()].copy()
            check(distopt.allreduce(own, op=Adasum), everyones)
            assert own.tobytes() == everyones[distopt.rank()].tobytes()
            distopt.allreduce_(own, op=Adasum, prescale_factor=0.3, postscale_factor=-2)
            check(own, everyones, -0.6)


@pytest.mark.ranks(3, 4)
def test_each_tensor_of_a_group_has_its_own_coefficients():
    dtypes = list(EPSILONS)
    sizes = [5, 0, 70_001, 1, 2, 64, 999] * 3
    groups = [gradients((n,), dtypes[i % 4], seed=i) for i, n in enumerate(sizes)]
    own = [everyones[distopt.rank()].copy() for everyones in groups]
    results = distopt.grouped_allreduce(own, op=Adasum)
    distopt.synchronize(distopt.grouped_allreduce_async_(own, op=Adasum))
    for result, in_place, everyones in zip(results, own, groups, strict=True):
        check(result, everyones)
        assert in_place.tobytes() == result.tobytes()


@pytest.mark.ranks(2, 3, 4)
def test_orthogonal_tensors_add_equal_ones_average_and_zeros_are_neutral():
    rank, size = distopt.rank(), distopt.size()
    ramp = np.arange(1.0, 8.0)
    orthogonal = np.where(np.arange(7) % size == rank, ramp, 0)
    for own in [orthogonal, ramp, *(ramp * (rank == only) for only in range(size))]:
        np.testing.assert_array_equal(distopt.allreduce(own, op=Adasum), ramp)
    np.testing.assert_array_equal(distopt.allreduce(0 * ramp, op=Adasum), 0)


@pytest.mark.ranks(3)
def test_squares_may_lie_outside_the_range_of_the_dtype():
    for dtype, exponent in [(np.float16, 10), (np.float32, 110), (np.float64, 1000)]:
        everyones = gradients((50,), dtype)
        for scale in (2.0**exponent, 2.0**-exponent):
            scaled = [vector * dtype(scale) for vector in everyones]
            result = distopt.allreduce(
                scaled[distopt.rank()], op=Adasum, postscale_factor=1 / scale
            )
            check(result, [vector / dtype(scale) for vector in scaled])


@pytest.mark.ranks(3)
def test_an_overflow_shows_on_every_rank_and_only_in_its_tensor():
    for dtype in (np.float32, np.float64):
        for bad in (np.inf, np.nan):
            spoiled = np.array([1, bad if distopt.rank() == 2 else 1], dtype)
            result, other = distopt.grouped_allreduce([spoiled, np.ones(2, dtype)], op=Adasum)
            assert not np.isfinite(result[1])
            np.testing.assert_array_equal(other, 1)


@pytest.mark.ranks(3)
def test_every_instruction_set_gives_the_same_bits():
    own = [gradients((2003,), dtype)[distopt.rank()] for dtype in EPSILONS]
    results = set()
    for name in _core.instruction_sets():  # the last is the default
        _core.use_instruction_set(name)
        results.add(b"".join(x.tobytes() for x in distopt.grouped_allreduce(own, op=Adasum)))
    assert len(results) == 1


@pytest.mark.ranks(1, 2)
def test_what_has_no_adasum_is_refused():
    for dtype in (np.int32, np.bool_, np.complex64):
        with pytest.raises(ValueError, match=f"op=Adasum is not defined for {np.dtype(dtype)}"):
            distopt.allreduce(np.ones(2, dtype), op=Adasum)
    with pytest.raises(RuntimeError, match="Adasum"):
        distopt.reducescatter(np.ones(4), op=Adasum)


@pytest.mark.ranks(3, 4)
def test_a_rank_in_join_counts_as_zeros():
    groups = [gradients((n,), seed=n) for n in (5, 40_001, 40_002)]
    if distopt.rank() != 1:
        results = distopt.grouped_allreduce([each[distopt.rank()] for each in groups], op=Adasum)
        for result, everyones in zip(results, groups, strict=True):
            everyones[1][:] = 0
            np.testing.assert_allclose(result, formula(everyones), 2**-23, 1e-12)
    distopt.join()


@pytest.mark.ranks(4)
def test_disjoint_sets_each_have_their_own_tree():
    everyones = gradients((101,))
    for members in [distopt.add_process_set([0, 2, 3]), distopt.add_process_set([1])]:
        if members.included():
            result = distopt.allreduce(everyones[distopt.rank()], op=Adasum, process_set=members)
            np.testing.assert_allclose(
                result, formula([everyones[r] for r in members.ranks]), 2**-23
            )


@pytest.mark.ranks(1, 3)
def test_the_gradient_in_pytorch_is_the_slope_of_the_formula():
    import torch

    import distopt.torch

    rank, step = distopt.rank(), 1e-6
    everyones, upstream = gradients((4,), np.float64), gradients((4,), np.float64, seed=1)

    def all_losses(change):
        moved = [vector + change * (i == rank) for i, vector in enumerate(everyones)]
        return 3 * np.vdot(formula(moved), sum(upstream))

    slopes = [
        (all_losses(change) - all_losses(-change)) / (2 * step) for change in np.eye(4) * step
    ]
    own = torch.tensor(everyones[rank], requires_grad=True)
    result = distopt.torch.allreduce(own, op=Adasum, prescale_factor=2, postscale_factor=1.5)
    result.backward(torch.tensor(upstream[rank]))
    np.testing.assert_allclose(own.grad, slopes, 1e-6, 1e-7)


def test_a_deeper_tree_across_unequal_hosts(jobs):
    program = """
        import distopt, test_adasum

        distopt.init()
        test_adasum.test_each_tensor_of_a_group_has_its_own_coefficients()
        everyones = test_adasum.gradients((700_001,))
        own = everyones[distopt.rank()].copy()
        # Each host's ranks are a branch of the tree, whose result crosses the link as float32.
        branches = [test_adasum.formula(v).astype("f") for v in (everyones[:4], everyones[4:])]
        test_adasum.check(distopt.allreduce_(own, op=distopt.Adasum), branches)
    """
    with hosts_or_skip(2) as hosts:
        launcher = hosts.launcher(jobs.launcher, [4, 2])
        assert jobs.run(program, 6, launcher=launcher, timeout=240).status == 0
