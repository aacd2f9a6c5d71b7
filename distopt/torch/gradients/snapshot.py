"""Tells later what a script has done to the gradients, without copying them."""

from __future__ import annotations

import contextlib
import copy
import enum
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from distopt import _core
from distopt.torch.memory import export, is_on_host

Gradients = Sequence[Tensor | None]


class Change(enum.Flag):
    ADDED = enum.auto()
    DROPPED = enum.auto()
    REPLACED = enum.auto()  # by another tensor
    WRITTEN = enum.auto()  # in place

    NEW = ADDED | REPLACED
    EDITED = REPLACED | WRITTEN
    ANY = ADDED | DROPPED | REPLACED | WRITTEN


class Snapshot:
    """Which tensor each parameter's gradient was, in which version. It keeps none alive."""

    __slots__ = ("_params", "_references", "_versions", "_witness", "are_plain", "is_guard")

    def __init__(
        self, params: list[Tensor], references: list[Any], versions: list[Any], are_plain: bool
    ) -> None:
        self._params, self._references, self._versions = params, references, versions
        self._witness: tuple[Tensor, Tensor | float] | None = None
        self.are_plain = are_plain  # so that the exchange may overwrite their memory
        self.is_guard = False

    def guard(self, gradients: list[Tensor | None], order: Sequence[int], may_read: bool) -> None:
        """Has it notice the edits that leave a version alone, too.

        Those through `.data` are made to count. `GradScaler.unscale_` changes every gradient, so
        the size of a small one is its witness. Unless `may_read`, that stays on its device.
        """
        watch(gradients)
        if may_read:
            position = first_nonzero(gradients, order)
        else:
            position = next((i for i in order if gradients[i] is not None), None)
        if position is not None:
            self._witness = self._params[position], _measure(gradients[position])
        self.is_guard = True

    def was_all_zero(self) -> bool:
        return not (self._witness and self._witness[1])

    def looks_like(self, now: Snapshot) -> bool:
        """Whether all is as it was, as far as can be told without reading a value."""
        return (
            self._params is now._params
            and self._versions == now._versions
            and all(map(operator.is_, self._references, now._references))
        )

    def find(self, wanted: Change, now: Snapshot) -> list[int]:
        """The positions in `now` of the gradients that have changed in such a way."""
        written = None
        if self._witness and wanted & Change.WRITTEN:
            param, size = self._witness
            written = None if _are_equal(_measure(param.grad), size) else param
        if written is None and self.looks_like(now):
            return []
        before = dict(zip(map(id, self._params), self._entries(), strict=True))
        found = []
        for position, (reference, version) in enumerate(now._entries()):
            param = now._params[position]
            old_reference, old_version = before.get(id(param), (None, None))
            if reference is old_reference:  # an object has only one such reference
                is_same = version == old_version and param is not written
                change = None if is_same else Change.WRITTEN
            elif reference is None:
                change = Change.DROPPED
            else:
                change = Change.ADDED if old_reference is None else Change.REPLACED
            if change and change & wanted:
                found.append(position)
        return found

    def _entries(self) -> zip[tuple[Any, Any]]:
        return zip(self._references, self._versions, strict=True)


def read(params: list[Tensor], checks_values: bool = False) -> tuple[list[Tensor | None], Snapshot]:
    """Only with `checks_values` can the snapshot say that they `are_plain`."""
    gradients, references, versions, are_plain = _core.read_gradients(params, checks_values)
    return gradients, Snapshot(params, references, versions, are_plain)


class _Watched(Tensor):
    """A gradient whose `.data` shares its version. In all else it is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        is_comparable = not (self.is_sparse or value.is_sparse) and value.device == self.device
        if not (value is self or (is_comparable and value.is_set_to(self))):
            increment_version(self)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.detach(), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())


def watch(gradients: list[Any]) -> None:
    _core.change_class(gradients, Tensor, _Watched)


def unwatch(gradients: list[Any]) -> None:
    """PyTorch's optimizers take their fast paths for plain tensors only."""
    _core.change_class(gradients, _Watched, Tensor)


def is_ordinary(gradient: Tensor | None) -> bool:
    return type(gradient) in (Tensor, _Watched)


def first_nonzero(gradients: Gradients, order: Sequence[int]) -> int | None:
    """With the smallest tensors first in `order`, this seldom reads more than one bias."""
    for position in order:
        if _measure(gradients[position]):
            return position
    return None


def _are_equal(first: Tensor | float, second: Tensor | float) -> bool:
    """As text, NaN equals NaN."""
    return len({repr(n.item() if isinstance(n, Tensor) else n) for n in (first, second)}) == 1


def _measure(gradient: Tensor | None) -> Tensor | float:
    """The greatest magnitude. The core finds that of a small tensor in a tenth of torch's time."""
    if gradient is None:
        return 0.0
    if is_ordinary(gradient) and is_on_host(gradient):
        with contextlib.suppress(ValueError, TypeError, BufferError, RuntimeError):
            return _core.norms(export([gradient]), math.inf)[0]
    values = gradient.detach()._values() if gradient.is_sparse else gradient.detach()
    return torch.linalg.vector_norm(values, math.inf) if values.numel() else 0.0
