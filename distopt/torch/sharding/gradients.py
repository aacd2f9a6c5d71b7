"""Gradients that were reduced only in the part that this rank answers for."""

import functools
from typing import Any

import torch
from torch import Tensor

from distopt.collectives.arguments import Sum
from distopt.torch import launches, norms
from distopt.torch.clipping import WholeGradients
from distopt.torch.memory import flatten
from distopt.torch.optimizer_tensors import compute_params_of
from distopt.torch.sharding.layout import Layout
from distopt.torch.tensors import requests

Wholes = list[tuple[int, Tensor]]  # gradients, each with its parameter's position


class ShardedGradients(WholeGradients):
    """They are dense, or the exchange would have reduced them whole."""

    def __init__(self, optimizer: Any, factor: float, layout: Layout) -> None:
        super().__init__(optimizer, factor)
        self.layout, self.computes = layout, compute_params_of(optimizer)
        positions = [i for i, compute in enumerate(self.computes) if compute.grad is not None]
        # Now, since the optimizer's step may clear them.
        self.wholes = [(i, whole) for i, (_, _, whole) in zip(positions, self._found, strict=True)]

    @functools.cached_property
    def _tensors(self) -> list[Tensor]:
        parts = (self.layout.own_part(position, whole) for position, whole in self.wholes)
        return [part for part in parts if part is not None]

    def _unit_norms(self) -> list[Tensor]:
        if not (wholes := self.wholes):
            return []
        clear_all_but_own(self.layout, wholes)
        own = super()._unit_norms()
        squares = flatten(own, own[0].device).double().square()
        requests.allreduce([squares], True, "unit norms", Sum, 1, 1, self.layout.process_set).run()
        return list(squares.sqrt().to(norms.precise_dtype(own)).split(list(map(len, own))))

    def _measure(self, norm_type: float) -> Tensor:
        own = super()._measure(norm_type).reshape(1)
        if self._found:  # a rank that owns no gradient has its zero on the CPU
            own = own.to(self._found[0][2].device, non_blocking=own.is_cpu)
        [(by_rank, _)] = requests.allgather([own], "gradient norm", self.layout.process_set).run()
        return norms.combine(by_rank, norm_type)


def clear_all_but_own(layout: Layout, wholes: Wholes) -> None:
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
