"""What a lossy method keeps from one update to the next, as named arrays on the host.

A name is a kind, and perhaps a position: `anchor_3` is the anchor of the optimizer's fourth weight.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distopt.base.errors import DistoptError
from distopt.training.active import Table

Arrays = dict[str, Table]

KEY = "distopt_memory"
FORMAT = 1
ROUNDED = "rounded"  # the kind of int8's residuals, which only its senders have
OUTER_ROUNDED = "outer"  # the same, of changes of the weights
ERROR = "error"  # that of PowerSGD's
ITEMS = "items"  # that a worker of DiLoCo has trained on since its last change left
SENT, WEIGHED = "sent", "weighed"  # a change that is under way, and its items
_DTYPES = ("float32", "float64", "int32")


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
            if spare is None or spare.shape != kept.shape:
                spare = np.empty_like(kept)
            self._drafts[name] = spare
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
