"""What the report finds in the timelines of real ranks."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distopt
from distopt.report.breakdown import EXCHANGE, WAITING, break_down
from distopt.report.reading import read_timeline
from distopt.report.verdict import slow_ranks


@pytest.mark.ranks(3)
def test_the_report_names_a_slow_rank(tmp_path):
    rank, path = distopt.rank(), tmp_path / "trace.json"
    pair = distopt.add_process_set([1, 2])
    distopt.start_timeline(path)
    distopt.barrier()
    for _ in range(6):
        time.sleep(0.5 * (rank == 2))
        if pair.included():
            distopt.allgather(1, process_set=pair)
        distopt.allreduce(np.ones(1000), name="sums")
    distopt.stop_timeline()
    distopt.barrier()
    if rank == 0:
        found = break_down(read_timeline(path))
        assert (found.step_name, found.step_count, slow_ranks(found)) == ("allreduce.sums", 5, [2])
        assert found.share(WAITING, [0, 1]) > 0.3 > found.share(WAITING, [2])


@pytest.mark.ranks(2)
def test_a_call_that_nobody_waits_for_costs_nothing(tmp_path):
    path = tmp_path / "trace.json"
    distopt.start_timeline(path)
    distopt.barrier()
    for _ in range(3):
        time.sleep(0.02 * distopt.rank())
        handle = distopt.allreduce_async(np.ones(100_000))
        while not distopt.poll(handle):
            time.sleep(0.001)
        distopt.synchronize(handle)
    distopt.stop_timeline()
    distopt.barrier()
    if distopt.rank() == 0:
        found = break_down(read_timeline(path))
        assert found.step_count == 2 and found.ranks[0].hidden > 0
        assert found.share(WAITING) == found.share(EXCHANGE) == 0


@pytest.mark.ranks(2)
def test_a_thread_that_waits_for_the_program_does_not_block_it(tmp_path):
    """As under DDP. Rank 1 comes only when rank 0 has computed for 50 ms."""
    path, computed = tmp_path / "trace.json", tmp_path / "computed"
    distopt.start_timeline(path)
    distopt.barrier()
    while distopt.rank() == 1 and not computed.exists():
        time.sleep(0.002)
    handle = distopt.allreduce_async(1.0, name="bucket")
    with ThreadPoolExecutor() as helper:
        result = helper.submit(distopt.synchronize, handle)
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass
        computed.touch()
        assert result.result() == 1
    distopt.stop_timeline()
    distopt.barrier()
    if distopt.rank() == 0:
        [call] = [call for call in read_timeline(path).calls[0] if "bucket" in call.tensor]
        assert call.done - call.begun - call.blocked > 0.045
