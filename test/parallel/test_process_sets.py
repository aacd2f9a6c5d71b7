"""Collectives over some of the ranks."""

import copy
import gc
import itertools
import json
import os
import pickle
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import distopt
from distopt import (
    MismatchError,
    ProcessSet,
    Sum,
    _core,
    add_process_set,
    global_process_set,
    remove_process_set,
)
from distopt.base.kinds import BARRIER
from distopt.world.group import Group
from distopt.world.lifecycle import current_world
from distopt.world.mpi.communicator import Communicator
from distopt.world.process_sets import group_of, registered
from distopt.world.settings import read_settings

on_each_transport = pytest.mark.ranks(4, transports=["auto", "mpi"])


def start_again(**arguments):
    is_mpi = distopt.mpi_enabled()
    comm = current_world().bootstrap.comm.Dup() if is_mpi else list(range(distopt.size()))
    distopt.shutdown()
    distopt.init(comm, **arguments)
    return comm


def ranks_by_id():
    return {number: each.ranks for number, each in registered().items()}


@on_each_transport
def test_every_collective_in_disjoint_overlapping_and_single_sets():
    rank = distopt.rank()
    for members in [add_process_set(ranks) for ranks in ([0, 2], [3, 1], [1, 2, 3], [2])]:
        ranks, where = members.ranks, {"process_set": members}
        assert ranks == sorted(ranks) and members.size() == len(ranks)
        assert members.included() is (rank in ranks)
        if not members.included():
            for call in (members.rank, lambda ps=members: distopt.barrier(ps)):
                with pytest.raises(ValueError, match=r"not in ProcessSet.*included\(\)"):
                    call()
            continue
        own, size, root = np.full(50_000, rank + 1.0), len(ranks), ranks[-1]
        assert members.rank() == ranks.index(rank)
        assert (distopt.allreduce(own, **where) == np.mean(ranks) + 1).all()
        assert (distopt.broadcast(own, root, **where) == root + 1).all()
        assert distopt.allgather(rank, **where).tolist() == ranks
        rows = np.arange(size)
        assert distopt.reducescatter(rows * rank, op=Sum, **where) == members.rank() * sum(ranks)
        moved, counts = distopt.alltoall(rows + 10 * rank, [1] * size, **where)
        assert moved.tolist() == [members.rank() + 10 * each for each in ranks]
        assert counts.tolist() == [1] * size
        assert distopt.broadcast_object(f"of {rank}", root, **where) == f"of {root}"
        assert distopt.allgather_object(rank, **where) == ranks
        distopt.barrier(members)
        with pytest.raises(ValueError, match="root_rank must be in ProcessSet"):
            distopt.broadcast(own, min(set(range(4)) - set(ranks)), **where)


@on_each_transport
def test_sets_run_at_the_same_time_under_one_name():
    rank = distopt.rank()
    sets = [add_process_set(ranks) for ranks in ([0, 1], [2, 3], [1, 2], [0, 1, 3])]
    own = [each for each in [*sets, global_process_set] if each.included()]
    random.Random(rank).shuffle(own)
    handles = [distopt.allreduce_async(rank, name="x", op=Sum, process_set=each) for each in own]
    assert [distopt.synchronize(handle) for handle in handles] == [sum(s.ranks) for s in own]

    def work(members):
        return {int(distopt.allreduce(rank, op=Sum, process_set=members)) for _ in range(10)}

    with ThreadPoolExecutor(len(own)) as threads:
        assert list(threads.map(work, own)) == [{sum(each.ranks)} for each in own]


@pytest.mark.ranks(3)
def test_adding_and_removing():
    pair = ProcessSet(np.array([2, 0]))
    assert (pair.process_set_id, pair.size(), pair.rank(), pair.included()) == (None,) * 4
    assert not remove_process_set(pair) and not remove_process_set(global_process_set)
    assert add_process_set(pair) is pair and add_process_set(range(1)).process_set_id == 2
    assert str(pair) == "ProcessSet(process_set_id=1, ranks=[0, 2], mpi_comm=None)"
    if pair.included():
        pending = distopt.allreduce_async(np.ones(100_000), op=Sum, process_set=pair)
    assert remove_process_set(pair) is True and remove_process_set(pair) is False
    assert distopt.rank() == 1 or (distopt.synchronize(pending) == 2).all()
    assert pair.process_set_id is None and ranks_by_id() == {0: [0, 1, 2], 2: [0]}
    assert add_process_set([0, 2]).process_set_id == 1
    with pytest.raises(ValueError, match="has been removed"):
        distopt.barrier(pair)


@pytest.mark.ranks(3)
def test_a_wrong_set_is_an_error_on_all_ranks():
    rank = distopt.rank()
    first, second = add_process_set([0, 1]), add_process_set([2])
    for ranks, error, message in [
        ([1, 0], ValueError, "duplicate of another"),
        ([0, 1, 2], ValueError, "duplicate of global_process_set"),
        (global_process_set, ValueError, "duplicate of global_process_set"),
        (first, ValueError, "duplicate"),
        ([], ValueError, "at least one rank"),
        ([0, 3], ValueError, "from 0 to 2, not 3"),
        ([-1], ValueError, "not -1"),
        ([1, 1], ValueError, "Rank 1 is listed twice"),
        ([0.5], ValueError, "integers"),
        (range(10**12), ValueError, "up to"),
        ([1, 2] if rank < 2 else [7], MismatchError, r"\[1, 2\] on rank 0; \[7\] on rank 2"),
    ]:
        with pytest.raises(error, match=message):
            add_process_set(ranks)
    with pytest.raises(MismatchError, match="to remove: 1 on rank 0; 2 on rank 1"):
        remove_process_set(second if rank else first)
    assert ranks_by_id() == {0: [0, 1, 2], 1: [0, 1], 2: [2]}


@pytest.mark.mpi
@pytest.mark.ranks(3)
def test_a_wrong_communicator_is_an_error_on_all_ranks():
    from mpi4py import MPI

    with pytest.raises(ValueError, match="Rank 1 is listed twice"):
        add_process_set([1, 1] if distopt.rank() == 1 else MPI.COMM_NULL)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Communicator, "split", Mock(side_effect=MPI.Exception(MPI.ERR_INTERN)))
        with pytest.raises(MPI.Exception):
            add_process_set([0, 2])
    assert ranks_by_id() == {0: [0, 1, 2]}


@pytest.mark.mpi
@pytest.mark.ranks(4)
def test_static_sets_from_lists_and_communicators_across_shutdown():
    from mpi4py import MPI

    rank, whole = distopt.rank(), current_world().bootstrap.comm
    halves = ProcessSet(whole.Split(rank % 2, -rank))
    upper = ProcessSet(whole.Split(0 if rank else MPI.UNDEFINED))
    first = ProcessSet([0])
    for _ in range(2):
        comm = start_again(process_sets=[halves, first, upper])
        assert ranks_by_id() == {0: [0, 1, 2, 3], 1: [0, 2], 2: [1, 3], 3: [0], 4: [1, 2, 3]}
        assert (halves.process_set_id, halves.rank()) == (1 + rank % 2, rank // 2)
        assert upper.included() is (rank > 0) and global_process_set.mpi_comm == comm
        assert distopt.allgather(rank, process_set=halves).tolist() == halves.ranks
    twin, new = ProcessSet([0]), ProcessSet([1])
    distopt.init(process_sets=[first, twin, new])
    assert (twin.process_set_id, new.process_set_id) == (3, 5)
    assert remove_process_set(halves) and sorted(registered()) == [0, 3, 4, 5]

    distopt.shutdown()
    assert first.process_set_id is None
    for sets, error in [
        ([ProcessSet(halves.mpi_comm), ProcessSet([0, 2])], ValueError),
        ([first] * (rank > 0), MismatchError),
        ([ProcessSet(halves.mpi_comm if rank else comm)], MismatchError),
        ("static", ValueError),
    ]:
        with pytest.raises(error):
            distopt.init(comm, sets)
        assert not distopt.is_initialized()
    distopt.init(comm, "dynamic")
    assert ranks_by_id() == {0: [0, 1, 2, 3]}


@pytest.mark.ranks(4)
def test_a_job_of_listed_ranks():
    rank = distopt.rank()
    distopt.shutdown()
    for wrong, message in [([4], "from 0 to 3"), ([(rank + 1) % 4], "not in comm")]:
        with pytest.raises(ValueError, match=message):
            distopt.init(wrong)
    for differing in ([0, 1, 2, 3][:: 1 if rank else -1], [rank, rank ^ 1]):
        with pytest.raises(MismatchError, match=rf"on comm: {re.escape(str(differing))} on rank"):
            distopt.init(differing)
    ranks = [3, 0, 1] if rank != 2 else [2]
    for _ in range(2):
        distopt.init(ranks)
    assert distopt.allgather(rank).tolist() == ranks and distopt.rank() == ranks.index(rank)
    with pytest.raises(ValueError, match="another comm"):
        distopt.init([0, 1, 2, 3])


@pytest.mark.ranks(2)
def test_copies_and_pickles_give_the_set_itself():
    alone = add_process_set([1])
    for each in (alone, global_process_set):
        assert copy.deepcopy([each])[0] is copy.copy(each) is pickle.loads(pickle.dumps(each))
    saved = pickle.dumps(alone)
    remove_process_set(alone)
    assert pickle.loads(pickle.dumps(alone)).ranks == [1]
    with pytest.raises(ValueError, match=r"no process set of the ranks \[1\]"):
        pickle.loads(saved)
    assert add_process_set([1]) is pickle.loads(saved)


@pytest.mark.ranks(3, transports=["auto"])
def test_removal_frees_threads_memory_and_communicators():
    def held():
        segments = Path("/proc/self/maps").read_text().count("/dev/shm/distopt")
        return len(os.listdir("/proc/self/task")), segments, len(os.listdir("/proc/self/fd"))

    def cycle():
        pair = add_process_set([0, 2])
        comm = pair.included() and getattr(group_of(pair).bootstrap, "comm", None)
        if pair.included():
            distopt.barrier(pair)
        assert remove_process_set(pair) and not comm

    cycle()
    gc.collect()
    before = held()
    for _ in range(8):
        cycle()
    deadline = time.monotonic() + 30  # the kernel lists a thread for a moment after its end
    while any(now > then for now, then in zip(held(), before, strict=True)):
        assert time.monotonic() < deadline, (held(), before)
        time.sleep(0.01)


@pytest.mark.ranks(4)
def test_errors_name_the_set_and_ranks_of_the_whole_job():
    rank, odd = distopt.rank(), add_process_set([1, 3])
    where = {"process_set": odd}
    if not odd.included():
        return distopt.shutdown()
    with pytest.raises(MismatchError, match=r"'x' in process set 1 .*1 on rank 1; 3 on rank 3"):
        distopt.broadcast(1, rank, "x", **where)
    with pytest.raises(MismatchError, match=r"set 1, .*'1' on rank 1; allreduce '3' on rank 3"):
        distopt.allreduce(1, name=str(rank), **where)
    assert distopt.allreduce(rank, op=Sum, **where) == 4
    if rank == 1:
        with pytest.raises(distopt.DistoptError, match=r"set 1 cannot .* rank 3 on .* exited"):
            distopt.barrier(odd)


def test_a_set_that_connects_while_the_job_breaks_is_broken_too():
    world, late = Group.alone(read_settings({})), Group.alone(read_settings({}))
    _core.give_up(world.engine, "enough")
    late.engine.belong_to(world.engine, 1, [0])
    with pytest.raises(distopt.DistoptError, match="barrier in process set 1 failed: enough"):
        late.engine.run(_core.Request(BARRIER, [], None, ""))


_WITH_SETS = """
    import dataclasses, json, time, distopt
    from pathlib import Path
    from distopt.world import deadlines, lifecycle
    from distopt.world.lifecycle import current_world

    distopt.init()
    everyone = lifecycle._everyone.duplicate(current_world().settings)
    rank, limits_of = distopt.rank(), deadlines.limits_of
    distopt.shutdown()

    def limit_new_engines(**limits):  # and not the wait to connect them, which load can prolong
        deadlines.limits_of = lambda settings, is_engine, **more: limits_of(
            dataclasses.replace(settings, **limits) if is_engine else settings, is_engine, **more
        )

    def await_that(condition):
        while not condition():
            time.sleep(0.01)

    def report(call):
        try:
            call()
        except distopt.DistoptError as error:
            with open(f"errors of {rank}", "a") as errors:
                print(f"{type(error).__name__}: {error}", file=errors)
        everyone.allgather(None)
"""


def errors_in(folder):
    return [line for path in folder.glob("errors of *") for line in path.read_text().splitlines()]


def test_ranks_that_wait_in_different_sets_break_the_whole_job(jobs, tmp_path):
    body = """
    distopt.init()
    first, second = distopt.add_process_set([0, 1]), distopt.add_process_set([1, 2])
    if rank == 1:  # so that rank 2 waits for rank 0 alone
        distopt.allreduce_async(1, name="on 2")
    own = [first, second, distopt.global_process_set][rank]
    report(lambda: distopt.allreduce(1, name=f"on {rank}", process_set=own))
    report(distopt.barrier)
    """
    assert jobs.run(_WITH_SETS + body, 3).status != 0 and len(errors_in(tmp_path)) == 6
    for error in errors_in(tmp_path):
        assert re.match("StallError: .*different process sets", error)
        assert "rank 0 waits for allreduce 'on 0' in process set 1" in error
        assert "rank 1 waits for allreduce 'on 1' in process set 2" in error
        assert "rank 2 waits for allreduce 'on 2' with all ranks" in error


def test_a_stall_in_a_set_warns_and_its_deadline_reaches_a_rank_outside_it(jobs, tmp_path):
    body = """
    distopt.init()
    limit_new_engines(stall_warning_seconds=0.2)
    pair = distopt.add_process_set([1, 2])
    if rank == 2:
        await_that(lambda: "for allreduce 'loss'" in Path(__file__).with_suffix(".log").read_text())
    if rank:
        distopt.allreduce(1, name="loss", process_set=pair)
    distopt.remove_process_set(pair)

    limit_new_engines(timeout_seconds=0.4)
    distopt.add_process_set(pair)
    everyone.allgather(None)
    if rank == 1:
        report(lambda: distopt.allreduce(1, name="loss", process_set=pair))
    else:
        await_that(lambda: current_world().engine.broken)
        report(distopt.barrier)
    """
    outcome = jobs.run(_WITH_SETS + body, 3)
    stall = r"rank 1 has waited .* 'loss' in process set 1\. Not (there yet|answering.*): rank 2 on"
    assert outcome.status != 0 and re.search(f"distopt: {stall}", outcome.output)
    assert len(errors_in(tmp_path)) == 3
    assert all(re.match(f"StallError: .*{stall}", error) for error in errors_in(tmp_path))


def test_join_waits_while_the_others_work_in_a_set_and_no_longer(jobs, tmp_path):
    body = """
    pair = distopt.ProcessSet([1, 2])
    if rank == 0:
        limit_new_engines(timeout_seconds=1.0)
    everyone.allgather(None)
    moments = [time.monotonic()]
    distopt.init(process_sets=[pair])

    def work():
        end = time.monotonic() + 1.6
        while distopt.broadcast_object(time.monotonic() < end, 1, process_set=pair):
            moments.append(time.monotonic())
            time.sleep(0.01)
        await_that(lambda: current_world().engine.broken)
        distopt.barrier()

    report(work if rank else distopt.join)
    Path(f"moments of {rank}").write_text(json.dumps([*moments, time.monotonic()]))
    everyone.allgather(None)
    """
    assert jobs.run(_WITH_SETS + body, 3).status != 0
    error = (tmp_path / "errors of 0").read_text()
    assert re.match(r"StallError: .* for join\. Not (there yet|answering.*): rank", error)
    # Load can hold the others up at any time, and the deadline then rightly passes early.
    moments = json.loads((tmp_path / "moments of 1").read_text())
    longest_rest = max(later - earlier for earlier, later in itertools.pairwise(moments))
    assert longest_rest > 0.5 or "Not answering" in error


def test_join_keeps_its_deadline_in_a_set_after_another_rank_has_left(jobs, tmp_path):
    body = """
    distopt.init()
    limit_new_engines(timeout_seconds=0.4)
    distopt.add_process_set([0, 1])
    everyone.allgather(None)
    report([distopt.join, lambda: distopt.allgather(1), distopt.shutdown][rank])
    """
    assert jobs.run(_WITH_SETS + body, 3).status != 0
    error = (tmp_path / "errors of 0").read_text()
    assert re.match(r"\w+Error: join cannot complete, because rank 2 on .* shutdown\(\)", error)
