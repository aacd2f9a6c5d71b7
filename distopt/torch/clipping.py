"""The tensor operations that a clip needs, for PyTorch."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.torch import launches, norms
from distopt.torch.memory import as_real, flatten, is_on_host, unflatten
from distopt.torch.optimizer_tensors import with_compute_params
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
        pairs = with_compute_params(self._optimizer)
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
        if not isinstance(factor, Tensor) or is_on_host(factor):
            self.factor *= float(factor)
            return
        # Reading the factor would make the host wait for the device.
        for alike in launches.alike(self._tensors):
            torch._foreach_mul_(alike, factor.reshape(()).to(alike[0]))
        self._changed()

    @property
    def divisor(self) -> float:
        return 1 / self.factor if self.factor else math.inf

    @torch.no_grad()
    def settle(self) -> None:
        """Divides, as torch's fused optimizers do, so that ranks which differ in who does agree."""
        if self.factor != 1:
            for alike in launches.alike(self._tensors):
                torch._foreach_div_(alike, self.divisor)
            self._changed()
        self.factor = 1.0

    def clamp(self, limit: float) -> None:
        limit = limit / abs(self.factor) if self.factor else math.inf
        for alike in launches.alike(map(as_real, self._tensors)):
            if limit <= torch.finfo(alike[0].dtype).max:
                torch._foreach_clamp_min_(alike, -limit)
                torch._foreach_clamp_max_(alike, limit)
        self._changed()

    def unit_norms(self) -> list[tuple[Tensor, Tensor]]:
        of_gradients = self._unit_norms()
        for alike in launches.alike(of_gradients):
            torch._foreach_mul_(alike, abs(self.factor))
        of_weights = norms.unit_norms([param for param, _, _ in self._found])
        return list(zip(of_weights, of_gradients, strict=True))

    def scale_units(self, factors: Sequence[Tensor]) -> None:
        dense, their_factors = [], []
        for (_, compute, values), factor in zip(self._found, factors, strict=True):
            if (sparse := _if_sparse(compute)) is not None and sparse.dim() >= 2:
                by_entry = factor.reshape(-1)[sparse.indices()[0]]
                values.mul_(by_entry.reshape(-1, *[1] * (values.dim() - 1)))
            else:
                dense.append(values)
                their_factors.append(factor)
        for positions in launches.batches(dense, norms.unit_length):
            first, batch = dense[positions[0]], [dense[i] for i in positions]
            by_unit = flatten([their_factors[i] for i in positions], first.device)
            if len(batch) == 1:
                first.mul_(by_unit.reshape(norms.unit_shape(first)))
            else:
                rows = flatten(batch, first.device).view(len(by_unit), norms.unit_length(first))
                unflatten(rows.mul_(by_unit[:, None]).view(-1), batch)
        self._changed()

    def scale_units_by(self, factors_for: Callable[[Tensor, Tensor], Tensor]) -> None:
        if pairs := self.unit_norms():
            of_weights, of_gradients = zip(*pairs, strict=True)
            device = of_weights[0].device
            factors = factors_for(flatten(of_weights, device), flatten(of_gradients, device))
            self.scale_units(factors.split(list(map(len, of_weights))))

    def map(self, function: Callable[[Tensor], Tensor]) -> None:
        self.settle()
        for positions in launches.batches(self._tensors):
            first, *others = batch = [self._tensors[i] for i in positions]
            if others:
                unflatten(function(flatten(batch, first.device)), batch)
            else:
                first.copy_(function(first))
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
        return norms.total_norm(self._tensors, norm_type)

    def _unit_norms(self) -> list[Tensor]:
        return norms.unit_norms([_dense(compute, values) for _, compute, values in self._found])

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
            norms.total_norm(tensors, norm_type)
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
