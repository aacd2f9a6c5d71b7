"""Keeps the averaged model of a sharded `FusedAdamSWA` from running on this rank's parts alone."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from distopt.base.errors import DistoptError
from distopt.torch.fused import FusedAdamSWA
from distopt.torch.sharding.layout import Layout


class SwaGuard:
    """A hook on that model. It cannot gather by itself, since one rank may run the model alone."""

    def __init__(self, optimizer: Any = None) -> None:
        model = optimizer._swa_model if isinstance(optimizer, FusedAdamSWA) else None
        self._model = None if isinstance(model, torch.jit.ScriptModule) else model  # has no hooks
        self._handle: RemovableHandle | None = None
        self._witness: Tensor | None = None  # an average, which a load would overwrite
        self._version = 0

    def note_step(self, layout: Layout) -> None:
        if self._model is None or layout.size == 1:
            return
        self._witness = next((each for _, each in layout.extras if each is not None), None)
        self._version = 0 if self._witness is None else self._witness._version
        self._handle = self._handle or self._model.register_forward_pre_hook(self)

    def note_whole(self) -> None:
        if self._handle:
            self._handle.remove()
        self._handle = None

    def __call__(self, *_: Any) -> None:
        if self._witness is not None and self._witness._version == self._version:
            raise DistoptError(
                "With shard=True, each rank updates only its part of the averages in swa_model. "
                "Call optimizer.gather_averages() on all ranks before you run it."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model may be meant to load other weights."""
        return SwaGuard, ()
