"""What the ranks of test_hosts.py run. Every rank draws all ranks' values from one seed."""

import functools
import gc
import itertools
import os
import shutil

import numpy as np

import distopt
import test_compression
import test_reductions
from collective_cases import assert_same
from distopt import Adasum, Average, Compression, Max, Sum
from distopt.collectives.adasum import adasum_of
from distopt.world import exits, lifecycle
from distopt.world.lifecycle import current_world
from distopt.world.settings import read_settings
from hosts.namespaces import bytes_sent

# Worlds within a job on three hosts, by its ranks. The hosts have 0 to 2, 3 and 4, and 5 and 6.
LAYOUTS = {
    "one rank on each host": [0, 3],
    "two rails": [0, 1, 3, 4],
    "unequal hosts": [3, 0, 1, 2],
    "three hosts, shuffled": [5, 0, 3, 1, 6, 4, 2],
}


@functools.cache
def launched_rank():
    distopt.init()
    rank = distopt.rank()
    distopt.shutdown()
    return rank


def wait_for_all():
    lifecycle._everyone.duplicate(read_settings()).close()


def in_each_layout(*checks, layouts=LAYOUTS):
    rank = launched_rank()
    # Ranks that believe they have a core each would spin, and hold up those of the other hosts.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.uname().nodename[-1]) % len(cores)]])
    for name, members in layouts.items():
        if rank in members:
            distopt.init(members)
            assert current_world().spans_hosts
            for check in checks:
                check()
            engine = current_world().engine
            distopt.shutdown()
            engine.wait_until_closed()
        wait_for_all()
        if rank == 0:
            print(f"passed with {name}")


def whole_numbers(count, dtype=np.float32):
    """By rank. They are so small that every sum is exact, in any order and even in bfloat16."""
    base = np.random.default_rng(count).integers(-16, 17, count + distopt.size()).astype(dtype)
    return [base[rank : rank + count] for rank in range(distopt.size())]


def assert_alike_on_all_ranks(array):
    assert len(set(current_world().bootstrap.allgather(array.tobytes()))) == 1


def every_dtype_and_op():
    test_reductions.test_allreduce_of_any_dtype_op_shape_and_layout("numpy", "allreduce")
    test_compression.test_each_contribution_and_the_result_are_rounded([300])
    size, rank = distopt.size(), distopt.rank()
    for dtype in ("int8", "uint64", "float16", "bfloat16", "float64", "complex64"):
        inputs = whole_numbers(20_001, dtype)
        total = np.sum(inputs, axis=0, dtype=dtype)
        assert_same(distopt.allreduce(inputs[rank], op=Sum), total)
        assert_same(distopt.reducescatter(inputs[rank], op=Sum), np.array_split(total, size)[rank])
    inputs = whole_numbers(20_001)
    assert_same(distopt.allreduce(inputs[rank], op=Max, prescale_factor=-2), -2 * np.min(inputs, 0))


def partial_results_do_not_overflow():
    for count in (5, 20_000):
        for largest in (np.full(count, 65504, np.float16), np.full(count, 127, np.int8)):
            assert_same(distopt.allreduce(largest), largest)
        large = np.full(count, 57344, np.float32)
        assert_same(distopt.allreduce(large, compression=Compression.fp16), large)
        large[:2] = (np.inf, np.nan) if distopt.rank() == 1 else 0
        for compression in (Compression.fp16, Compression.bf16):
            result = distopt.allreduce(large, compression=compression)
            assert_same(result[:3], np.float32([np.inf, np.nan, 57344]))


def sums_of_hosts_that_cancel_do_not_overflow():
    """Nor are the smallest values lost beside them."""
    size, rank = distopt.size(), distopt.rank()
    hosts = current_world().bootstrap.allgather(os.uname().nodename)
    fullest = max(hosts, key=hosts.count)
    large = [24576 if host == fullest else -16384 for host in hosts]
    large[hosts.index(fullest)] = 49152
    large[next(peer for peer in range(size) if hosts[peer] != fullest)] = -49152
    # The long tensor takes two turns in float32, and so runs in one layout only.
    for count in (5, 2_200_001 if (size, hosts.count(fullest)) == (4, 3) else 20_000):
        inputs = [np.full(count, 2.0**-24 * (peer + 1), np.float16) for peer in range(size)]
        for values, value in zip(inputs, large, strict=True):
            values[::2] = value
        total = np.sum(inputs, axis=0, dtype=np.float64).astype(np.float16)
        assert np.isfinite(total).all()
        assert_same(distopt.allreduce(inputs[rank], op=Sum), total)
        assert_same(distopt.reducescatter(inputs[rank], op=Sum), np.array_split(total, size)[rank])
        wide = inputs[rank].astype(np.float32)
        rounded = distopt.allreduce(wide, op=Sum, compression=Compression.fp16)
        assert_same(rounded, total.astype(np.float32))
        assert_same(distopt.allreduce(inputs[rank], postscale_factor=size), total)


def factors_do_not_reach_partial_results():
    size = distopt.size()
    ways = itertools.product((5, 20_000), (Average, Sum, Max), ((96, -(2**12)), (2**-12, 2**-20)))
    for count, op, (value, factor) in ways:
        values = np.full(count, value, np.float16)
        how = {"op": op, "prescale_factor": factor, "postscale_factor": 1 / factor}
        expected = values * (size if op is Sum else 1)
        assert_same(distopt.allreduce(values, **how), expected)
        share = np.array_split(expected, size)[distopt.rank()]
        assert_same(distopt.reducescatter(values, **how), share)
    values = np.full(20_000, distopt.rank() + 1, np.float16)
    assert (distopt.allreduce(values, op=Max, prescale_factor=-2) == -2).all()


def sizes_around_every_boundary():
    size, rank = distopt.size(), distopt.rank()
    counts = (0, 1, 4080, 4081, 8192, 8193, 65_537, 1_200_003)
    for turn, count in enumerate(counts):
        inputs = whole_numbers(count)
        total, own = np.sum(inputs, axis=0), inputs[rank]
        for compression in (Compression.none, Compression.bf16):
            # Cut into tensors at odd places, with a guard behind the last.
            guarded = np.append(own, np.float32(7))
            parts = np.split(guarded[:-1], [count // 7, count // 7, count // 2])
            results = distopt.grouped_allreduce(parts, op=Sum, compression=compression)
            assert np.array_equal(np.concatenate(results), total)
            share = distopt.reducescatter(own, op=Sum, compression=compression)
            assert np.array_equal(share, np.array_split(total, size)[rank])
        distopt.allreduce_(guarded[:-1], op=Sum)
        assert np.array_equal(guarded[:-1], total) and guarded[-1] == 7
        assert np.array_equal(distopt.broadcast(own, turn % size), inputs[turn % size])
        uneven = [values[: count * (peer % 3) // 2] for peer, values in enumerate(inputs)]
        assert np.array_equal(distopt.allgather(uneven[rank]), np.concatenate(uneven))


def ranks_get_the_same_bits():
    size, rank = distopt.size(), distopt.rank()
    for count, dtype in itertools.product((300, 10_000), ("float32", "float16")):
        inputs = np.random.default_rng(count).standard_normal((size, count)).astype(dtype)
        result = distopt.allreduce(inputs[rank], op=Average)
        assert_alike_on_all_ranks(result)
        wide = inputs.astype(np.float64)
        roundings = 2 if dtype == "float16" else size + 1
        bound = roundings * np.finfo(dtype).eps * abs(wide).mean(axis=0)
        assert (abs(result - wide.mean(axis=0)) <= bound).all()


def what_goes_from_rank_to_rank():
    size, rank = distopt.size(), distopt.rank()
    inputs = whole_numbers(size * 5000)
    expected = np.concatenate([np.split(values, size)[rank] for values in inputs])
    assert np.array_equal(distopt.alltoall(inputs[rank]), expected)
    wide = [values.astype(np.float64) for values in inputs]
    blended = distopt.allreduce(wide[rank], op=Adasum)
    np.testing.assert_allclose(blended, adasum_of(wide, np.sum, np.where), atol=1e-10)


def disagreements():
    rank = distopt.rank()
    values = np.ones(3 + (rank == 1))
    try:
        distopt.allreduce_(values, op=Sum)
    except distopt.MismatchError as error:
        assert "(4,) on rank 1" in str(error) and (values == 1).all()
    else:
        raise AssertionError("no mismatch was found")
    many_named_requests(50)


def a_rank_joins():
    size, rank = distopt.size(), distopt.rank()
    for count in (5, 50_000) if rank != 1 else ():
        inputs = whole_numbers(count)
        total = distopt.allreduce(inputs[rank], op=Sum, compression=Compression.bf16)
        assert_same(total, np.sum(inputs, axis=0) - inputs[1])
    distopt.join()
    assert distopt.allreduce(np.ones(1), op=Sum) == size


def many_named_requests(count):
    size, rank = distopt.size(), distopt.rank()
    order = np.random.default_rng(rank).permutation(count)
    handles = {
        i: distopt.allreduce_async(np.full(1 + i % 9, i + rank), name=str(i), op=Sum) for i in order
    }
    for i, handle in handles.items():
        assert distopt.synchronize(handle).tolist() == [size * i + sum(range(size))] * (1 + i % 9)


def least_sent(collective, *arguments, **options):
    """This host's bytes in several tries, since MPI connects on first use and TCP may resend."""
    tries = []
    for _ in range(3):
        before = bytes_sent()
        distopt.barrier()
        collective(*arguments, **options)
        distopt.barrier()
        tries.append(bytes_sent() - before)
    return min(tries)


def links_carry_the_least_possible():
    size, hosts = (
        distopt.size(),
        len(set(current_world().bootstrap.allgather(os.uname().nodename))),
    )
    tensor = np.ones(1 << 20, np.float32)
    own_share, others = distopt.local_size() / size, (hosts - 1) / hosts

    def sent(*call, **options):
        return least_sent(*call, **options) / tensor.nbytes

    assert 1 <= sent(distopt.allreduce, tensor) / (2 * others) <= 1.1
    assert 1 <= sent(distopt.allreduce, tensor, compression=Compression.bf16) / others <= 1.1
    assert 1 <= sent(distopt.reducescatter, tensor) / (1 - own_share - 1e-5) <= 1.1
    assert sent(distopt.broadcast, tensor, size - 1) <= 1.1
    if distopt.is_homogeneous():
        assert sent(distopt.allreduce, tensor, op=Adasum) / (2 * others) <= 1.1
    gathered = sent(distopt.allgather, tensor)
    leaders = gathered if distopt.local_rank() == 0 else 0
    assert 1 <= sum(current_world().bootstrap.allgather(leaders)) / (size * (hosts - 1)) <= 1.1


def fill_shared_memory_of(rank):
    """MPI has taken its own share by now."""
    launched_rank()
    exits.close_left_groups(wait=True)  # whose memory would come free later
    gc.collect()
    wait_for_all()
    if launched_rank() == rank:
        used = shutil.disk_usage("/dev/shm").used
        assert os.system(f"mount -o remount,size={used + (256 << 10)} /dev/shm") == 0
    wait_for_all()
