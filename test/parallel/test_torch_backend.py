"""torch.distributed with the backend "distopt". Each rank draws all ranks' values."""

import copy
import functools
import operator
import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distopt
from backend_support import draw, process_group
from distopt import DistoptError, MismatchError, StallError

EVERY_WAY = {"transports": ["auto", "torch"]}  # the second is the way of CUDA tensors


@pytest.mark.ranks(1, 3, **EVERY_WAY)
def test_reductions():
    ops = dist.ReduceOp
    with process_group() as (rank, size):
        assert (rank, size, dist.get_backend()) == (distopt.rank(), distopt.size(), "distopt")
        values, whole = draw(size, 2 * size, 3), draw(size, 5, dtype=torch.int32)
        expected = [
            (ops.SUM, values.sum(0)),
            (ops.AVG, values.mean(0)),
            (ops.MIN, values.amin(0)),
            (ops.MAX, values.amax(0)),
            (ops.PRODUCT, values.prod(0)),
            (dist._make_nccl_premul_sum(0.5), values.sum(0) / 2),
        ]
        for op, result in expected:
            strided = values[rank].T.contiguous().T
            dist.all_reduce(strided, op)
            torch.testing.assert_close(strided, result)
            own = values[rank].clone()
            dist.reduce(own, size - 1, op)
            torch.testing.assert_close(own, result if rank == size - 1 else values[rank])
            part = torch.empty(2, 3, dtype=values.dtype)
            dist.reduce_scatter_single(part, values[rank], op)
            torch.testing.assert_close(part, result.chunk(size)[rank])
            for sizes in ([2] * size, [size + 1] + [1] * (size - 1)):
                part = torch.empty(sizes[rank], 3, dtype=values.dtype)
                dist.reduce_scatter(part, list(values[rank].split(sizes)), op)
                torch.testing.assert_close(part, result.split(sizes)[rank])
        assert torch.equal(values, draw(size, 2 * size, 3))
        for op, fold in [("BAND", operator.and_), ("BOR", operator.or_), ("BXOR", operator.xor)]:
            dist.all_reduce(own := whole[rank].clone(), getattr(ops, op))
            assert torch.equal(own, functools.reduce(fold, whole))
        rows = values * (draw(size, 2 * size, 1) > 4)
        dist.all_reduce(sparse := rows[rank].to_sparse(1))
        assert torch.equal(sparse.to_dense(), rows.sum(0))


@pytest.mark.ranks(1, 3, **EVERY_WAY)
def test_moves():
    with process_group() as (rank, size):
        values, root = draw(size, size, 2), size // 2

        def empty():
            return torch.zeros(size, size, 2, dtype=values.dtype)

        dist.broadcast(own := values[rank].clone(), root)
        assert torch.equal(own, values[root])
        dist.all_gather_single((whole := empty()).flatten(0, 1), values[rank])
        assert torch.equal(whole, values)
        dist.all_gather(list(whole := empty()), values[rank])
        assert torch.equal(whole, values)
        dist.all_gather(uneven := [torch.zeros(r) for r in range(size)], torch.ones(rank) * rank)
        assert [each.tolist() for each in uneven] == [[r] * r for r in range(size)]
        whole = empty()
        dist.gather(values[rank], list(whole) if rank == root else None, root)
        assert torch.equal(whole, values if rank == root else empty())
        dist.scatter(own := empty()[0], list(values) if rank == root else None, root)
        assert torch.equal(own, values[rank])
        dist.all_to_all(list(own := empty()[0]), list(values[rank]))
        assert torch.equal(own, values[:, rank])
        dist.all_to_all_single(own := empty()[0], values[rank])
        assert torch.equal(own, values[:, rank])
        sent, own = torch.full((sum(range(size)),), rank), torch.zeros(rank * size, dtype=int)
        dist.all_to_all_single(own, sent, [rank] * size, list(range(size)))
        assert own.tolist() == [r for r in range(size) for _ in range(rank)]

        objects = [{"rank": r, "text": "é" * r} for r in range(size)]
        dist.all_gather_object(gathered := [None] * size, objects[rank])
        dist.broadcast_object_list(told := [objects[rank]], root)
        dist.scatter_object_list(dealt := [None], objects, root)
        assert (gathered, told, dealt) == (objects, [objects[root]], [objects[rank]])


@pytest.mark.ranks(2)
def test_work():
    with process_group() as (rank, _):
        own, whole = torch.tensor([1.0 + rank]), torch.zeros(2)
        if rank == 0:
            work = dist.all_reduce(own, async_op=True)
            assert not work.is_completed()
            with pytest.raises(StallError, match=r"not completed in 0\.01 s"):
                work.wait(timedelta(seconds=0.01))
        distopt.barrier()
        if rank == 1:
            work = dist.all_reduce(own, async_op=True)
        assert work.get_future().then(lambda done: 2 * done.value()[0]).wait() == 6
        assert work.wait() and work.is_completed() and work.result() == [own]
        dist.all_gather_single(whole, torch.tensor([1.0 + rank]), async_op=True)
        dist.barrier()
        assert whole.tolist() == [1, 2]
        saved = torch.zeros(2, requires_grad=True).exp()
        dist.broadcast(saved, 0)
        dist.all_gather_single(saved, torch.ones(1))
        saved.sum().backward()
        with torch.inference_mode():
            whole = torch.zeros(2)
            work = dist.all_gather_single(whole, own, async_op=True)
        assert work.get_future().wait()[0].tolist() == [3, 3]


@pytest.mark.ranks(2, **EVERY_WAY)
def test_collectives_end_in_their_order_as_on_nccl():
    with process_group() as (rank, size):
        values = draw(size, 3, 4)
        wholes, part = torch.zeros(3, size * 4).double(), torch.zeros(6).double()
        time.sleep(0.05 * rank)
        works = [dist.all_gather_single(wholes[i], values[rank, i], None, True) for i in range(3)]
        works[-1].wait()
        assert torch.equal(wholes, values.transpose(0, 1).flatten(1))
        time.sleep(0.05 * rank)
        dist.reduce_scatter_single(part, values[rank].flatten(), async_op=True)
        dist.all_gather_single(whole := torch.zeros(12).double(), part)
        assert torch.equal(whole, values.sum(0).flatten())

        dist.all_reduce(torch.ones(1 + rank), async_op=True)
        with pytest.raises(MismatchError, match="shape"):
            dist.barrier()
        dist.barrier()


@pytest.mark.ranks(2)
def test_what_scripts_for_nccl_call():
    from torch.distributed._functional_collectives import all_reduce

    with process_group() as (rank, _):
        group = dist.new_group(device_id=torch.device("meta", 0))
        dist.all_gather(parts := list(torch.zeros(2, 1)), all_reduce(torch.ones(1), "sum", group))
        assert parts == [2, 2]
        with dist._coalescing_manager(group, torch.device("cpu")):
            dist.all_reduce(total := torch.ones(1), group=group)
            dist.isend(torch.tensor([5.0 + rank]), 1 - rank, group)
            dist.irecv(told := torch.zeros(1), 1 - rank, group)
        assert (total, told) == (2, 6 - rank)
        dist.all_reduce(sparse := torch.eye(2).to_sparse(), dist._make_nccl_premul_sum(0.25))
        assert torch.equal(sparse.to_dense(), torch.eye(2) / 2)


@pytest.mark.ranks(3, 4)
def test_groups():
    with process_group() as (rank, size):
        lists = [[0, 2], [0, 2], [1], [0, 1, 2], list(range(size)), [2, 0, 1]]
        groups = [dist.new_group(ranks, sort_ranks=False) for ranks in lists]
        own = [(ranks, group) for ranks, group in zip(lists, groups, strict=True) if rank in ranks]
        works = []
        # Each group has an order of its own, even where their ranks are the same.
        for number, (ranks, group) in list(enumerate(own))[:: 1 if rank else -1]:
            gathered, sent = torch.zeros(len(ranks)), torch.tensor([rank + 0.5 * (number == 0)])
            sent = sent if ranks == [0, 2] else sent.floor()
            expected = [r + 0.5 * (ranks == [0, 2] and number == 0) for r in ranks]
            works.append((dist.all_gather_single(gathered, sent, group, True), gathered, expected))
        for work, gathered, expected in works:
            assert work.wait() and gathered.tolist() == expected
        for ranks, group in own:
            dist.broadcast(told := torch.tensor(rank), ranks[-1], group)
            assert told == ranks[-1]
        with mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "lo", **os.environ}):
            dist.all_reduce(total := torch.ones(1), group=dist.new_group(backend="gloo"))
        assert total == size


@pytest.mark.ranks(2, 4, transports=["auto", "mpi", "torch"])
def test_send_and_recv():
    with process_group() as (rank, size):
        values = draw(size, 300, 400)
        after, before = (rank + 1) % size, (rank - 1) % size
        strided, small = torch.zeros(400, 300, dtype=values.dtype).T, torch.zeros(2)
        works = [
            dist.isend(values[rank], after, tag=1),
            dist.isend(torch.tensor(1.0 + rank).expand(2), after, tag=2),
        ]
        dist.barrier()  # so isend has not waited for its receiver
        dist.recv(small, before, tag=2)
        assert dist.recv(strided, before, tag=1) == before
        assert all(work.wait() for work in works)
        assert torch.equal(strided, values[before]) and small.tolist() == [1 + before] * 2

        if rank == 0:
            dist.send_object_list(["text", 3], size - 1)
        elif rank == size - 1:
            dist.recv_object_list(objects := [None, None], 0)
            assert objects == ["text", 3]
        with pytest.raises(ValueError, match="pass src"):
            dist.recv(small)


@pytest.mark.ranks(3)
def test_mistakes_are_named():
    with process_group() as (rank, size):
        differs = r"shape of the tensor: .*2.* on ranks 0, 1; .*3.* on rank 2"
        own = torch.ones(2 + (rank == 2))
        with pytest.raises(MismatchError, match=differs):
            dist.all_reduce(own)
        with pytest.raises(RuntimeError, match=differs):
            dist.all_reduce(own, async_op=True).get_future().wait()
        with pytest.raises(MismatchError, match=differs):
            dist.all_gather_single(torch.ones(size * len(own)), own)
        with pytest.raises(MismatchError, match="reduce to rank 0 on rank 0; reduce to rank 1"):
            dist.reduce(torch.ones(1), min(rank, 1))
        with pytest.raises(MismatchError, match="wait for different collectives"):
            dist.barrier() if rank else dist.all_reduce(own)
        with pytest.raises(ValueError, match="3 parts of 1 elements"):
            dist.all_gather_single(torch.ones(2), torch.ones(1))
        with pytest.raises(MismatchError, match=r"Rank 0 has sent 1 elements.* room for 2"):
            dist.all_to_all_single(torch.ones(2 * size), torch.ones(size))
        if rank:
            with pytest.raises(MismatchError, match=r"from rank 1 to rank 2.* among ranks 1, 2"):
                dist.send(own, 2) if rank == 1 else dist.recv(own, 1)
            with pytest.raises(MismatchError, match="wait for different collectives"):
                dist.recv(own, 3 - rank)
        assert torch.equal(own, torch.ones_like(own))
    with pytest.raises(ValueError, match="Pass 'distopt' alone"):
        dist.init_process_group("cpu:distopt,cuda:nccl")
    with pytest.raises(DistoptError, match=r"of 7, but it is rank . of 3"):
        dist.init_process_group("distopt", world_size=7)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("has_sent", [False, True])
def test_a_sender_that_has_left(has_sent):
    with process_group() as (rank, _):
        if has_sent:
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        if rank:
            time.sleep(0.1)
            with pytest.raises(DistoptError, match=r"(?i)rank 0 .*exited or called shutdown"):
                dist.recv(torch.ones(1), 0)


class _Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(8, 4, sparse=True)
        self.layers = nn.Sequential(nn.Linear(4, 40), nn.Tanh(), nn.Linear(40, 40))
        self.unused = nn.Linear(2, 2)

    def forward(self, words):
        return self.layers(self.words(words)).square().mean()


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()


@pytest.mark.ranks(3, **EVERY_WAY)
def test_ddp_equals_one_process():
    with process_group() as (rank, size):
        torch.manual_seed(rank)
        options = {"find_unused_parameters": True, "bucket_cap_mb": 0.001}
        model = DistributedDataParallel(_Branches().double(), **options)
        alone, batches = copy.deepcopy(model.module), draw(4, size, 5, dtype=torch.int64)
        train(model, batches[:, rank])
        train(alone, batches)
        torch.testing.assert_close(model.module.state_dict(), alone.state_dict())


@pytest.mark.ranks(2)
def test_hooks_that_start_collectives_keep_their_order():
    def in_two_halves(_, bucket):
        first, second = (bucket.buffer() / 2).chunk(2)

        def finish(_):
            time.sleep(0.002 * dist.get_rank())
            dist.all_reduce(second, async_op=True).get_future().wait()
            return torch.cat([first, second])

        return dist.all_reduce(first, async_op=True).get_future().then(finish)

    with process_group() as (rank, size):
        layers = nn.Sequential(*[nn.Linear(4, 4, bias=False) for _ in range(6)]).double()
        model = DistributedDataParallel(layers, bucket_cap_mb=1e-5)
        model.register_comm_hook(None, in_two_halves)
        alone, values = copy.deepcopy(layers), draw(size, 4)
        for _ in range(3):
            model(values[rank]).mean().backward()
            alone(values).mean().backward()
        for param, expected in zip(layers.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(param.grad, expected.grad)


@pytest.mark.ranks(2, env={"DISTOPT_STALL_WARNING_SECONDS": "1"})
def test_ddp_with_a_batch_too_many_raises():
    with process_group() as (rank, _):
        model = DistributedDataParallel(nn.Linear(2, 2))
        with pytest.raises(RuntimeError, match="wait for different collectives"):
            dist.barrier() if rank else model(torch.ones(2)).sum().backward()
