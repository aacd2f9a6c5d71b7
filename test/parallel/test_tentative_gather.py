"""An allgather that some ranks may never come to."""

import time

import numpy as np
import pytest

import distopt
from distopt.training.active import ActiveRanks

pytestmark = pytest.mark.ranks(2, 3)
ALL = distopt.global_process_set


def test_it_gives_way_to_any_other_collective():
    rank, everyone = distopt.rank(), {rank: -rank for rank in range(distopt.size())}
    for patience in None, 30:
        for other in distopt.barrier, lambda: distopt.allgather(np.ones(1)):
            assert ActiveRanks(ALL, "a test").try_gather_objects(-rank, patience) == everyone
            if rank != 1:
                assert ActiveRanks(ALL, "a test").try_gather_objects(-rank, patience) is None
            other()


def test_ranks_in_join_are_no_reason_to_give_way():
    if rank := distopt.rank():
        time.sleep(0.05 * rank)
        assert list(ActiveRanks(ALL, "a test").try_gather_objects(rank)) == list(
            range(1, distopt.size())
        )
    distopt.join()


def test_it_ends_when_patience_does_or_the_others_leave(tmp_path):
    if distopt.rank() == 0:
        for name in "a test", "one that nobody ever comes to":
            assert ActiveRanks(ALL, name).try_gather_objects(0, patience=0.02) is None
        (tmp_path / "done").touch()
    else:
        while not (tmp_path / "done").exists():
            time.sleep(0.01)
        assert len(ActiveRanks(ALL, "a test").try_gather_objects(0, patience=30)) == distopt.size()
    assert distopt.allreduce(np.ones(()), op=distopt.Sum) == distopt.size()
    if distopt.rank() == 0:
        assert ActiveRanks(ALL, "the last").try_gather_objects(0) is None
        assert ActiveRanks(ALL, "the last").try_gather_objects(0) is None
