"""Many ranks, and many tensors."""

import numpy as np
import pytest

import distopt
from hosts.cases import many_named_requests, whole_numbers


def test_sixteen_ranks(jobs):
    program = """
        from hosts.cases import *

        distopt.init()
        for count in (3, 3000, 300_001):
            inputs = whole_numbers(count)
            own, total = inputs[distopt.rank()], np.sum(inputs, axis=0)
            assert_same(distopt.allreduce(own), total / 16)
            assert_same(distopt.allreduce(own, op=Sum, compression=Compression.fp16), total)
            assert_same(distopt.broadcast(own, 11), inputs[11])
        assert distopt.allgather(np.array([distopt.rank()])).tolist() == list(range(16))
        disagreements()
    """
    assert jobs.run(program, 16, timeout=240).status == 0


@pytest.mark.ranks(2, 3)
def test_ten_thousand_tensors_in_a_step():
    inputs = whole_numbers(500_000)
    cuts = np.sort(np.random.default_rng(0).integers(0, 500_000, 9999))
    own = inputs[distopt.rank()].copy()
    distopt.grouped_allreduce_(np.split(own, cuts), op=distopt.Sum)
    assert np.array_equal(own, np.sum(inputs, axis=0))
    many_named_requests(10_000)
