"""A sparse gradient as a dense block of the rows that any rank has, or of all its rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distopt.torch.gradients.rule import Rule


@dataclass(frozen=True)
class Rows:
    """The rows of a gradient with `sparse_dims` sparse axes, which count as one."""

    shape: torch.Size
    sparse_dims: int
    numbers: Tensor  # ascending
    sends_all: bool

    def block(self, gradient: Tensor | None, dtype: torch.dtype) -> Tensor:
        count = math.prod(self.shape[: self.sparse_dims]) if self.sends_all else len(self.numbers)
        block = self.numbers.new_zeros((count, *self.shape[self.sparse_dims :]), dtype=dtype)
        if gradient is not None:
            own = _numbers_of(gradient)
            places = own if self.sends_all else torch.searchsorted(self.numbers, own)
            block[places] = gradient.values()
        return block.view(self.shape) if self.sends_all else block

    def gradient(self, block: Tensor) -> Tensor:
        indices = torch.stack(torch.unravel_index(self.numbers, self.shape[: self.sparse_dims]))
        values = block.to(indices.device)
        return torch.sparse_coo_tensor(
            indices,
            values[tuple(indices)] if self.sends_all else values,
            self.shape,
            device=indices.device,
            check_invariants=False,
            is_coalesced=True,
        )


def find_rows(
    rule: Rule, sparse: Mapping[int, tuple[Tensor, Tensor | None, int]], purpose: str
) -> dict[int, Rows]:
    """All ranks call this, with a parameter, its coalesced gradient, and the sparse axes."""
    if not sparse:
        return {}
    own = [
        np.empty(0, np.int64) if gradient is None else _numbers_of(gradient).cpu().numpy()
        for _, gradient, _ in sparse.values()
    ]
    shapes = [tuple(param.shape) for param, _, _ in sparse.values()]
    gathered = rule.ranks.gather(own, f"{purpose}, with sparse gradients of shapes {shapes}")
    # Also rows whose values are zero, since some optimizers move just the rows that they are given.
    unions = [np.unique(np.concatenate(by_rank)) for by_rank in gathered]
    return {
        position: Rows(
            param.shape, dims, torch.from_numpy(union).to(param.device), rule.sparse_as_dense
        )
        for (position, (param, _, dims)), union in zip(sparse.items(), unions, strict=True)
    }


def _numbers_of(gradient: Tensor) -> Tensor:
    indices = gradient.indices()
    numbers = indices[0]
    for length, index in zip(gradient.shape[1:], indices[1:], strict=False):
        numbers = numbers * length + index
    return numbers
