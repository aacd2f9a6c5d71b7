"""Tells later what a script has done to the gradients, without copying them."""

import contextlib
import math
import operator
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from distopt import _core
from distopt.torch.memory import export

Gradients = Sequence[Tensor | None]
# To read a value anywhere else makes the host wait for the device.
is_on_host = operator.attrgetter("is_cpu")


def first_nonzero(gradients: Gradients, order: Sequence[int]) -> int | None:
    """With the smallest tensors first in `order`, this seldom reads more than one bias."""
    for position in order:
        if _measure(gradients[position]):
            return position
    return None


class Identities:
    """Which tensor each gradient was."""

    def __init__(self, gradients: Gradients) -> None:
        self._tensors: list[weakref.ref[Tensor] | None]
        try:
            self._tensors = list(map(weakref.ref, gradients))  # type: ignore[arg-type]
        except TypeError:
            self._tensors = [None if each is None else weakref.ref(each) for each in gradients]

    def added(self, gradients: Gradients) -> list[int]:
        return [i for i in self.replaced(gradients) if self._tensors[i] is None]

    def replaced(self, gradients: Gradients) -> list[int]:
        """The positions that now hold another tensor, or hold one for the first time."""
        if all(self._tensors):  # the usual case, with no loop in Python
            before = map(weakref.ref.__call__, self._tensors)  # type: ignore[arg-type]
            if all(map(operator.is_, before, gradients)):
                return []
        return [
            position
            for position, (before, now) in enumerate(zip(self._tensors, gradients, strict=True))
            if now is not None and (before is None or before() is not now)
        ]

    def look_alike(self, gradients: Gradients) -> bool:
        """Whether all is as it was, as far as can be told without reading a value."""
        pairs = zip(self._tensors, gradients, strict=True)
        return all(now is None if ref is None else ref() is now is not None for ref, now in pairs)

    def rearrange(self, sources: Sequence[int | None]) -> None:
        """Follows a change in the list of parameters. `sources` are their former positions."""
        self._tensors = [None if source is None else self._tensors[source] for source in sources]


class Contents(Identities):
    """Also notices changes in place.

    Version counters show most of them. Those made through `.data`, or by `GradScaler.unscale_`,
    leave the counters alone, so the size of one small gradient is kept as a witness too. If
    `thorough`, that of every gradient is, at the cost of reading them all. Unless `may_read`, the
    witness stays on its device, where the host need not wait for it.
    """

    def __init__(
        self, gradients: Gradients, order: Sequence[int], thorough: bool, may_read: bool
    ) -> None:
        super().__init__(gradients)
        self._versions = _versions_of(gradients)
        if may_read:
            witness = first_nonzero(gradients, order)
        else:
            witness = next((i for i in order if gradients[i] is not None), None)
        witnesses = () if witness is None else order if thorough and may_read else [witness]
        self._magnitudes = {position: _measure(gradients[position]) for position in witnesses}

    def was_all_zero(self) -> bool:
        return not any(self._magnitudes.values())

    def look_alike(self, gradients: Gradients) -> bool:
        return super().look_alike(gradients) and _versions_of(gradients) == self._versions

    def edited(self, gradients: Gradients) -> list[int]:
        """The positions whose gradient was there and has changed. Dropping one is no edit."""
        changed = set(self.replaced(gradients))
        sizes = self._magnitudes.items()
        changed.update(i for i, size in sizes if not are_equal(_measure(gradients[i]), size))
        if not changed and _versions_of(gradients) == self._versions:
            return []
        return [
            position
            for position, (version, now) in enumerate(zip(self._versions, gradients, strict=True))
            if version is not None
            and now is not None
            and (position in changed or now._version != version)
        ]

    def untouched(self, gradients: Gradients) -> list[int]:
        """The positions whose gradient was there and is as it was."""
        changed = {*self.edited(gradients), *self.added(gradients)}
        return [i for i, now in enumerate(gradients) if now is not None and i not in changed]

    def dropped(self, gradients: Gradients) -> bool:
        pairs = zip(self._versions, gradients, strict=True)
        return any(version is not None and now is None for version, now in pairs)

    def rearrange(self, sources: Sequence[int | None]) -> None:
        super().rearrange(sources)
        self._versions = [None if source is None else self._versions[source] for source in sources]
        known = self._magnitudes
        self._magnitudes = {i: known[at] for i, at in enumerate(sources) if at in known}


def _versions_of(gradients: Gradients) -> list[int | None]:
    return [None if tensor is None else tensor._version for tensor in gradients]


def are_equal(first: Tensor | float, second: Tensor | float) -> bool:
    """For single numbers. As text, NaN equals NaN."""
    return len({repr(n.item() if isinstance(n, Tensor) else n) for n in (first, second)}) == 1


def _measure(gradient: Tensor | None) -> Tensor | float:
    """The greatest magnitude. The core finds that of a small tensor in a tenth of torch's time."""
    if gradient is None:
        return 0.0
    if type(gradient) is Tensor and is_on_host(gradient):
        with contextlib.suppress(ValueError, TypeError, BufferError, RuntimeError):
            return _core.norms(export([gradient]), math.inf)[0]
    values = gradient.detach()._values() if gradient.is_sparse else gradient.detach()
    return torch.linalg.vector_norm(values, math.inf) if values.numel() else 0.0
