"""`sparse_allreduce_async`, against dense arithmetic."""

import pytest
import torch
from torch.testing import assert_close

import distopt.torch as hvd


def entries(rank, dtype=torch.float32, further=(2,)):
    """Not coalesced, and empty on rank 1."""
    generator = torch.Generator().manual_seed(rank)
    count = 0 if rank == 1 else 9 + rank
    indices = torch.randint(4, (2, count), generator=generator)
    values = torch.randint(-9, 9, (count, *further), generator=generator).to(dtype)
    return torch.sparse_coo_tensor(indices, values, (4, 5, *further), check_invariants=True)


@pytest.mark.ranks
def test_the_result_is_that_of_the_dense_tensors():
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.int32):
        for further in [(), (2, 3)]:
            everyones = [entries(rank, dtype, further) for rank in range(hvd.size())]
            total = sum(tensor.to_dense().to(torch.complex128) for tensor in everyones)
            total = total if dtype.is_complex else total.real
            own = everyones[hvd.rank()]
            waits = [hvd.sparse_allreduce_async(own, op.name, op) for op in (hvd.Sum, hvd.Average)]
            for wait, expected in zip(waits, (total, total / hvd.size()), strict=True):
                assert wait().is_coalesced()
                assert_close(wait().to_dense(), expected.to(dtype))


@pytest.mark.ranks(2)
def test_a_huge_tensor_stays_sparse():
    own = torch.sparse_coo_tensor([[2**40 - 1]], [1.0], (2**40,), check_invariants=True)
    result = hvd.sparse_allreduce_async(own, None, hvd.Sum)()
    assert (result.indices().tolist(), result.values().tolist()) == ([[2**40 - 1]], [2.0])


@pytest.mark.ranks(2)
def test_wrong_arguments_and_differences_between_ranks_are_refused():
    own = torch.ones(3).to_sparse()
    with pytest.raises(TypeError, match="sparse COO"):
        hvd.sparse_allreduce_async(torch.ones(3), "x", hvd.Sum)
    with pytest.raises(ValueError, match="Sum or Average"):
        hvd.sparse_allreduce_async(own, "x", hvd.Max)
    wait = hvd.sparse_allreduce_async(torch.ones(3 + hvd.rank()).to_sparse(), "x", hvd.Sum)
    with pytest.raises(ValueError, match="still in flight"):
        hvd.sparse_allreduce_async(own, "x", hvd.Sum)
    with pytest.raises(hvd.MismatchError, match=r"shape \(4,\)"):
        wait()
    with pytest.raises(hvd.MismatchError, match="sparse Average"):
        hvd.sparse_allreduce_async(own, "x", [hvd.Sum, hvd.Average][hvd.rank()])()


@pytest.mark.ranks(3)
def test_ranks_in_join_or_outside_the_set_have_no_entries():
    total = (entries(0) + entries(2)).to_dense()
    members = hvd.add_process_set([0, 2])
    if members.included():
        for process_set in (members, hvd.global_process_set):
            wait = hvd.sparse_allreduce_async(entries(hvd.rank()), "x", hvd.Average, process_set)
            assert_close(wait().to_dense(), total / process_set.size())
    hvd.join()
