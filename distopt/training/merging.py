"""Makes the ranks equal in what a lossy method has let differ."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from distopt import _core
from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Sum
from distopt.collectives.objects import broadcast_object
from distopt.training.active import ActiveRanks, Table
from distopt.training.memory import (
    ERROR,
    ITEMS,
    KEY,
    OUTER_ROUNDED,
    ROUNDED,
    SENT,
    WEIGHED,
    Memory,
    kind_of,
)
from distopt.world.process_sets import ProcessSet, group_of

_MERGE = "merge(), which all ranks must call after the same number of updates"


@contextlib.contextmanager
def keeping_residuals(memory: Memory) -> Iterator[None]:
    """Around a broadcast, after which a rank still owes its own."""
    own = dict(memory.arrays)
    yield
    for name, array in memory.arrays.items():
        if kind_of(name) in (ROUNDED, OUTER_ROUNDED, ERROR):
            memory.arrays[name] = own[name] if name in own else np.zeros_like(array)


def broadcast_memory(memory: Memory, root_rank: int, process_set: ProcessSet) -> None:
    if memory.kinds:
        memory.load(broadcast_object(memory.arrays, root_rank, KEY, process_set))


def merge_memory(arrays: Mapping[str, Table], process_set: ProcessSet) -> float:
    """Gives all ranks one memory, in place, with the same sums. Any rank can then save it.

    Returns how much this rank's weights count in a mean of the ranks' weights.
    """
    names = sorted(arrays)
    counts = {name: int(arrays[name]) for name in names if arrays[name].dtype.kind == "i"}
    context = f"{counts}, and {len(names)} arrays whose names hash to {_core.fingerprint(names):x}"
    by_kind: dict[str, list[Table]] = {}
    for name in names:
        by_kind.setdefault(kind_of(name), []).append(arrays[name])
    # DiLoCo weighs each worker by its items, in what it has yet to send and in what is under way.
    own, sent = (float(np.sum(arrays.get(name, 1))) for name in (ITEMS, WEIGHED))
    sends = float(group_of(process_set).engine.is_sender)
    weights = {ROUNDED: sends, OUTER_ROUNDED: sends, SENT: sent}
    ActiveRanks(process_set, _MERGE).reduce(np.zeros(0), Sum, context)
    for kind, alike in by_kind.items():
        if alike[0].dtype.kind == "f":
            average(alike, weights.get(kind, 1.0), process_set)
    return own


def average(arrays: Sequence[Table], weight: float, process_set: ProcessSet) -> list[bool]:
    """In place. Returns which have changed: those that are equal on all ranks do not travel."""
    ranks = ActiveRanks(process_set, _MERGE)
    differ = [not same for same in ranks.agree(list(map(_core.fingerprint, arrays)), "")]
    if any(differ):
        share = share_of(weight, ranks.reduce(np.array([weight, 1.0]), Sum, "weights"))
        own = [array for array, differs in zip(arrays, differ, strict=True) if differs]
        sent = [np.asarray(array * share) for array in own]  # so that a failure changes nothing
        group_of(process_set).engine.run(_core.Request(ALLREDUCE, list(sent), None, _MERGE, Sum))
        for array, mean in zip(own, sent, strict=True):
            array[...] = mean
    return differ


def share_of(weight: float, totals: Table) -> float:
    """`totals` begins with the ranks' weights and their number. With no weight, all count alike."""
    return float(weight / totals[0] if totals[0] else 1 / totals[1])
