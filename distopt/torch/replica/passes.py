"""What a rank's backward passes show before the exchange has made the gradients alike."""

from collections.abc import Sequence

from torch import Tensor

from distopt.base.errors import DistoptError
from distopt.torch.replica.tensors import fingerprint_now

_SAMPLED_UPDATES = 2
_SAMPLED_WEIGHTS = 12
_FIRST_BYTES = 1e-12  # the share of a tensor that is rounded up to one cache line

MOVED_APART = (
    "The weights were changed between backward passes, while each rank held only its own "
    "gradients, as SAM's first step does under shard=True, optimizer.backward() or accumulation. "
    "Call optimizer.synchronize() on every rank before you move the weights by their gradients. "
    "To move them by each rank's own on purpose, make that pass inside optimizer.no_sync()."
)


class WeightWatch:
    """Notices weights that move between two exchanges, by the first bytes of a few."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._latest: int | None = None  # the weights' fingerprint in the last pass
        self.moved_to: int | None = None  # and in the first pass after they had moved
        self.moved_on_purpose = False  # after a pass inside `no_sync()`
        self.note_exchange()

    def note_exchange(self) -> None:
        self.is_watching = self._was_counted = False
        self._restarts = 0

    def note_pass(self, weights: Sequence[Tensor], is_counted: bool, is_first: bool) -> None:
        """`is_first` in its window."""
        before, self._latest = self._latest, _sample_of(weights)
        has_moved, self.is_watching = self.is_watching and before != self._latest, True
        was_counted, self._was_counted = self._was_counted, is_counted
        self.moved_on_purpose |= has_moved and not was_counted
        if has_moved and was_counted:
            self.moved_to = self.moved_to or self._latest
            self._restarts += is_first
        if self._restarts > 1:  # such a loop may never come to an exchange
            self.forget()
            raise DistoptError(MOVED_APART)

    def is_moved_on_purpose(self, weights: Sequence[Tensor]) -> bool:
        """Since the last pass."""
        is_allowed = self.is_watching and not self._was_counted
        return is_allowed and _sample_of(weights) != self._latest


class DataWatch:
    """Ranks that get the very same gradients in their first updates have the same data."""

    def __init__(self) -> None:
        self.updates_left = _SAMPLED_UPDATES
        self.fingerprint: int | None = None

    def note_pass(self, gradients: Sequence[Tensor | None]) -> None:
        dense = [each for each in gradients if each is not None and not each.is_sparse]
        if self.fingerprint is None and any(map(Tensor.any, dense)):
            self.fingerprint = fingerprint_now(dense)

    def is_same_data(self, were_alike: bool) -> bool:
        """Call it once for each update."""
        is_sampled, self.fingerprint = self.updates_left > 0, None
        self.updates_left = self.updates_left - 1 if is_sampled and were_alike else 0
        return is_sampled and were_alike and not self.updates_left


def first_bytes_of(weights: Sequence[Tensor]) -> int:
    return fingerprint_now(weights, _FIRST_BYTES)


def _sample_of(weights: Sequence[Tensor]) -> int:
    """The last are trained even where most are frozen."""
    stride = len(weights) // _SAMPLED_WEIGHTS | 1
    return first_bytes_of([*weights[::stride], *weights[-2:]])
