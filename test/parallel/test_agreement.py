"""Handles, names, threads, and ranks that disagree."""

import gc
import random
import re
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distopt
from collective_cases import load, on_each_adapter
from distopt import MismatchError, Sum

on_each_transport = pytest.mark.ranks(2, 3, 4, transports=["auto", "mpi"])


def assert_job_goes_on():
    assert distopt.allreduce(np.array(1), op=Sum) == distopt.size()


@pytest.mark.ranks(2, 3)
def test_a_request_completes_in_the_background_once_all_have_made_it(tmp_path):
    while distopt.rank() == 1 and not (tmp_path / "polled").exists():
        time.sleep(0.005)
    handle = distopt.allreduce_async(np.ones(100_000), op=Sum)
    if distopt.rank() == 0:
        time.sleep(0.05)
        assert not distopt.poll(handle)
        (tmp_path / "polled").touch()
    while not distopt.poll(handle):
        time.sleep(0.001)
    assert (distopt.synchronize(handle) == distopt.size()).all()
    for use in (distopt.poll, distopt.synchronize):
        with pytest.raises(ValueError, match="synchronized once"):
            use(handle)


@pytest.mark.ranks(2)
@on_each_adapter
def test_a_handle_keeps_its_tensor_alive_and_no_longer(adapter):
    module, kind = load(adapter)
    for start in (module.allreduce_async, module.allreduce_async_, module.allgather_async):
        tensor = kind.wrap(np.ones(3))
        handle, reference = start(tensor), weakref.ref(tensor)
        del tensor
        assert reference() is not None
        assert set(module.synchronize(handle).tolist()) == {1}
        gc.collect(0)
        assert reference() is None


@on_each_transport
def test_named_requests_in_any_order_and_at_any_time():
    size, rank = distopt.size(), distopt.rank()
    own = random.Random(rank)
    kinds = [
        (distopt.allreduce_async, {"op": Sum}, lambda parts: sum(parts)),
        (distopt.broadcast_async, {"root_rank": 1}, lambda parts: parts[1]),
        (distopt.allgather_async, {}, np.concatenate),
    ]

    def values(number, peer):
        return np.arange(1 + number**3) * (peer + 1)

    for _ in range(3):
        handles = {}
        for number in own.sample(range(30), 30):
            start, arguments, _ = kinds[number % 3]
            handles[number] = start(values(number, rank), name=str(number // 3), **arguments)
            time.sleep(own.choice([0, 0, 0.002]))
        for number in own.sample(range(30), 30):
            expected = kinds[number % 3][2]([values(number, peer) for peer in range(size)])
            assert np.array_equal(distopt.synchronize(handles[number]), expected)


@pytest.mark.ranks(3)
def test_thousands_of_names_that_are_made_at_once_or_one_by_one():
    rank, count = distopt.rank(), 10_000
    order = random.Random(rank).sample(range(count), count)
    handles = {n: distopt.allreduce_async(n + rank, name=str(n), op=Sum) for n in order}
    assert all(distopt.synchronize(handles[n]) == 3 * n + 3 for n in order)

    # Each rank has many requests waiting, which the others then make in turn.
    own = {n: distopt.allreduce_async(n, name=str(n)) for n in range(rank, 90, 3)}
    for n in reversed(range(90)):
        result = distopt.synchronize(own[n]) if n in own else distopt.allreduce(n, name=str(n))
        assert result == n


@pytest.mark.ranks(2, 3)
def test_a_barrier_does_not_wait_for_a_pending_named_request():
    early = distopt.rank() == 0
    handle = distopt.allreduce_async(1, name="loss", op=Sum) if early else None
    assert distopt.barrier() is None
    assert not (early and distopt.poll(handle))
    distopt.barrier()
    handle = handle or distopt.allreduce_async(1, name="loss", op=Sum)
    assert distopt.synchronize(handle) == distopt.size()


@pytest.mark.ranks(2, 3)
def test_unnamed_requests_keep_their_order_among_named_ones():
    handles = []
    for number in range(20):
        if number == 5 * distopt.rank():
            named = distopt.allreduce_async(np.array(-1), name="named")
        handles.append(distopt.allreduce_async(np.array(number)))
    assert distopt.allreduce(np.array(20)) == 20
    assert [distopt.synchronize(handle) for handle in handles[::-1]] == list(range(20))[::-1]
    assert distopt.synchronize(named) == -1


@pytest.mark.ranks(2, 3)
def test_a_slow_rank_is_not_taken_for_a_deadlock():
    early = distopt.rank() == 0
    if early:
        later = distopt.allreduce_async(np.array(2), name="later")
        time.sleep(0.8)
    assert distopt.allreduce(np.array(1), name="first") == 1
    result = distopt.synchronize(later) if early else distopt.allreduce(np.array(2), name="later")
    assert result == 2


@on_each_transport
def test_threads_with_names_of_their_own():
    def work(number):
        for turn in range(15):
            values = np.full(1 + 9000 * number, turn + number)
            total = distopt.allreduce(values, name=f"thread {number}", op=Sum)
            assert np.array_equal(total, values * distopt.size())
        return distopt.allgather_object(number, name=f"object {number}")

    numbers = random.Random(distopt.rank()).sample(range(4), 4)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, numbers)) == [[n] * distopt.size() for n in numbers]


@pytest.mark.ranks(3)
def test_a_thread_that_waits_is_not_taken_for_its_rank():
    pair, results = distopt.add_process_set([0, 1]), []
    with ThreadPoolExecutor(2) as threads:
        for name in ("ab", "ba", "")[distopt.rank()]:
            handle = distopt.allreduce_async(1, name=name, op=Sum, process_set=pair)
            results.append(threads.submit(distopt.synchronize, handle))
            time.sleep(0.8 * (len(results) == 1))
    assert [each.result() for each in results] == [2] * len(results)
    distopt.remove_process_set(pair)


@pytest.mark.ranks(1, 2)
def test_a_name_in_flight_is_refused():
    """It is held for its own kind of collective alone, until `synchronize`, even once done."""
    kinds = ["allreduce", "broadcast", "allgather", "reducescatter", "alltoall"]

    def call(function):
        tensor = [np.ones(2)] if function.startswith("grouped") else np.ones(2)
        root = {"root_rank": 0} if function.startswith("broadcast") else {}
        return getattr(distopt, function)(tensor, name="loss", **root)

    handles = [call(f"{kind}_async") for kind in kinds]
    while not all(map(distopt.poll, handles)):
        time.sleep(0.001)
    for kind, handle in zip(kinds, handles, strict=True):
        for form in filter(re.compile(f"(grouped_)?{kind}(_async)?_?").fullmatch, distopt.__all__):
            with pytest.raises(ValueError, match=r"'loss'.*in flight"):
                call(form)
        distopt.synchronize(handle)
        assert set(call(kind).tolist()) == {1}


@on_each_transport
@pytest.mark.parametrize("rows", [2, 50_000])
def test_a_mismatch_names_tensor_ranks_and_values_and_changes_nothing(rows):
    last = distopt.size() - 1
    others = {1: "rank 0", 2: "ranks 0, 1", 3: "ranks 0-2"}[last]
    own = np.full((rows, 3), distopt.rank() + 1, np.float32)
    flat, shape = own.reshape(-1), own.shape
    for function, usual, odd, aspect, values in [
        ("allreduce_", {}, {"tensor": own.view(np.int32)}, "dtype", ("float32", "int32")),
        ("allreduce_", {}, {"tensor": flat}, "shape", (shape, flat.shape)),
        ("allreduce_", {}, {"tensor": own[:0]}, "shape", (shape, (0, 3))),
        ("allreduce_", {}, {"op": Sum}, "op", ("Average", "Sum")),
        ("allreduce_", {}, {"prescale_factor": 0.1}, "prescale_factor", (1, 0.1)),
        ("reducescatter", {}, {"postscale_factor": 2}, "postscale_factor", (1, 2)),
        ("broadcast_", {"root_rank": 0}, {"root_rank": 1}, "root_rank", (0, 1)),
        ("allgather", {}, {"tensor": own.reshape(-1, 2)}, "shape", ("(any, 3)", "(any, 2)")),
    ]:
        arguments = {"tensor": own, **usual, **(odd if distopt.rank() == last else {})}
        with pytest.raises(MismatchError, match=f"'weights' on .*{aspect}") as caught:
            getattr(distopt, function)(name="weights", **arguments)
        assert f"{values[0]} on {others}; {values[1]} on rank {last}" in str(caught.value)
        assert (own == distopt.rank() + 1).all()
    assert_job_goes_on()


@pytest.mark.ranks(2, 3)
def test_a_mismatch_in_a_group_fails_that_request_alone():
    odd = distopt.rank() == 1
    first = np.full(3, distopt.rank())
    bad = distopt.grouped_allreduce_async_([first, np.ones(2 + odd)])
    short = distopt.grouped_allreduce_async([first] * (2 + odd))
    good = distopt.allreduce_async(np.array(4))
    with pytest.raises(MismatchError, match=r"shape of tensor 1: \(2,\) on rank"):
        distopt.synchronize(bad)
    with pytest.raises(MismatchError, match="number of tensors"):
        distopt.synchronize(short)
    assert distopt.synchronize(good) == 4 and (first == distopt.rank()).all()


@pytest.mark.ranks(2, 3)
def test_ranks_that_wait_for_different_collectives_are_told_at_once():
    values = np.full(2, distopt.rank())
    with pytest.raises(
        MismatchError, match=r"barrier on rank 0; allreduce 'loss' on rank.*join\(\)"
    ):
        distopt.allreduce_(values, name="loss") if distopt.rank() else distopt.barrier()
    assert (values == distopt.rank()).all()
    assert_job_goes_on()


@pytest.mark.ranks(2)
def test_a_name_stays_text_in_a_message():
    for name, shown in [
        ("a\n\x1b%s\0", r"a\x0a\x1b%s\x00"),
        ("é" * 999, "éé..."),
        ("\udc80", "dc80"),
    ]:
        with pytest.raises(MismatchError, match=re.escape(shown)) as caught:
            distopt.allreduce(np.ones(distopt.rank()), name=name)
        assert str(caught.value).isprintable() and len(str(caught.value)) < 400


@pytest.mark.ranks(2, 3)
def test_a_rank_that_leaves_completes_what_it_started_and_fails_the_rest():
    handle = distopt.allreduce_async(np.ones(100_000), op=Sum)
    size = distopt.size()
    if distopt.rank() == 1:
        distopt.shutdown()
    else:
        for _ in range(2):
            with pytest.raises(distopt.DistoptError, match=r"'next'.*rank 1 on .* exited"):
                distopt.allreduce(np.ones(1), name="next")
    assert (distopt.synchronize(handle) == size).all()
