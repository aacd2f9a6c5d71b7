"""The tensor operations that a clip needs, for PyTorch."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.torch import norms
from distopt.torch.optimizer_tensors import compute_params_of, params_of
from distopt.training.active import ActiveRanks
from distopt.training.clipping import Gradients


class WholeGradients(Gradients):
    """Gradients of which every rank holds all. Use it under `torch.no_grad()`.

    Scaling only collects a `factor`, which `settle` applies.
    """

    norm_epsilon = 1e-6

    def __init__(self, optimizer: Optimizer, factor: float) -> None:
        self.factor = factor
        self._optimizer = optimizer
        self._known_norms: dict[float, Tensor] = {}
        self.first_norm: Tensor | None = None

    @functools.cached_property
    def _found(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each parameter that has a gradient, its compute copy, and that gradient's values."""
        pairs = zip(params_of(self._optimizer), compute_params_of(self._optimizer), strict=True)
        found = {
            id(compute): (
                param,
                compute,
                _sparse_values(compute, gradient) if gradient.is_sparse else gradient,
            )
            for param, compute in pairs
            if (gradient := compute.grad) is not None
        }
        return list(found.values())

    @functools.cached_property
    def _tensors(self) -> list[Tensor]:
        return [gradient for _, _, gradient in self._found]

    def are_finite(self) -> bool:
        """By the 2-norm, which a clip is likely to want next."""
        return bool(self._total(2.0).isfinite()) or bool(self._total(torch.inf).isfinite())

    def norm(self, norm_type: float = 2.0) -> Tensor:
        dtype = norms.precise_dtype([gradient for _, _, gradient in self._found])
        norm = (self._total(norm_type) * abs(self.factor)).to(dtype)
        if self.first_norm is None:
            self.first_norm = norm.clone()
        return norm

    def are_dense_float32(self) -> bool:
        return all(g.dtype is torch.float32 and compute.grad is g for _, compute, g in self._found)

    def scale(self, factor: Tensor | float) -> None:
        if not isinstance(factor, Tensor) or factor.is_cpu:
            self.factor *= float(factor)
            return
        # Reading the factor would make the host wait for the device.
        for tensor in self._tensors:
            tensor.mul_(factor.to(tensor.device))
        self._changed()

    @property
    def divisor(self) -> float:
        return 1 / self.factor if self.factor else math.inf

    @torch.no_grad()
    def settle(self) -> None:
        """Divides, as torch's fused optimizers do, so that ranks which differ in who does agree."""
        if self.factor != 1 and self._tensors:
            torch._foreach_div_(self._tensors, self.divisor)
            self._changed()
        self.factor = 1.0

    def clamp(self, limit: float) -> None:
        limit = limit / abs(self.factor) if self.factor else math.inf
        for tensor in self._tensors:
            values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            if limit <= torch.finfo(values.dtype).max:
                values.clamp_(-limit, limit)
        self._changed()

    def unit_norms(self) -> list[tuple[Tensor, Tensor]]:
        return [
            (norms.row_norms(param), norms.row_norms(_dense(compute, values)) * abs(self.factor))
            for param, compute, values in self._found
        ]

    def scale_units(self, factors: Sequence[Tensor]) -> None:
        for (_, compute, values), factor in zip(self._found, factors, strict=True):
            if (sparse := _if_sparse(compute)) is not None and sparse.dim() >= 2:
                by_entry = factor.reshape(-1)[sparse.indices()[0]]
                values.mul_(by_entry.reshape(-1, *[1] * (values.dim() - 1)))
            else:
                values.mul_(factor.reshape(norms.unit_shape(values)))
        self._changed()

    def map(self, function: Callable[[Tensor], Tensor]) -> None:
        self.settle()
        for tensor in self._tensors:
            tensor.copy_(function(tensor))
        self._changed()

    def maximum(self, values: Tensor, least: Tensor | float) -> Tensor:
        return torch.clamp(values, min=least)

    def where(self, condition: Tensor, values: Tensor, otherwise: float) -> Tensor:
        return torch.where(condition, values, otherwise)

    def _total(self, norm_type: float) -> Tensor:
        if norm_type not in self._known_norms:
            self._known_norms[norm_type] = self._measure(norm_type)
        return self._known_norms[norm_type]

    def _measure(self, norm_type: float) -> Tensor:
        return norms.combine(norms.tensor_norms(self._tensors, norm_type), norm_type)

    def _changed(self) -> None:
        self._known_norms.clear()


class PartlyLocalGradients(WholeGradients):
    """Each rank has parameters of its own, and a norm covers those of all."""

    def __init__(
        self, optimizer: Optimizer, factor: float, local: list[Tensor], ranks: ActiveRanks
    ) -> None:
        super().__init__(optimizer, factor)
        self._local_ids, self._ranks = set(map(id, local)), ranks

    def _measure(self, norm_type: float) -> Tensor:
        shared, local = (
            norms.combine(norms.tensor_norms(tensors, norm_type), norm_type).double()
            for tensors in (
                [each for _, compute, each in self._found if id(compute) not in self._local_ids],
                [each for _, compute, each in self._found if id(compute) in self._local_ids],
            )
        )
        by_rank = self._ranks.gather_objects(float(local), "the norm of local gradients")
        return norms.combine(shared.new_tensor([float(shared), *by_rank.values()]), norm_type)


def _sparse_values(compute: Tensor, gradient: Tensor) -> Tensor:
    """Changing them changes the gradient, whose rows stay even where they are zero."""
    compute.grad = gradient = gradient.detach().coalesce()
    return gradient._values()


def _if_sparse(compute: Tensor) -> Tensor | None:
    return gradient if (gradient := compute.grad) is not None and gradient.is_sparse else None


def _dense(compute: Tensor, values: Tensor) -> Tensor:
    return values if (sparse := _if_sparse(compute)) is None else sparse.to_dense()
