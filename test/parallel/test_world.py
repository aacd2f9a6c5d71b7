import numpy as np
import pytest

import distopt


@pytest.mark.ranks
def test_ranks_are_numbered_from_zero():
    assert distopt.allgather(np.array(distopt.rank())).tolist() == list(range(distopt.size()))
