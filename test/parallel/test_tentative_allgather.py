"""An allgather that some ranks may never come to."""

import time

import numpy as np
import pytest

import distopt
from distopt.collectives.tentative import try_allgather

pytestmark = pytest.mark.ranks(2, 3)
ALL = distopt.global_process_set


def test_it_gives_way_to_any_other_collective():
    rank, everyone = distopt.rank(), {rank: -rank for rank in range(distopt.size())}
    for patience in None, 30:
        for other in distopt.barrier, lambda: distopt.allgather(np.ones(1)):
            assert try_allgather("a test", -rank, ALL, patience) == everyone
            if rank != 1:
                assert try_allgather("a test", -rank, ALL, patience) is None
            other()


def test_ranks_in_join_are_no_reason_to_give_way():
    if rank := distopt.rank():
        time.sleep(0.05 * rank)
        assert list(try_allgather("a test", rank, ALL)) == list(range(1, distopt.size()))
    distopt.join()


def test_it_ends_when_patience_does_or_the_others_leave(tmp_path):
    if distopt.rank() == 0:
        for name in "a test", "one that nobody ever comes to":
            assert try_allgather(name, 0, ALL, patience=0.02) is None
        (tmp_path / "done").touch()
    else:
        while not (tmp_path / "done").exists():
            time.sleep(0.01)
        assert len(try_allgather("a test", 0, ALL, patience=30)) == distopt.size()
    assert distopt.allreduce(np.ones(()), op=distopt.Sum) == distopt.size()
    if distopt.rank() == 0:
        assert try_allgather("the last", 0, ALL) is None
        assert try_allgather("the last", 0, ALL) is None
