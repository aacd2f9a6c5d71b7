"""The tensors that carry an optimizer's gradients, and which optimizer exchanges each."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from operator import is_not
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from distopt.collectives.arguments import check_name
from distopt.torch.gradients.rule import Rule
from distopt.torch.optimizer_tensors import compute_params_of

_live: weakref.WeakKeyDictionary[Parameters, None] = weakref.WeakKeyDictionary()  # oldest first


class Parameters:
    """It follows the optimizer's groups, however they are changed, and does not keep it alive."""

    def __init__(
        self,
        optimizer: Any,
        names: Mapping[int, str],
        rule: Rule,
        find_local: Callable[[], set[int]],
    ) -> None:
        self.optimizer, self.names, self.rule = weakref.ref(optimizer), names, rule
        self.held: list[Tensor] = []
        self.exchanged: list[Tensor] = []  # by this optimizer
        self.local: list[Tensor] = []  # whose gradients stay on this rank
        self.owners: weakref.WeakSet[Parameters] = weakref.WeakSet()  # that exchange the others
        self.labels: list[str] = []  # of those that are exchanged, like the next
        self.smallest_first: list[int] = []
        self.on_change: Callable[[], Callable[[], None] | None] = lambda: None
        self._find_local, self._local_ids = find_local, set[int]()
        self.has_float16 = self._has_lazy = False
        # torch.utils.swap_tensors keeps the objects, and gives them insides that have no hooks.
        self._ends: list[int] = []
        self._hooked: set[int] = set()
        _live[self] = None
        weakref.finalize(self, _assign_owners, None).atexit = False

    def refresh(self) -> list[Tensor]:
        """Returns the tensors that have had no hooks until now."""
        if (optimizer := self.optimizer()) is None:
            return []
        held = compute_params_of(optimizer)
        ends = [tensor._cdata for tensor in held[:1] + held[-1:]]
        is_same = len(held) == len(self.held) and not any(map(is_not, held, self.held))
        if is_same and not self._has_lazy and ends == self._ends:
            return []
        unhooked = [tensor for tensor in held if tensor._cdata not in self._hooked]
        self.held, self._ends = self.held if is_same else held, ends
        self._hooked = {tensor._cdata for tensor in held if not is_lazy(tensor)}
        self._has_lazy = any(map(is_lazy, held))
        self.has_float16 = any(tensor.dtype is torch.float16 for tensor in held)
        self._local_ids = self._find_local()
        _assign_owners(changed=self)
        return unhooked

    def is_shared(self) -> bool:
        """Whether another optimizer relies on gradients that this one exchanges."""
        return len(_live) > 1 and any(self in each.owners for each in all_parameters())

    def _take(self, owners: Mapping[int, Parameters], is_changed: bool) -> None:
        self.owners = weakref.WeakSet({owners[id(param)] for param in self.held} - {self})
        own = {id(p): p for p in self.held if owners[id(p)] is self}
        exchanged = [param for key, param in own.items() if key not in self._local_ids]
        if not is_changed and list(map(id, exchanged)) == list(map(id, self.exchanged)):
            return
        labels = {
            id(p): label_of(p, i, self.names) for i, p in reversed(list(enumerate(self.held)))
        }
        sizes = [0 if is_lazy(param) else param.numel() for param in exchanged]
        self.exchanged = exchanged
        self.local = [param for key, param in own.items() if key in self._local_ids]
        self.labels = [labels[id(param)] for param in exchanged]
        self.smallest_first = sorted(range(len(exchanged)), key=sizes.__getitem__)
        if listener := self.on_change():
            listener()


def label_of(param: Tensor, position: int, names: Mapping[int, str]) -> str:
    return check_name(names.get(id(param), f"parameter {position}"))


def all_parameters() -> list[Parameters]:
    """Those of each wrapped optimizer, oldest first."""
    return list(_live)


def _assign_owners(changed: Parameters | None) -> None:
    """One that several optimizers hold goes to the newest whose process set includes this rank."""
    by_claim = sorted(_live, key=lambda each: each.rule.is_member)
    owners = {id(tensor): each for each in by_claim for tensor in each.held}
    for each in all_parameters():
        each._take(owners, each is changed)
