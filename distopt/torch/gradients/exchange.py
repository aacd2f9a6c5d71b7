"""Reduces one optimizer's gradients over the ranks, in place.

The direct way is one request over the gradients as they lie, and works when every rank has the
same ones in the same layout. Otherwise that request is declined with nothing written, and the
careful way first finds out what the ranks have.
"""

import math
import operator
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distopt import _core
from distopt.collectives.arguments import ALLREDUCE, Average, Max, ReduceOp
from distopt.collectives.compression import Compressor, NoCompression
from distopt.errors import DistoptError
from distopt.torch.tensors import axis_order, check_tensor, export, readable, row_major_copy
from distopt.world.process_sets import ProcessSet, group_of

_NAME = "gradients"
_CHECKSUM_BYTES = 1 << 20
_OBSTACLES = (operator.attrgetter("requires_grad"), Tensor.is_neg, Tensor.is_conj)


@dataclass(frozen=True)
class Rule:
    """How gradients are combined."""

    op: ReduceOp
    predivide: float
    compression: Compressor
    sparse_as_dense: bool
    process_set: ProcessSet

    @property
    def can_repeat(self) -> bool:
        """Whether a gradient that is already reduced may go through the exchange again."""
        return self.op is Average


@dataclass(frozen=True)
class Route:
    """A sharded optimizer's way to carry out the direct request, in place of an allreduce."""

    name: str
    attach: Callable[[_core.Request, Sequence[Tensor | None]], None]  # may raise NeedsCopy
    overwrites: bool  # whether parts of the gradients become reduced


@dataclass
class Exchange:
    """One exchange. `tally` is summed over the ranks along with it."""

    rule: Rule
    params: list[Tensor]
    labels: list[str]
    gradients: list[Tensor | None]  # None where there is none, or where it is not to be sent
    purpose: str  # ranks must agree on it
    tally: Sequence[float]
    multiplier: float | None = None  # set for weighted passes, whose weight is tally[0]
    route: Route | None = None  # reset to None unless it was taken

    def try_directly(self, plan: str = "") -> bool:
        """All ranks get the same answer. They must also agree on `plan` for it to be True."""
        route, self.route = self.route, None
        if group_of(self.rule.process_set).place.size == 1:
            self._run_alone()
            return True
        try:
            request = self._request(self.gradients) if self._is_direct() else None
        except (_core.NeedsCopy, BufferError, RuntimeError):
            request = None
        if request and route:
            plan += f", {route.name}"
            try:
                route.attach(request, self.gradients)
            except _core.NeedsCopy:
                request = None
        attempt = request or self._request([])
        attempt.context = f"{self.purpose}{plan}{'' if request else ', with copies'}"
        attempt.tentative = True
        group_of(self.rule.process_set).engine.run(attempt)
        if request is None or request.declined:
            return False
        self.tally, self.route = request.tally, route
        return True

    def run_carefully(self) -> None:
        """A rank that lacks a gradient which others have counts as zero."""
        dense = [self._as_dense(position) for position in range(len(self.params))]
        found = self._survey(dense)
        sent: list[Tensor | None] = [None] * len(dense)
        contexts = {}
        for position, (keep_layout, _) in found.items():
            if dense[position] is None:
                param = self.params[position]
                dtype = getattr(param, "grad_dtype", None) or param.dtype
                dense[position] = torch.zeros_like(param, dtype=dtype, requires_grad=False)
            compressed, contexts[position] = self.rule.compression.compress(dense[position])
            sent[position] = readable(compressed, keep_layout)
        _separate(sent)

        request = self._request(sent)
        request.context, request.labels = self.purpose, self.labels
        group_of(self.rule.process_set).engine.run(request)
        self.tally = request.tally

        for position, (_, sparse_dims) in found.items():
            result = self.rule.compression.decompress(sent[position], contexts[position])
            self._store(position, dense[position], result, sparse_dims)
        self.gradients = [param.grad for param in self.params]

    def _run_alone(self) -> None:
        """Leaves the gradients on their device."""
        if self.multiplier is None or (divisor := self.multiplier * self.tally[0]) in (0, 1):
            return
        scaled = [None if g is None or g.is_sparse else g for g in self.gradients]
        _separate(scaled)
        for param, given, gradient in zip(self.params, self.gradients, scaled, strict=True):
            if given is None:
                continue
            if gradient is given and not given.requires_grad and axis_order(given) is not None:
                given.div_(divisor)
            else:
                with torch.enable_grad():
                    param.grad = (given if gradient is None else gradient) / divisor

    def _is_direct(self) -> bool:
        if self.rule.compression is not NoCompression:
            return False
        present = [gradient for gradient in self.gradients if gradient is not None]
        return not any(any(map(test, present)) for test in _OBSTACLES)

    def _request(self, tensors: Sequence[Tensor | None]) -> _core.Request:
        op, factor = self.rule.op, self.rule.predivide
        scales = 1 / factor, factor / (self.multiplier or 1)
        request = _core.Request(ALLREDUCE, export(tensors), None, _NAME, op, *scales)
        request.tally, request.weighted = self.tally, self.multiplier is not None
        return request

    def _as_dense(self, position: int) -> Tensor | None:
        gradient, label = self.gradients[position], f"The gradient of {self.labels[position]!r}"
        if gradient is None:
            return None
        if gradient.is_sparse:
            if not self.rule.sparse_as_dense:
                raise DistoptError(
                    f"{label} is sparse. Wrap the optimizer with sparse_as_dense=True, or create "
                    "the layer with sparse=False."
                )
            return gradient.detach().to_dense()
        # Under create_graph=True the graph may have saved the gradient, so a copy is reduced.
        check_tensor(gradient, label)
        return gradient.detach().clone() if gradient.requires_grad else gradient

    def _survey(self, dense: list[Tensor | None]) -> dict[int, tuple[bool, int]]:
        """For each gradient that some rank has: is its layout the same on all, and is it sparse?"""
        rows = []
        for param, given, gradient in zip(self.params, self.gradients, dense, strict=True):
            is_lazy = torch.nn.parameter.is_lazy(param)
            order = () if is_lazy else axis_order(param if gradient is None else gradient)
            layout = zlib.crc32(bytes(order or ()))
            sparse_dims = given.sparse_dim() if given is not None and given.is_sparse else 0
            rows.append((gradient is not None, layout, -layout, sparse_dims))
        greatest = self._greatest(rows)
        return {
            position: (highest == -lowest, sparse_dims)
            for position, (exists, highest, lowest, sparse_dims) in enumerate(greatest)
            if exists
        }

    def _store(self, position: int, dense: Tensor | None, result: Tensor, sparse_dims: int) -> None:
        assert dense is not None
        param, given = self.params[position], self.gradients[position]
        if sparse_dims:
            param.grad = result.to(param.device).to_sparse(sparse_dims)
            return
        if given is not None and given.requires_grad:
            # Keeps the local graph. The next exchange averages what flows back through it.
            with torch.enable_grad():
                dense = given.clone()
        elif result is not dense and (axis_order(dense) is None or dense._base is not None):
            dense = torch.empty_like(param, dtype=dense.dtype, requires_grad=False)
        if result is not dense:
            dense.detach().copy_(result)
        if dense is not given:
            param.grad = dense

    def _greatest(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        table = np.array(rows, np.int64)
        request = _core.Request(ALLREDUCE, [table], None, _NAME, Max)
        request.context = self.purpose
        group_of(self.rule.process_set).engine.run(request)
        greatest: list[list[int]] = table.tolist()
        return greatest

    def warn_if_weights_differ(self) -> None:
        """All ranks call this."""
        greatest = self._greatest([(value, -value) for value in map(_checksum, self.params)])
        pairs = zip(self.labels, greatest, strict=True)
        if differing := [label for label, (highest, lowest) in pairs if highest != -lowest]:
            warnings.warn(
                f"{len(differing)} of {len(self.params)} parameters differ between ranks, first "
                f"{differing[0]!r}, so the ranks are training different models. Call "
                "broadcast_parameters(model.state_dict(), 0) after you set or load the weights.",
                RuntimeWarning,
                stacklevel=1,
            )


def _separate(tensors: list[Tensor | None]) -> None:
    """Autograd can give two parameters the same memory, which would be reduced twice."""
    spans = [(t.data_ptr(), t.nbytes, i, t) for i, t in enumerate(tensors) if t is not None]
    end = 0
    for start, length, position, tensor in sorted(spans, key=lambda span: span[:3]):
        if start < end:
            tensors[position] = tensor.clone()
        else:
            end = start + length


def _checksum(param: Tensor) -> int:
    """Of the values in row-major order, whatever the layout, a megabyte at a time."""
    if torch.nn.parameter.is_lazy(param) or param.is_sparse or param.numel() == 0:
        return 0
    values = torch.atleast_1d(param.detach())
    checksum = 0
    for rows in values.split(math.ceil(len(values) * _CHECKSUM_BYTES / values.nbytes)):
        checksum = zlib.crc32(
            row_major_copy(rows).view(-1).view(torch.uint8).numpy().data, checksum
        )
    return checksum
