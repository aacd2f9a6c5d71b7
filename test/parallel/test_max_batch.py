import errno
import weakref

import pytest
import torch

import distopt.torch as dist


def fitting(most, tried=None, error=MemoryError):
    def try_batch(size):
        if tried is not None:
            tried.append(size)
        if size > most:
            raise error

    return try_batch


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("most", "options", "sizes", "expected"),
    [
        (5, {}, [1, 2, 4, 8, 6, 5], 5),
        (5, {"bisect": False}, [1, 2, 4, 8], 4),
        (99, {"limit": 6}, [1, 2, 4, 6], 6),
        (5, {"limit": 6}, [1, 2, 4, 6, 5], 5),
        (1, {}, [1, 2], 1),
        (9, {"limit": 1}, [1], 1),
    ],
)
def test_sizes_double_and_then_bisect(most, options, sizes, expected):
    tried = []
    assert dist.find_max_batch(fitting(most, tried), **options) == expected
    assert tried == sizes


@pytest.mark.ranks(3)
def test_all_ranks_get_the_minimum():
    assert dist.find_max_batch(fitting([9, 3, 6][dist.rank()])) == 3
    assert dist.find_max_batch(fitting(99), limit=[4, 3, 2][dist.rank()]) == 2
    with pytest.raises(dist.DistoptError, match="batch of 1 runs out of memory on rank 2"):
        dist.find_max_batch(fitting([9, 3, 0][dist.rank()]))


@pytest.mark.ranks(1)
def test_only_a_lack_of_memory_is_caught():
    wrapped = RuntimeError("The backend failed")
    wrapped.__cause__ = torch.cuda.OutOfMemoryError("Tried to allocate 2 GiB")
    for error in (wrapped, OSError(errno.ENOMEM, "mmap"), RuntimeError("std::bad_alloc")):
        assert dist.find_max_batch(fitting(1, error=error)) == 1
    for error in (
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        ValueError("CUDA out of memory"),
        OSError(errno.ENOSPC, "No space left on device"),
    ):
        with pytest.raises(type(error)) as caught:
            dist.find_max_batch(fitting(1, error=error))
        assert caught.value is error


@pytest.mark.ranks(2)
def test_another_error_on_one_rank_reaches_all():
    is_faulty = dist.rank() == 1
    kind, words = (KeyError, "label") if is_faulty else (dist.DistoptError, "rank 1 with KeyError")
    with pytest.raises(kind, match=words):
        dist.find_max_batch(fitting(1 if is_faulty else 99, error=KeyError("label")))
    assert dist.allreduce(torch.tensor(1), op=dist.Sum) == 2


@pytest.mark.ranks(2)
def test_a_trial_that_communicates_is_explained():
    model = torch.nn.Linear(2, 1)
    optimizer = dist.DistributedOptimizer(torch.optim.SGD(model.parameters()))

    def try_batch(size):
        fitting(2 + 2 * dist.rank())(size)
        model(torch.ones(size, 2)).sum().backward()
        model.zero_grad()

    with optimizer.no_sync():
        assert dist.find_max_batch(try_batch) == 2
    with pytest.raises(dist.DistoptError, match=r"try_batch\(4\) communicates.*no_sync"):
        dist.find_max_batch(try_batch)


@pytest.mark.ranks(1)
def test_trials_leave_neither_tensors_nor_random_state_behind():
    earlier = []

    def try_batch(size):
        assert not any(tensor() is not None for tensor in earlier)
        cycle = [torch.rand(size)]
        cycle.append(cycle)
        earlier.append(weakref.ref(cycle[0]))
        fitting(2)(size)

    state = torch.get_rng_state()
    assert dist.find_max_batch(try_batch) == 2
    assert earlier[-1]() is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.full
def test_under_a_real_address_space_limit(jobs):
    script = """
        import resource, psutil, torch
        import distopt.torch as dist

        SAMPLE = 2**25  # bytes

        def try_batch(size):
            # The first half is already held when the second does not fit.
            halves = [torch.empty(size * SAMPLE // 2, dtype=torch.uint8) for _ in range(2)]

        dist.init()
        dist.allgather_object(None)
        room = [40.5, 21.5][dist.rank()] * SAMPLE
        limit = int(psutil.Process().memory_info().vms + room)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        found = dist.find_max_batch(try_batch), dist.find_max_batch(try_batch, bisect=False)
        try_batch(found[0])
        assert found == (21, 16), found
    """
    # malloc would keep freed tensors in its heap, and reserve more arenas after a failure.
    malloc = {"MALLOC_MMAP_THRESHOLD_": "1048576", "MALLOC_ARENA_MAX": "1"}
    assert jobs.run(script, env=malloc).status == 0
