"""Tells later what a script has done to the gradients, without copying them."""

import operator
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

Gradients = Sequence[Tensor | None]


def first_nonzero(gradients: Gradients, order: Sequence[int]) -> int | None:
    """With the smallest tensors first in `order`, this seldom reads more than one bias."""
    for position in order:
        gradient = gradients[position]
        if gradient is not None and _values(gradient).any():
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

    def rearrange(self, sources: Sequence[int | None]) -> None:
        """Follows a change in the list of parameters. `sources` are their former positions."""
        self._tensors = [None if source is None else self._tensors[source] for source in sources]


class Contents(Identities):
    """Also notices changes in place.

    Version counters show most of them. Those made through `.data`, or by `GradScaler.unscale_`,
    leave the counters alone, so the size of one small gradient is kept as a witness too. If
    `thorough`, that of every gradient is, at the cost of reading them all.
    """

    def __init__(self, gradients: Gradients, order: Sequence[int], thorough: bool) -> None:
        super().__init__(gradients)
        self._versions = _versions_of(gradients)
        witness = first_nonzero(gradients, order)
        witnesses = () if witness is None else order if thorough else [witness]
        self._magnitudes = {position: _measure(gradients[position]) for position in witnesses}

    def was_all_zero(self) -> bool:
        return not self._magnitudes

    def edited(self, gradients: Gradients) -> list[int]:
        """The positions whose gradient was there and has changed. Dropping one is no edit."""
        changed = set(self.replaced(gradients))
        changed.update(i for i, size in self._magnitudes.items() if _measure(gradients[i]) != size)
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


def _measure(gradient: Tensor | None) -> str:
    """As text, so that NaN equals NaN."""
    if gradient is None or (values := _values(gradient)).numel() == 0:
        return ""
    return repr(torch.linalg.vector_norm(values, float("inf")).item())


def _values(gradient: Tensor) -> Tensor:
    gradient = gradient.detach()
    return gradient._values() if gradient.is_sparse else gradient
