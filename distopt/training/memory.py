"""What a lossy method keeps from one update to the next, as named arrays on the host.

A name is a kind, and perhaps a position: `anchor_3` is the anchor of the optimizer's fourth weight.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Sum
from distopt.collectives.objects import broadcast_object
from distopt.training.active import ActiveRanks, Table
from distopt.world.process_sets import ProcessSet, group_of

Arrays = dict[str, Table]

KEY = "distopt_memory"
FORMAT = 1
ROUNDED = "rounded"  # the kind of int8's residuals, which only its senders have
OUTER_ROUNDED = "outer"  # the same, of changes of the weights
ERROR = "error"  # that of PowerSGD's
_DTYPES = ("float32", "float64", "int32")
_MERGE = "merge(), which all ranks must call after the same number of updates"


class Memory:
    """A reducer writes drafts, which count only once their update is applied."""

    def __init__(self, kinds: Sequence[str] = ()) -> None:
        self.kinds = frozenset(kinds)
        self.arrays: Arrays = {}
        self.is_lent = False  # so that `arrays` are another's, and must change in place
        self._drafts: Arrays = {}
        self._spares: Arrays = {}

    def get(self, name: str, shape: tuple[int, ...], dtype: Any = np.float32) -> Table:
        """The latest. One that is missing, or was saved in another shape, is zero."""
        if name in self._drafts:
            return self._drafts[name]
        known = self.arrays.get(name)
        if known is None or known.shape != shape:
            known = np.zeros(shape, dtype)
        array = self.arrays[name] = known.astype(dtype, copy=False)
        return array

    def draft(self, name: str) -> Table:
        """Where its next value goes, after `get`. That may be the same memory."""
        if name not in self._drafts:
            kept, spare = self.arrays[name], self._spares.pop(name, None)
            fits = spare is not None and spare.shape == kept.shape
            self._drafts[name] = spare if spare is not None and fits else np.empty_like(kept)
        return self._drafts[name]

    def commit(self) -> None:
        for name, draft in self._drafts.items():
            if self.is_lent:
                self.arrays[name][...] = draft
            else:
                self._drafts[name], self.arrays[name] = self.arrays[name], draft
        self.drop_drafts()

    def drop_drafts(self) -> None:
        self._spares.update(self._drafts)
        self._drafts.clear()

    def load(self, arrays: Mapping[str, Table]) -> None:
        """Copies those that belong to its method."""
        self.drop_drafts()
        self.arrays = {
            name: np.array(array, order="C")
            for name, array in arrays.items()
            if kind_of(name) in self.kinds
        }


def kind_of(name: str) -> str:
    return name.partition("_")[0]


def check_saved(version: Any, arrays: Any) -> Arrays:
    if version != FORMAT:
        raise DistoptError(
            f"The saved residuals or outer state have format {version!r}, and this distopt reads "
            f"format {FORMAT}. Upgrade distopt. Nothing was loaded."
        )
    if not isinstance(arrays, Mapping) or not all(
        isinstance(name, str) and isinstance(array, np.ndarray) and array.dtype.name in _DTYPES
        for name, array in arrays.items()
    ):
        raise ValueError(
            f"The saved {KEY!r} is damaged: it must hold arrays of {', '.join(_DTYPES)}. Delete "
            "that entry to do without its residuals and outer state. Nothing was loaded."
        )
    return dict(arrays)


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
    own, sent = (float(np.sum(arrays.get(name, 1))) for name in ("items", "weighed"))
    sends = float(group_of(process_set).engine.is_sender)
    weights = {ROUNDED: sends, OUTER_ROUNDED: sends, "sent": sent}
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
