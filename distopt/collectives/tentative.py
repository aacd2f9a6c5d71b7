"""Finds out whether the other ranks come to a place that they may never reach."""

import pickle
import time
from typing import TypeVar

import numpy as np

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.collectives.arguments import ALLGATHER
from distopt.world.process_sets import ProcessSet, group_of

T = TypeVar("T")

_POLL_SECONDS = 0.001


def try_allgather(
    name: str, own: T, process_set: ProcessSet, patience: float | None = None
) -> dict[int, T] | None:
    """The `own` of each rank that is not in `join()`, by its rank in the whole job.

    The answer is None as soon as some rank waits for another collective, or has left. It is None
    after `patience` seconds too, for ranks that wait by other means. The offer then stays open, so
    the last rank to come still hears from all.
    """
    engine = group_of(process_set).engine
    payload = np.frombuffer(pickle.dumps(own, pickle.HIGHEST_PROTOCOL), np.uint8)
    request = _core.Request(ALLGATHER, [payload], None, name)
    request.yields = request.over_active = True
    try:
        if patience is None:
            engine.run(request)
        else:
            engine.submit(request)
            deadline = time.monotonic() + patience
            while not engine.poll(request):
                if time.monotonic() > deadline:
                    return None
                time.sleep(_POLL_SECONDS)
            engine.wait(request)
    except DistoptError:
        if engine.closed:
            return None
        raise
    if request.declined:
        return None
    [(joined, lengths)] = request.results()
    parts = zip(process_set.ranks, np.split(joined, np.cumsum(lengths)[:-1]), strict=True)
    return {rank: pickle.loads(part.data) for rank, part in parts if len(part)}
