"""broadcast, allgather, alltoall, barrier, and the collectives for objects."""

import threading
import time

import numpy as np
import pytest

import distopt
from collective_cases import (
    LAYOUTS,
    assert_same,
    draw,
    draw_shape,
    laid_out,
    load,
    on_each_adapter,
    pick,
)


def call(module, form, *args, **kwargs):
    result = getattr(module, form)(*args, **kwargs)
    return module.synchronize(result) if "async" in form else result


@pytest.mark.ranks
@on_each_adapter
def test_broadcast(adapter):
    module, kind = load(adapter)
    rng, size, rank = np.random.default_rng(0), module.size(), module.rank()
    for dtype in kind.dtypes:
        for form in ("broadcast", "broadcast_", "broadcast_async", "broadcast_async_"):
            shape, root = draw_shape(rng), int(rng.integers(size))
            inputs = [laid_out(draw(rng, shape, dtype), pick(rng, LAYOUTS)) for _ in range(size)]
            tensor, before, expected = kind.wrap(inputs[rank]), inputs[rank].copy(), inputs[root]
            result = call(module, form, tensor, root)
            assert_same(kind.values(result), before if root == rank else expected)
            if form.endswith("_"):
                assert result is tensor
            else:
                assert_same(kind.values(tensor), before)
                assert not np.shares_memory(kind.values(result), inputs[rank])


@pytest.mark.ranks
@on_each_adapter
def test_allgather_of_uneven_rows(adapter):
    module, kind = load(adapter)
    rng, size, rank = np.random.default_rng(1), module.size(), module.rank()
    tensors, expected = [], []
    for dtype in kind.dtypes:
        for form in ("allgather", "allgather_async"):
            rest = draw_shape(rng)
            inputs = [draw(rng, (rng.integers(4), *rest), dtype) for _ in range(size)]
            tensors.append(kind.wrap(laid_out(inputs[rank], pick(rng, LAYOUTS))))
            expected.append(np.concatenate(inputs))
            assert_same(kind.values(call(module, form, tensors[-1])), expected[-1])
    tensors.append(kind.wrap(np.array(rank)))
    expected.append(np.arange(size))
    for form in ("grouped_allgather", "grouped_allgather_async"):
        assert call(module, form, []) == []
        for result, whole in zip(call(module, form, tensors), expected, strict=True):
            assert_same(kind.values(result), whole)


@pytest.mark.ranks
@on_each_adapter
def test_alltoall(adapter):
    module, kind = load(adapter)
    rng, size, rank = np.random.default_rng(2), module.size(), module.rank()
    for dtype in kind.dtypes:
        for form in ("alltoall", "alltoall_async"):
            rest, splits = draw_shape(rng), rng.integers(4, size=(size, size))
            parts = [[draw(rng, (rows, *rest), dtype) for rows in sent] for sent in splits]
            tensor = kind.wrap(laid_out(np.concatenate(parts[rank]), pick(rng, LAYOUTS)))
            given = pick(rng, [splits[rank].tolist(), splits[rank], kind.wrap(splits[rank])])
            result, received = call(module, form, tensor, given)
            assert_same(kind.values(result), np.concatenate([sent[rank] for sent in parts]))
            assert received.tolist() == splits[:, rank].tolist()
    even = module.alltoall(kind.wrap(np.arange(size) + 10 * rank))
    assert even.tolist() == [rank + 10 * sender for sender in range(size)]


@pytest.mark.ranks(2, 3, 4, transports=["auto", "mpi"])
def test_sizes_around_every_boundary():
    size, rank = distopt.size(), distopt.rank()
    pieces = [total // size // 64 * 64 for total in (128 << 10, 1 << 20)]
    edges = [piece * times for piece in pieces for times in (1, size)] + [5 * size * pieces[0]]
    noise = np.random.default_rng(0).integers(256, size=(size, max(edges) + 9), dtype=np.uint8)
    for count in (edge + step for edge in edges for step in (-1, 0, 1)):
        root = count % size
        assert np.array_equal(distopt.broadcast(noise[rank, :count], root), noise[root, :count])
        parts = [noise[peer, : count if peer == root else peer] for peer in range(size)]
        assert np.array_equal(distopt.allgather(parts[rank]), np.concatenate(parts))
        # One long transfer among short ones, which most ranks know nothing of.
        splits = np.ones((size, size), int)
        splits[root, 0] = count
        parts = [np.split(noise[peer], np.cumsum(splits[peer])) for peer in range(size)]
        result, _ = distopt.alltoall(np.concatenate(parts[rank][:-1]), splits[rank])
        assert np.array_equal(result, np.concatenate([sent[rank] for sent in parts]))


@pytest.mark.ranks(2)
def test_8_bit_floats_move():
    import torch

    module, _ = load("torch")
    for name in ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"):
        array = np.array([distopt.rank() + 1], name)
        tensor = torch.tensor([distopt.rank() + 1]).to(getattr(torch, name))
        assert distopt.allgather(array).astype(float).tolist() == [1, 2]
        assert module.allgather(tensor).float().tolist() == [1, 2]
        with pytest.raises(ValueError, match=name):
            module.allreduce(tensor)


@pytest.mark.ranks(2, transports=["auto"])
def test_numpy_and_torch_meet_in_one_collective():
    module, kind = load(["numpy", "torch"][distopt.rank()])
    result = module.allgather(kind.wrap(np.array([distopt.rank()], "bfloat16")))
    assert_same(kind.values(result), np.array([0, 1], "bfloat16"))


@pytest.mark.ranks(2, 3)
def test_barrier_waits_for_the_last_rank(tmp_path):
    if distopt.rank() == 1:
        time.sleep(0.1)
        (tmp_path / "arrived").touch()
    distopt.barrier()
    assert (tmp_path / "arrived").exists()


@pytest.mark.ranks
def test_objects():
    size, rank = distopt.size(), distopt.rank()
    objects = [{"rank": peer, "text": "é\0" * 70_000 * peer} for peer in range(size)]
    assert distopt.allgather_object(objects[rank]) == objects
    assert distopt.allgather_object(None, name="nothing") == [None] * size
    for root in range(size):
        own = objects[rank] if rank == root else threading.Lock()
        assert distopt.broadcast_object(own, root) == objects[root]
    assert distopt.broadcast_object(lambda: rank, size - 1)() == size - 1


@pytest.mark.ranks(2, 3)
def test_an_object_that_cannot_be_pickled_fails_on_every_rank():
    own = threading.Lock() if distopt.rank() == 1 else "fine"
    for send in (distopt.allgather_object, lambda obj: distopt.broadcast_object(obj, 1)):
        with pytest.raises(distopt.DistoptError, match="rank 1 cannot be pickled"):
            send(own)
    assert distopt.broadcast_object(own) == "fine"
