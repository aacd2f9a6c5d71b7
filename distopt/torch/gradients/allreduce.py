"""Reduces one optimizer's gradients over the ranks, in place.

The direct way is one request over the gradients as they lie, and works when every rank has the
same ones in the same layout. Otherwise that request is declined with nothing written, and the
careful way first finds out what the ranks have.
"""

import numbers
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distopt import _core
from distopt.base.kinds import ALLREDUCE
from distopt.torch import launches
from distopt.torch.gradients.rule import NAME, Rule, Terms
from distopt.torch.gradients.sparse import Rows, find_rows
from distopt.torch.memory import (
    axis_order,
    dense_on_device,
    export,
    gradient_dtype,
    overlapping,
    readable,
    row_major_copy,
)
from distopt.torch.tensors import check_tensor
from distopt.training.forms import ABSENT, DENSE, SPARSE, agree_on_forms


class Form(NamedTuple):
    same_layout: bool  # whether its axes lie in the same order on all ranks
    sparse_dims: int | None  # None unless it is sparse, in the same axes, wherever it exists


class Flags(NamedTuple):
    """What a rank tells the others along with an exchange. Afterwards, how many have."""

    in_step: float = 0
    before_step: float = 0
    wants_new_buckets: float = 0


# Makes an allreduce of row-major copies of these parameters' gradients deliver each part to its
# rank alone. Returns what the ranks must agree on for that, or "" if it cannot be done.
Scatter = Callable[[_core.Request, list[Tensor]], str]


@dataclass(frozen=True)
class Route:
    """A sharded optimizer's way to carry out the direct request, in place of an allreduce."""

    name: str
    attach: Callable[[_core.Request, Sequence[Tensor | None]], None]  # may raise NeedsCopy
    overwrites: bool  # whether parts of the gradients become reduced
    scatter: Scatter | None = None  # the same way for a bucket


@dataclass
class Allreduce:
    rule: Rule
    params: list[Tensor]
    labels: list[str]
    gradients: Sequence[Tensor | None]  # None where there is none, or where it is not to be sent
    are_plain: bool  # so that their memory can be overwritten as it is
    purpose: str  # ranks must agree on it
    terms: Terms
    flags: Flags
    route: Route | None = None  # reset to None unless it was taken
    total_weight: float = 0.0  # afterwards
    active_ranks: int = 1
    was_direct: bool = False  # so that `gradients` are still the parameters' own

    def start(self) -> None:
        """Sends what can be sent before it is known what the other ranks are about to do."""

    def try_directly(self, plan: str = "") -> bool:
        """All ranks get the same answer. They must also agree on `plan` for it to be True."""
        rule = self.rule
        route, self.route = None if rule.reducer.wire else self.route, None
        if rule.is_alone:
            self._run_alone()
            return True
        request = self._direct_request(route)
        plan += f", {route.name}" if request and route else ""
        attempt = request or self._request([], False)
        attempt.context = f"{self.purpose}{plan}{'' if request else ', with copies'}"
        attempt.tentative = True
        rule.runner_of(attempt).run(attempt)
        if request is None or request.declined:
            return False
        self.read_sums(request)
        self.route, self.was_direct = route, True
        return True

    def run_carefully(self) -> None:
        """A rank that lacks a gradient which others have counts as zero."""
        own = [self._detached(position) for position in range(len(self.params))]
        forms = self._agree_on_forms(own)
        sparse = {
            position: (self.params[position], own[position], form.sparse_dims)
            for position, form in forms.items()
            if form.sparse_dims
        }
        rows = find_rows(self.rule, sparse, self.purpose)
        dense = {i: _as_dense(self.params[i], own[i], rows.get(i)) for i in forms}
        _separate(dense)
        for position, result in self._reduce(dense, forms).items():
            if position in rows:
                self.params[position].grad = rows[position].gradient(result)
            else:
                self._store(position, dense[position], result)

    def run(self) -> None:
        """For an exchange that all ranks are known to be making."""
        if not self.try_directly():
            self.run_carefully()

    def write_sums(self, request: _core.Request) -> None:
        request.sums = (self.terms.weight, *self.flags)

    def read_sums(self, request: _core.Request) -> None:
        self.total_weight, *flags = request.sums
        self.flags = Flags(*flags)
        self.active_ranks = self.rule.process_set.size() - request.joined

    def _reduce(self, dense: dict[int, Tensor], forms: dict[int, Form]) -> dict[int, Tensor]:
        return self.rule.reducer.reduce(dense, lambda tensors: self._allreduce(tensors, forms))

    def _direct_request(self, route: Route | None) -> _core.Request | None:
        """None if the gradients cannot go that way as they lie."""
        if not (self.are_plain and self.rule.reducer.is_plain):
            return None
        by_torch = self.rule.uses_torch_distributed(self.params)
        try:
            request = self._request(self.gradients, by_torch)
        except (_core.NeedsCopy, BufferError, RuntimeError):
            return None
        try:
            if route:
                route.attach(request, self.gradients)
        except _core.NeedsCopy:
            return None
        return request

    def _run_alone(self) -> None:
        """Leaves the gradients on their device."""
        self.total_weight, multiplier = self.terms
        if multiplier is None or (divisor := multiplier * self.total_weight) in (0, 1):
            return
        dense = {i: g for i, g in enumerate(self.gradients) if g is not None and not g.is_sparse}
        _separate(dense)
        in_place = []
        for position, (param, given) in enumerate(zip(self.params, self.gradients, strict=True)):
            gradient = dense.get(position)
            if given is None:
                continue
            if gradient is given and not given.requires_grad and axis_order(given) is not None:
                in_place.append(given)
            else:
                with torch.enable_grad():
                    param.grad = (given if gradient is None else gradient) / divisor
        for alike in launches.alike(in_place):
            torch._foreach_div_(alike, divisor)

    def _request(self, tensors: Sequence[Tensor | None], by_torch: bool) -> _core.Request:
        request = self.rule.request(tensors, NAME, self.terms, by_torch)
        self.write_sums(request)
        return request

    def _detached(self, position: int) -> Tensor | None:
        if (gradient := self.gradients[position]) is None:
            return None
        if gradient.is_sparse:
            return gradient.detach().coalesce()
        # Under create_graph=True the graph may have saved the gradient, so a copy is reduced.
        check_tensor(gradient, f"The gradient of {self.labels[position]!r}")
        return gradient.detach().clone() if gradient.requires_grad else gradient

    def _agree_on_forms(self, own: list[Tensor | None]) -> dict[int, Form]:
        """By position, for each gradient that some rank has."""
        forms, layouts, sparse_dims = [], [], []
        for param, gradient in zip(self.params, own, strict=True):
            like = param if gradient is None else gradient
            order = () if torch.nn.parameter.is_lazy(like) or like.is_sparse else axis_order(like)
            layouts.append(zlib.crc32(bytes(order or ())))
            forms.append(ABSENT if gradient is None else SPARSE if gradient.is_sparse else DENSE)
            sparse_dims.append(like.sparse_dim() if forms[-1] == SPARSE else None)
        agreed, shared = agree_on_forms(self.rule.ranks, forms, self.purpose, layouts + sparse_dims)
        return {
            i: Form(shared[i] is not None, shared[len(own) + i] if form == SPARSE else None)
            for i, form in enumerate(agreed)
            if form != ABSENT
        }

    def _allreduce(self, tensors: dict[int, Tensor], forms: dict[int, Form]) -> dict[int, Tensor]:
        by_torch = self.rule.uses_torch_distributed(self.params)
        sent = {
            i: dense_on_device(tensor) if by_torch else readable(tensor, forms[i].same_layout)
            for i, tensor in tensors.items()
        }
        _separate(sent)
        request = self._request(list(map(sent.get, range(len(self.params)))), by_torch)
        request.context, request.labels = self.purpose, self.labels
        self.rule.runner_of(request).run(request)
        self.read_sums(request)
        return sent

    def _store(self, position: int, dense: Tensor, result: Tensor) -> None:
        param, given = self.params[position], self.gradients[position]
        if given is not None and given.requires_grad and not given.is_sparse:
            # Keeps the local graph. The next exchange averages what flows back through it.
            with torch.enable_grad():
                dense = given.clone()
        elif result is not dense and (axis_order(dense) is None or dense._base is not None):
            dense = torch.empty_like(param, dtype=dense.dtype, requires_grad=False)
        if result is not dense:
            dense.detach().copy_(result)
        if dense is not given:
            param.grad = dense


def reduce_loss(rule: Rule, loss: Any, weight: float | None) -> Any:
    """A line search branches on the loss, so all must see the one that fits the gradient."""
    if not isinstance(loss, Tensor | numbers.Real) or rule.is_alone:
        return loss
    given = loss if isinstance(loss, Tensor) else torch.tensor(float(loss), dtype=torch.float64)
    total, factor = row_major_copy(given).double(), 1 if weight is None else weight
    total = total * factor if factor else torch.zeros_like(total)
    request = _core.Request(ALLREDUCE, export([total]), None, "loss", rule.op)
    request.sums, request.weighted = (factor, 0, 0, 0), weight is not None
    request.over_active = True
    rule.group.engine.run(request)
    return total.to(given) if given is loss else total.item()


def _as_dense(param: Tensor, gradient: Tensor | None, rows: Rows | None) -> Tensor:
    dtype = gradient_dtype(param) if gradient is None else gradient.dtype
    if rows:
        return rows.block(gradient, dtype)
    if gradient is None:
        return torch.zeros_like(param, dtype=dtype, requires_grad=False)
    return gradient.to_dense() if gradient.is_sparse else gradient


def _separate(tensors: dict[int, Tensor]) -> None:
    """Autograd can give two parameters the same memory, which would be reduced twice."""
    positions = list(tensors)
    for _, index in overlapping(list(tensors.values())):
        tensors[positions[index]] = tensors[positions[index]].clone()
