"""The Chrome trace of all ranks' collectives."""

import itertools
import json
import time

import numpy as np
import pytest

import distopt
from distopt import DistoptError, _core
from distopt.base.kinds import ALLREDUCE
from distopt.world.lifecycle import current_world


def spans(path, **wanted):
    events = [
        {**event, **event["args"]} for event in json.loads(path.read_text()) if event["ph"] == "X"
    ]
    return [event for event in events if wanted.items() <= event.items()]


def await_file(path):
    while not path.exists():
        time.sleep(0.005)


@pytest.mark.ranks(3, transports=["auto", "mpi"])
def test_rank_0_alone_records_all_ranks_and_shows_the_straggler(tmp_path):
    rank, path = distopt.rank(), tmp_path / "trace.json"
    distopt.allreduce(1, name="before")
    if rank == 0:
        distopt.start_timeline(path)
    if rank == 1:
        await_file(tmp_path / "0")
        await_file(tmp_path / "2")
        time.sleep(0.1)
    handle = distopt.allreduce_async(np.ones(100_000), name="late")
    (tmp_path / str(rank)).touch()
    distopt.synchronize(handle)
    with pytest.raises(distopt.MismatchError):
        distopt.broadcast(np.ones(rank), 0)
    if rank == 0:
        distopt.stop_timeline()
    distopt.allreduce(1, name="after")

    assert {event["tensor"] for event in spans(path)} == {"allreduce.late", "broadcast"}
    assert len(spans(path, tensor="broadcast", cat="wait", outcome="failed")) == 3
    waits = spans(path, tensor="allreduce.late", name="NEGOTIATE_ALLREDUCE", cat="wait")
    assert [event["pid"] for event in waits] == [0, 1, 2]
    for early in (waits[0], waits[2]):
        assert early["ts"] + 99_000 < waits[1]["ts"] < early["ts"] + early["dur"]
    assert len(spans(path, name="ALLREDUCE", cat="transfer", bytes=800_000)) == 3
    for first, second in itertools.pairwise(spans(path, pid=rank)):
        assert first["ts"] + first["dur"] <= second["ts"] + 1e-4
    assert "CYCLE_START" not in path.read_text()


@pytest.mark.ranks(3)
def test_sets_joins_and_any_name(tmp_path):
    rank, path = distopt.rank(), tmp_path / 'odd "name\udc80.json'
    sets = [distopt.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [2])]
    name = 'a"\\\n\0</script>%s é😀'
    distopt.start_timeline(str(path), mark_cycles=True)
    for each in sets:
        if each.included():
            distopt.allgather(1, name, each)
    described, values = _core.Request(ALLREDUCE, [], None, "described"), np.ones((3, 5))
    _core.describe(described, [values], False)
    current_world().engine.run(described)
    if rank:
        distopt.allreduce(1, name="x" + "é" * 9999)
    distopt.join()
    distopt.stop_timeline()
    distopt.barrier()

    rows = {(e["pid"], e["tid"]) for e in spans(path, tensor=f"allgather.{name}", cat="wait")}
    assert rows == {(0, 1), (1, 1), (1, 2), (2, 2), (2, 3)}
    assert len(spans(path, tensor="allreduce.x" + "é" * 499, cat="wait")) == 2
    assert len(spans(path, tensor="allreduce.described", cat="wait", bytes=120)) == 3
    assert len(spans(path, name="NEGOTIATE_JOIN", pid=0, tid=0, outcome="stood in")) == 1
    events = json.loads(path.read_text())
    labels = {event["args"].get("name") for event in events if event["ph"] == "M"}
    assert {"all ranks", "process set 3"} <= labels
    assert any(event["name"] == "CYCLE_START" for event in events)


@pytest.mark.ranks(2)
def test_events_that_wait_for_rank_0_are_limited_and_counted(tmp_path):
    path, made = tmp_path / "trace.json", 17_000
    alone = distopt.add_process_set([1])
    distopt.start_timeline(path)
    for _ in range(made if alone.included() else 0):
        distopt.allreduce_(np.ones(1), name="n" * 1000, process_set=alone)
    distopt.stop_timeline()
    distopt.barrier()
    events = json.loads(path.read_text())
    [dropped] = [e["args"]["collectives"] for e in events if e["name"] == "dropped"]
    kept = sum(e["name"] == "NEGOTIATE_ALLREDUCE" for e in events)
    assert kept + dropped == made and 15_000_000 < kept * 1000 < 16 << 20


@pytest.mark.ranks(2)
def test_the_file_is_whole_on_every_rank_after_the_next_collective(tmp_path):
    alone = distopt.add_process_set([1])
    for attempt in range(20):
        path = tmp_path / f"{attempt}.json"
        distopt.start_timeline(path)
        distopt.barrier()
        for _ in range(500 if alone.included() else 0):
            distopt.allreduce(1, process_set=alone)
        distopt.stop_timeline()
        distopt.barrier()
        assert len(spans(path, name="NEGOTIATE_ALLREDUCE")) == 500


@pytest.mark.ranks(2)
def test_two_jobs_cannot_write_one_file(tmp_path):

    both = current_world().bootstrap.duplicate(current_world().settings)
    rank, path = distopt.rank(), tmp_path / "trace.json"
    distopt.shutdown()
    distopt.init([rank])
    if rank == 0:
        distopt.start_timeline(path)
        distopt.barrier()
    both.allgather(None)
    if rank == 1:
        with pytest.raises(DistoptError, match="another job is writing"):
            distopt.start_timeline(path)
    both.allgather(None)
    assert len(spans(path, name="NEGOTIATE_BARRIER")) == 1
    both.close()


@pytest.mark.ranks(2)
def test_a_path_that_cannot_be_written(tmp_path):
    for wrong, error in [(None, TypeError), ("", ValueError), ("a\0b", ValueError)]:
        with pytest.raises(error, match="file_path"):
            distopt.start_timeline(wrong)
    distopt.stop_timeline()
    for path in (tmp_path, tmp_path / "missing/trace.json") if distopt.rank() == 0 else ():
        with pytest.raises(DistoptError, match=f'cannot be written to "{path}"'):
            distopt.start_timeline(path)

    comm = list(range(distopt.size()))
    distopt.shutdown()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOROVOD_TIMELINE", str(tmp_path))
        with pytest.raises(DistoptError, match="on rank 0: Is a directory"):
            distopt.init(comm)
        assert not distopt.is_initialized()
        patch.setenv("HOROVOD_TIMELINE", str(tmp_path / "trace.json"))
        distopt.init(comm)
    distopt.barrier()
    if distopt.rank() == 0:
        assert len(spans(tmp_path / "trace.json", name="NEGOTIATE_BARRIER")) == 2


def test_the_file_outlives_a_full_disk_a_failure_and_a_kill(jobs, tmp_path):
    program = """
        import os, resource, signal, time, distopt
        from pathlib import Path
        from distopt.world.lifecycle import current_world

        distopt.init()
        distopt.start_timeline("full.json")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
        assert all(distopt.allreduce(2, op=distopt.Sum) == 4 for _ in range(20))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        while "ends here" not in Path(__file__).with_suffix(".log").read_text():
            time.sleep(0.01)  # or the launcher could drop the warning at the kill

        distopt.start_timeline("killed.json")
        distopt.allreduce(1, name="last")
        if distopt.rank() == 1:
            time.sleep(50)
        handle = distopt.allreduce_async(1, name="stuck")
        try:
            distopt._core.give_up(current_world().engine, "enough")
            distopt.synchronize(handle)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    """
    outcome = jobs.run(program, env={"DISTOPT_GRACE_SECONDS": "0"})
    assert outcome.status != 0 and outcome.output.count("The timeline ends here") == 1
    assert 0 < len(spans(tmp_path / "full.json")) < 20
    assert len(spans(tmp_path / "killed.json", tensor="allreduce.last", cat="wait")) == 2
    assert len(spans(tmp_path / "killed.json", tensor="allreduce.stuck", outcome="unfinished")) == 1
