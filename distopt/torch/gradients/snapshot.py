"""Tells later what a script has done to the gradients, without copying them."""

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
    leave the counters alone, so the size of one small gradient is kept as a witness too.
    """

    def __init__(self, gradients: Gradients, order: Sequence[int]) -> None:
        super().__init__(gradients)
        self._versions = [None if tensor is None else tensor._version for tensor in gradients]
        self._witness = first_nonzero(gradients, order)
        self._magnitude = self._measure(gradients)

    def was_all_zero(self) -> bool:
        return self._witness is None

    def edited(self, gradients: Gradients) -> list[int]:
        """The positions whose gradient was there and has changed. Dropping one is no edit."""
        changed = set(self.replaced(gradients))
        if self._witness is not None and self._measure(gradients) != self._magnitude:
            changed.add(self._witness)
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
        is_kept = self._witness is not None and self._witness in sources
        self._witness = sources.index(self._witness) if is_kept else None

    def _measure(self, gradients: Gradients) -> str:
        """As text, so that NaN equals NaN."""
        gradient = None if self._witness is None else gradients[self._witness]
        if gradient is None or _values(gradient).numel() == 0:
            return ""
        return repr(torch.linalg.vector_norm(_values(gradient), float("inf")).item())


def _values(gradient: Tensor) -> Tensor:
    gradient = gradient.detach()
    return gradient._values() if gradient.is_sparse else gradient
