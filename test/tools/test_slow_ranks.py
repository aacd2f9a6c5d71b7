"""Ranks that sleep, as the log names them. test/native/ has the rule's own tests."""

import re
import socket

import pytest

from harness.launchers import NO_MPI
from hosts.namespaces import hosts_or_skip

# A slice lasts 10 ms, and sixty of them are long.
IMPATIENT = {"DISTOPT_STALL_WARNING_SECONDS": "0.6"}
ONE_SLOW_RANK = """
    import time, distopt

    distopt.init()
    pair = distopt.add_process_set([1, 2])
    for step in range(150):
        time.sleep(0.02 * (distopt.rank() == 2))
        if pair.included():  # so rank 1 is just as late in the next, through no fault of its own
            distopt.allreduce(1.0, process_set=pair)
        assert distopt.allreduce(1, op=distopt.Sum) == 3
"""


def named_in(outcome):
    assert outcome.status == 0
    pattern = r"rank (\d+) on (\S+) is slow: the other ranks.* have lost (\d+)% of the last \S+ s"
    found = re.findall(pattern, outcome.output)
    assert all(10 <= int(share) <= 100 for *_, share in found)
    return [(int(rank), host) for rank, host, _ in found]


@pytest.mark.parametrize("launcher", [None, pytest.param(NO_MPI, marks=pytest.mark.full)])
def test_the_log_names_a_slow_rank_once(jobs, launcher):
    outcome = jobs.run(ONE_SLOW_RANK, 3, env=IMPATIENT, launcher=launcher)
    assert named_in(outcome) == [(2, socket.gethostname())]


@pytest.mark.full
@pytest.mark.parametrize("launcher", [None, NO_MPI])
def test_the_log_names_a_slow_rank_between_hosts(jobs, launcher):
    with hosts_or_skip(2) as hosts:
        launcher = hosts.launcher(launcher or jobs.launcher, [1, 2])
        outcome = jobs.run(ONE_SLOW_RANK, 3, env=IMPATIENT, launcher=launcher)
    assert named_in(outcome) == [(2, "host1")]


@pytest.mark.full
def test_the_log_names_nobody_else(jobs):
    program = """
        import os, random, time, distopt

        def train(steps, seconds_of):
            distopt.init()
            for step in range(steps):
                time.sleep(seconds_of(step))
                distopt.allreduce(1.0)
            distopt.join()
            distopt.shutdown()

        distopt.init()
        rank = distopt.rank()
        noise = random.Random(rank)
        train(120, lambda step: 0.01 + 0.1 * (rank == 0 and step % 10 == 0))
        train(120, lambda step: noise.uniform(0, 0.03))
        train(120 if rank == 1 else 3, lambda step: 0.01)

        distopt.init()
        for step in range(100):  # rank 0's requests wait, but it does not
            time.sleep(0.01 * (rank == 1))
            handle = distopt.allreduce_async(1.0)
            time.sleep(0.01 * (rank == 0))
            time.sleep(0.01)  # apart, so that both ranks oversleep equally often
            distopt.synchronize(handle)
        distopt.shutdown()

        os.environ["DISTOPT_STALL_CHECK_DISABLE"] = "1"
        train(100, lambda step: 0.015 * rank)
    """
    assert not named_in(jobs.run(program, env=IMPATIENT))
