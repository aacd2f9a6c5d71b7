"""Buffers that each rank's forward passes change, and that are made equal at every update."""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn.modules.batchnorm import _NormBase

from distopt.collectives.arguments import Sum
from distopt.log import logger
from distopt.torch.gradients.rule import Rule, Terms
from distopt.torch.replica.modules import Slot
from distopt.torch.replica.tensors import fingerprint_now
from distopt.torch.state import broadcast_tensors
from distopt.training.active import ActiveRanks

_NAME = "running statistics"
_LEAST_WEIGHT = 1e-30  # so that ranks count alike if none has had a sample


class Statistics:
    """Normalisation layers get the ranks' mean. Other buffers get the first rank's, as in DDP."""

    def __init__(self, ranks: ActiveRanks) -> None:
        self.keys: set[Hashable] = set()  # of all buffers that the check leaves to this
        self.agreed: dict[tuple[int, str], int] = {}  # fingerprints, by module's `id` and name
        self._ranks = ranks
        self._averaged: list[Slot] = []
        self._copied: list[Slot] = []

    def forget(self) -> None:
        """All ranks call this. The next check finds the buffers again."""
        for each in (self.keys, self._averaged, self._copied):
            each.clear()

    def note_agreement(self, slots: Iterable[Slot]) -> None:
        self.agreed.update(
            (_place(slot), fingerprint_now(slot.read()))
            for slot in slots
            if slot.is_buffer and slot.key not in self.keys
        )

    def adopt(self, differing: Sequence[Slot], is_idle: bool) -> bool:
        """Takes on those that run, and returns whether there are any. All ranks call this.

        A buffer that has changed on only some of the ranks that made passes was set by the script,
        and stays an error. One that has grown to another shape is a cache, which each rank keeps.
        """
        buffers = [slot for slot in differing if slot.is_buffer]
        own = [
            (
                getattr(slot.read(), "shape", None),
                isinstance(module := slot.module(), _NormBase) and module.training,
                self._has_changed(slot),
                is_idle,
            )
            for slot in buffers
        ]
        by_rank = self._ranks.gather_objects(own, _NAME).values()
        known = len(self.keys)
        for slot, *reports in zip(buffers, *by_rank, strict=True):
            shapes, are_normalizing, have_changed, are_idle = zip(*reports, strict=True)
            if len(set(shapes)) > 1:
                if not any(have_changed):
                    continue
            elif any(are_normalizing):
                self._averaged.append(slot)
            elif any(have_changed) and all(map(operator.or_, have_changed, are_idle)):
                logger.info("Every update gives all ranks the first one's buffer %r.", slot.path)
                self._copied.append(slot)
            else:
                continue
            self.keys.add(slot.key)
        return len(self.keys) > known

    def follow(self, present: Mapping[Hashable, Slot]) -> None:
        """The script may have replaced or dropped a module."""
        for kept in (self._averaged, self._copied):
            kept[:] = [present[slot.key] for slot in kept if slot.key in present]
        self.keys.intersection_update(present)

    def merge(self, weight: float) -> None:
        """All ranks call this, each with the weight of its passes."""
        if self._averaged:
            self._average(max(weight, _LEAST_WEIGHT))
        if self._copied:
            self._copy()

    def _has_changed(self, slot: Slot) -> bool:
        return self.agreed.get(_place(slot)) not in (None, fingerprint_now(slot.read()))

    @torch.no_grad()
    def _average(self, weight: float) -> None:
        """In float64, so that statistics which are equal stay exactly as they are."""
        alike = defaultdict(list)
        for slot in self._averaged:
            if (buffer := slot.read()) is not None:
                # Unseen by autograd: a graph that is still to be run may have saved the buffer.
                alike[buffer.dtype, buffer.device].append(buffer.data)
        if not (flat := list(map(_flatten_dense_tensors, alike.values()))):
            return
        one = flat[0].new_ones(1, dtype=torch.float64)
        total = torch.cat([one, *(each.to(one) for each in flat)]).mul_(weight)
        rule = Rule(Sum, process_set=self._ranks.process_set)
        request = rule.request([total], _NAME, Terms(), rule.is_carried([total]))
        rule.runner_of(request).run(request)
        means = (total[1:] / total[0]).split(list(map(len, flat)))
        for buffers, own, mean in zip(alike.values(), flat, means, strict=True):
            merged = (mean if own.is_floating_point() else mean.round()).to(own)
            torch._foreach_copy_(buffers, _unflatten_dense_tensors(merged, buffers))

    def _copy(self) -> None:
        """There is no broadcast while a rank is in `join()`, which ends with one."""
        process_set = self._ranks.process_set
        if self._ranks.reduce(np.ones(1), Sum, _NAME)[0] == process_set.size():
            slots = [slot for slot in self._copied if slot.read() is not None]
            tensors, labels = [slot.read().data for slot in slots], [slot.path for slot in slots]
            broadcast_tensors(tensors, labels, process_set.ranks[0], _NAME, process_set)


def _place(slot: Slot) -> tuple[int, str]:
    return id(slot.module()), slot.name
