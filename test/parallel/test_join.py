"""Ranks that run out of data."""

import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import distopt
from distopt import Adasum, Average, DistoptError, Max, Min, MismatchError, Product, Sum, _core
from distopt.base.kinds import ALLGATHER, ALLREDUCE
from distopt.collectives import joining
from distopt.world.lifecycle import current_world

on_each_transport = pytest.mark.ranks(3, transports=["auto", "mpi"])


def run(kind, tensors, op=Sum, **fields):
    request = _core.Request(kind, tensors, None, "raw", op)
    for field, value in fields.items():
        setattr(request, field, value)
    current_world().engine.run(request)
    return request


@pytest.mark.ranks
def test_uneven_epochs_end_together_and_name_the_last_rank():
    rank, size = distopt.rank(), distopt.size()
    for epoch in range(2 * size):
        batches = [2 * ((peer + epoch) % size) for peer in range(size)]
        for batch in range(batches[rank]):
            active = sum(count > batch for count in batches)
            values = np.full(1 + 30_000 * (batch % 2), 12.0)
            assert (distopt.allreduce(values, op=Sum) == 12 * active).all()
            assert (distopt.allreduce(values, name="mean") == 12 * active / size).all()
            distopt.barrier()
        assert distopt.join() == np.argmax(batches)
    assert len(set(distopt.allgather_object(distopt.join(device=0)))) == 1


@on_each_transport
def test_a_rank_in_join_changes_no_result():
    rank = distopt.rank()
    reals = ["i1", "i8", "u1", "u8", "f2", "f4", "f8", "g", ml_dtypes.bfloat16]
    pair = np.array([[1, -2, 3, 0], [2, -3, -1, 5]])
    cases = [(Sum, np.sum), (Min, np.min), (Max, np.max), (Product, np.prod)]
    for op, reference in cases if rank != 0 else []:
        dtypes = [*reals, "?", *(["F", "D"] if op in (Sum, Product) else [])]
        stacks = [(abs(pair) if np.dtype(d).kind == "u" else pair).astype(d) for d in dtypes]
        results = distopt.grouped_allreduce([stack[rank - 1] for stack in stacks], op=op)
        for result, stack in zip(results, stacks, strict=True):
            assert np.array_equal(result, reference(stack, axis=0).astype(stack.dtype)), stack.dtype
        for factor in (-2, 0, 0.5) if op is not Product else ():
            for dtype in (int, float):
                scaled = (pair * factor).astype(dtype)
                own = pair[rank - 1].astype(dtype)
                result = distopt.allreduce(own, op=op, prescale_factor=factor)
                assert np.array_equal(result, reference(scaled, axis=0))
    if rank != 0:
        a, b = pair.astype(float)
        expected = (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b
        results = distopt.grouped_allreduce([(a, b)[rank - 1], np.eye(2)[rank - 1]], op=Adasum)
        np.testing.assert_allclose(results[0], expected, rtol=1e-14)
        assert results[1].tolist() == [1, 1]
    assert distopt.join() != 0


@on_each_transport
def test_large_groups_cross_the_pieces():
    if distopt.rank() != 1:
        lengths = [3, 0, 2_500_000, 1_800_001, 7]
        tensors = [np.arange(n, dtype=np.int32) + distopt.rank() for n in lengths]
        distopt.grouped_allreduce_(tensors, op=Min)
        assert all(np.array_equal(tensor, np.arange(len(tensor))) for tensor in tensors)
    distopt.join()


@on_each_transport
def test_what_optimizers_ask_of_the_core():
    rank = distopt.rank()
    if rank != 0:
        for fields, expected in [
            ({}, 2),
            ({"over_active": True}, 3),
            ({"over_active": True, "wire": "bfloat16"}, 3),
            ({"weighted": True}, 6 / 3),
        ]:
            values = np.full(2, 2.0 * rank)
            request = run(ALLREDUCE, [None, values], Average, sums=(rank, 1, 0, 0), **fields)
            assert values.tolist() == [expected] * 2
            assert (request.joined, list(request.sums)) == (1, [3, 2, 0, 0])
        assert run(ALLREDUCE, [], tentative=True).joined == 1
        request = run(ALLREDUCE, [np.ones(rank)], tentative=True)
        assert request.declined and request.joined == 1
        [(data, counts)] = run(ALLGATHER, [np.full((rank, 2), rank)], over_active=True).results()
        assert counts == [0, 1, 2] and data.view(int).tolist() == [1, 1, 2, 2, 2, 2]

        described = _core.Request(ALLREDUCE, [], None, "described")
        _core.describe(described, [values], False)
        current_world().engine.run(described)
        assert (described.joined, described.turn) == (1, 0)

        sharded = _core.Request(ALLREDUCE, [values], None, "sharded")
        _core.shard_gather(sharded)
        with pytest.raises(DistoptError, match=r"rank 0 is in join\(\).*shard=False"):
            current_world().engine.run(sharded)
    distopt.join()


@on_each_transport
def test_refusals_and_mismatches_leave_the_job_running():
    rank = distopt.rank()
    values = np.full(3, rank)
    if rank != 1:
        for function, arguments in [
            (distopt.allgather, {}),
            (distopt.allgather_object, {}),
            (distopt.broadcast_, {"root_rank": 0}),
            (distopt.broadcast_object, {"root_rank": 1}),
            (distopt.alltoall, {}),
            (distopt.reducescatter, {}),
            (distopt.allreduce_, {"op": Product, "prescale_factor": 2}),
        ]:
            with pytest.raises(RuntimeError, match=r"'x' is not supported while rank 1 is in join"):
                function(values, name="x", **arguments)
        with pytest.raises(MismatchError, match=r": \(0,\) on rank 0; \(2,\) on rank 2\."):
            distopt.allreduce(np.ones(rank))
        with pytest.raises(MismatchError, match=r"'0' on rank 0; join on rank 1; .*'2' on rank 2"):
            distopt.allreduce(values, name=str(rank))
        assert (values == rank).all() and distopt.allreduce(1, op=Sum) == 2
    assert distopt.join() != 1
    assert distopt.allgather(rank).tolist() == [0, 1, 2]


@pytest.mark.ranks(2, 3, 4)
def test_requests_made_before_joining_keep_their_data():
    rank, size = distopt.rank(), distopt.size()
    for seed in range(6):
        shared = random.Random(seed)
        names = [shared.sample(range(12), shared.randrange(12)) for _ in range(size)]
        handles = {n: distopt.allreduce_async(2**rank, name=str(n), op=Sum) for n in names[rank]}
        unnamed = [distopt.allreduce_async(np.ones(n), op=Sum) for n in range(1, 2 * rank)]
        if rank == seed % size:
            assert distopt.allreduce(5, name="only here", op=Sum) == 5
        assert distopt.join() == seed % size
        for name, handle in handles.items():
            assert distopt.poll(handle)
            makers = [peer for peer in range(size) if name in names[peer]]
            assert distopt.synchronize(handle) == sum(2**peer for peer in makers)
        for length, handle in enumerate(unnamed, 1):
            assert distopt.synchronize(handle).tolist() == [size - 1 - length // 2] * length


@pytest.mark.ranks(4, transports=["auto", "mpi"])
def test_a_rank_in_join_shadows_its_sets_and_hooks_follow():
    rank, seen = distopt.rank(), []
    lower, upper = distopt.add_process_set([0, 1, 2]), distopt.add_process_set([2, 3])

    def note(last):
        seen.append(
            {
                each.process_set_id: distopt.broadcast_object(rank, last[each], None, each)
                for each in last
            }
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(joining, "_after_join", [])
        joining.after_join(note)
        for _ in range(3):
            for each in (lower, upper):
                if each.included():
                    assert distopt.allreduce(1, op=Sum, process_set=each) == each.size()
            if rank in (1, 3):
                assert distopt.allreduce(7, op=Sum, process_set=(lower, upper)[rank // 2]) == 7
            if rank == 3:
                distopt.barrier()
            assert distopt.join() == 3
    expected = {
        0: 3,
        **({1: 1} if lower.included() else {}),
        **({2: 3} if upper.included() else {}),
    }
    assert seen == [expected] * 3


@pytest.mark.ranks
def test_random_work_in_overlapping_sets_while_the_timeline_comes_and_goes():
    rank, size = distopt.rank(), distopt.size()
    pairs = list(itertools.pairwise(range(size))) if size > 2 else []
    sets = [distopt.global_process_set, *map(distopt.add_process_set, pairs)]
    for seed in range(8):
        shared, own = random.Random(seed), random.Random(seed * size + rank)
        steps = [shared.randrange(12) for _ in range(size)]
        pending = []
        for step in range(max(steps)):
            each, length = shared.choice(sets), shared.choice([0, 1, 300, 70_000])
            op, reference = shared.choice([(Sum, sum), (Min, min), (Max, max)])
            if step >= steps[rank] or not each.included():
                continue
            if rank == 0 and own.random() < 0.4:
                own.choice([distopt.stop_timeline, lambda: distopt.start_timeline(os.devnull)])()
            expected = reference(2**peer for peer in each.ranks if step < steps[peer])
            values = np.full(length, 2**rank)
            handle = distopt.allreduce_async(values, name=str(step), op=op, process_set=each)
            pending.append((handle, expected))
            if own.random() < 0.3:
                handle, expected = pending.pop(own.randrange(len(pending)))
                assert (distopt.synchronize(handle) == expected).all()
        distopt.join()
        assert all(distopt.poll(handle) for handle, _ in pending)
        assert all((distopt.synchronize(handle) == expected).all() for handle, expected in pending)
    distopt.stop_timeline()
    assert all(map(distopt.remove_process_set, sets[1:]))


@pytest.mark.ranks(2)
def test_another_thread_is_refused_during_join(tmp_path):
    def refused():
        while not (tmp_path / "joined").exists():
            time.sleep(0.005)
        try:
            distopt.barrier()
        finally:
            (tmp_path / "tried").touch()

    with ThreadPoolExecutor(1) as threads:
        if distopt.rank() == 0:
            attempt = threads.submit(refused)
        else:
            distopt.barrier()
            (tmp_path / "joined").touch()
            while not (tmp_path / "tried").exists():
                time.sleep(0.005)
        distopt.join()
    assert distopt.rank() or "while this rank is in join()" in str(attempt.exception())


@pytest.mark.ranks(2)
def test_a_rank_that_leaves_instead_of_joining_is_named():
    pair = distopt.add_process_set([0])
    if distopt.rank() == 0:
        with pytest.raises(DistoptError, match=r"join cannot .* rank 1 on .* call join\(\)"):
            distopt.join()
        distopt.barrier(pair)


@pytest.mark.ranks(3, transports=["auto", "mpi"])
@pytest.mark.parametrize("leaves_first", [False, True])
def test_a_join_that_fails_ends_in_every_set(leaves_first):
    rank, pair = distopt.rank(), distopt.add_process_set([0, 1])
    if rank == 2:
        return
    if leaves_first or rank == 1:
        with pytest.raises(DistoptError, match=r"rank 2 on .* exited"):
            distopt.allgather(rank)
    if rank == 1:
        assert distopt.allreduce(5, op=Sum, process_set=pair) == 5
    with pytest.raises(DistoptError, match=r"join cannot .* rank 2 on .* exited"):
        distopt.join()
    assert distopt.allreduce(5, op=Sum, process_set=pair) == 10
