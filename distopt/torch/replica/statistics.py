"""Buffers that each rank's forward passes change, and that are made equal at every update."""

import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from distopt.base.identity import distinct
from distopt.base.log import logger
from distopt.collectives.arguments import Sum
from distopt.torch import launches
from distopt.torch.batch_norm.layer import refuse_unsynchronized
from distopt.torch.gradients.rule import Rule, Terms
from distopt.torch.memory import flatten, unflatten
from distopt.torch.replica.modules import Slot
from distopt.torch.replica.tensors import fingerprint_now
from distopt.torch.state import broadcast_tensors
from distopt.torch.tensors import has_plain_values
from distopt.training.active import ActiveRanks

_NAME = "running statistics"
_LEAST_WEIGHT = 1e-30  # so that ranks count alike if none has had a sample


class _Mark(NamedTuple):
    """Of a module's saved buffers."""

    fingerprint: int
    writes: int


class Statistics:
    """Normalisation layers get the ranks' mean. Other buffers get the first rank's, as in DDP."""

    def __init__(self, ranks: ActiveRanks) -> None:
        self.keys: set[Hashable] = set()  # of all buffers that the check leaves to this
        self._marks: dict[int, _Mark] = {}  # by the `id` of a module
        self._ranks = ranks
        self._averaged: list[Slot] = []
        self._copied: list[Slot] = []

    def forget(self) -> None:
        """All ranks call this. The next check finds the buffers again."""
        for each in (self.keys, self._averaged, self._copied):
            each.clear()

    def note_agreement(self, slots: Iterable[Slot]) -> None:
        for module in distinct(slot.module() for slot in slots if slot.is_buffer):
            self.note_module(module)

    def note_module(self, module: nn.Module | None) -> None:
        """Its buffers are as the ranks have agreed on them, or as before any forward pass."""
        self._marks[id(module)] = _mark_of(module)

    def adopt(self, differing: Sequence[Slot], is_idle: bool) -> bool:
        """Takes on those that run, and returns whether there are any. All ranks call this.

        A module runs if all ranks that made passes have written to one of its buffers. Any other
        difference is the script's, and stays an error. A buffer whose shapes differ is a cache.
        """
        buffers = [slot for slot in differing if slot.is_buffer]
        own = [
            (
                getattr(slot.read(), "shape", None),
                isinstance(module := slot.module(), _NormBase) and module.training,
                self._is_written(module),
                is_idle,
            )
            for slot in buffers
        ]
        by_rank = self._ranks.gather_objects(own, _NAME).values()
        known = len(self.keys)
        for slot, *reports in zip(buffers, *by_rank, strict=True):
            shapes, are_normalizing, are_written, are_idle = zip(*reports, strict=True)
            if len(set(shapes) - {None}) > 1:
                logger.info("Each rank keeps its own buffer %r, as a cache.", slot.path)
            elif any(are_normalizing):
                refuse_unsynchronized(slot.module())
                self._averaged.append(slot)
            elif any(are_written) and all(map(operator.or_, are_written, are_idle)):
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
            self._average(weight)
        if self._copied:
            self._copy(weight)

    def _is_written(self, module: nn.Module | None) -> bool:
        """A running maximum may keep its value, but is written again and again."""
        before, now = self._marks.get(id(module)), _mark_of(module)
        return not before or before.fingerprint != now.fingerprint or now.writes > before.writes + 2

    @torch.no_grad()
    def _average(self, weight: float) -> None:
        """In float64, so that statistics which are equal stay exactly as they are."""
        buffers = (slot.read() for slot in self._averaged)
        # Unseen by autograd: a graph that is still to be run may have saved the buffer.
        groups = list(launches.alike(buffer.data for buffer in buffers if buffer is not None))
        if not (flat := [flatten(group, group[0].device) for group in groups]):
            return
        one = flat[0].new_ones(1, dtype=torch.float64)
        total = torch.cat([one, *(each.to(one) for each in flat)])
        if not weight:  # a mean over no samples is NaN
            total.nan_to_num_(0.0, 0.0, 0.0)
        total *= weight or _LEAST_WEIGHT
        rule = Rule(Sum, process_set=self._ranks.process_set)
        request = rule.request([total], _NAME, Terms(), rule.uses_torch_distributed([total]))
        rule.runner_of(request).run(request)
        means = (total[1:] / total[0]).split(list(map(len, flat)))
        for group, own, mean in zip(groups, flat, means, strict=True):
            unflatten((mean if own.is_floating_point() else mean.round()).to(own), group)

    def _copy(self, weight: float) -> None:
        """From the first rank that made passes. There is no broadcast while one is in `join()`."""
        process_set, buffers = self._ranks.process_set, [slot.read() for slot in self._copied]
        shapes = [None if each is None else tuple(each.shape) for each in buffers]
        by_rank = self._ranks.gather_objects((bool(weight), shapes), _NAME)
        if len(by_rank) < process_set.size():
            return
        root_rank = max(by_rank, key=lambda rank: by_rank[rank][0])
        alike = [
            position
            for position, shape in enumerate(shapes)
            if shape is not None and all(each[position] == shape for _, each in by_rank.values())
        ]
        tensors, labels = [buffers[i].data for i in alike], [self._copied[i].path for i in alike]
        broadcast_tensors(tensors, labels, root_rank, _NAME, process_set)


def _mark_of(module: nn.Module | None) -> _Mark:
    unsaved = getattr(module, "_non_persistent_buffers_set", ())
    named = () if module is None else module._buffers.items()
    buffers = [each for name, each in named if each is not None and name not in unsaved]
    writes = sum(
        each._version for each in buffers if has_plain_values(each) and not each.is_inference()
    )
    return _Mark(fingerprint_now([buffers, list(map(id, buffers))]), writes)
