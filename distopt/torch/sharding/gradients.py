"""Gradients that were reduced only in the part that this rank answers for."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distopt.collectives.arguments import Sum
from distopt.torch import launches, norms
from distopt.torch.clipping import WholeGradients
from distopt.torch.gradients.snapshot import watch
from distopt.torch.memory import flatten
from distopt.torch.optimizer_tensors import compute_params_of
from distopt.torch.sharding.layout import Layout
from distopt.torch.tensors import requests


class ShardedGradients(WholeGradients):
    """They are dense, or the exchange would have reduced them whole."""

    def __init__(self, optimizer: Any, factor: float, layout: Layout) -> None:
        super().__init__(optimizer, factor)
        self._layout = layout
        gradients = [compute.grad for compute in compute_params_of(optimizer)]
        positions = [i for i, gradient in enumerate(gradients) if gradient is not None]
        # Now, since the optimizer's step may clear them.
        self._wholes = [(i, whole) for i, (_, _, whole) in zip(positions, self._found, strict=True)]

    @functools.cached_property
    def _tensors(self) -> list[Tensor]:
        parts = (self._layout.own_part(position, whole) for position, whole in self._wholes)
        return [part for part in parts if part is not None]

    def _unit_norms(self) -> list[Tensor]:
        if not (wholes := self._wholes):
            return []
        _clear_all_but_own(self._layout, wholes)
        own = super()._unit_norms()
        squares = flatten(own, own[0].device).double().square()
        requests.allreduce([squares], True, "unit norms", Sum, 1, 1, self._layout.process_set).run()
        return list(squares.sqrt().to(norms.precise_dtype(own)).split(list(map(len, own))))

    def leftover(self) -> Callable[[], None]:
        """What makes the gradients fit to be added to and averaged again, should they be kept."""
        layout, factor = self._layout, self.factor * self._layout.size
        watch([whole for _, whole in self._wholes])  # a script may write new ones through `.data`
        left = [(i, weakref.ref(whole), whole._version) for i, whole in self._wholes]

        @torch.no_grad()
        def restore() -> None:
            kept = [
                (position, whole)
                for position, reference, version in left
                if (whole := reference()) is not None and whole._version == version
            ]
            _clear_all_but_own(layout, kept)
            for alike in launches.alike(whole for _, whole in kept):
                torch._foreach_mul_(alike, factor)

        return restore

    def _measure(self, norm_type: float) -> Tensor:
        own = super()._measure(norm_type).reshape(1)
        if self._found:  # a rank that owns no gradient has its zero on the CPU
            own = own.to(self._found[0][2].device, non_blocking=own.is_cpu)
        [(by_rank, _)] = requests.allgather([own], "gradient norm", self._layout.process_set).run()
        return norms.combine(by_rank, norm_type)


def _clear_all_but_own(layout: Layout, wholes: list[tuple[int, Tensor]]) -> None:
    others = []
    for position, whole in wholes:
        if (part := layout.own_part(position, whole)) is None:
            others.append(whole)
        elif part is not whole:
            flat = whole.as_strided((whole.numel(),), (1,))
            first = part.storage_offset() - whole.storage_offset()
            others += [flat[:first], flat[first + len(part) :]]
    for alike in launches.alike(others):
        torch._foreach_zero_(alike)
