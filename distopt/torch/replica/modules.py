"""The parameters and buffers of modules, as a part of the replica."""

from __future__ import annotations

import weakref
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from distopt.collectives.objects import allgather_object
from distopt.torch.state import broadcast_tensors
from distopt.torch.tensors import has_plain_values, nbytes_of
from distopt.training.replica import Entry
from distopt.world.process_sets import ProcessSet

# Buffers up to here are compared at every update, so that one that begins to run is seen at once.
_SMALL_BUFFER_BYTES = 64 << 10


class Slot(NamedTuple):
    """Where a module keeps a tensor, which it may replace."""

    key: Hashable  # the same on every rank
    path: str  # as in a `state_dict()`
    owner: str  # for messages, such as " of the attached AveragedModel"
    module: weakref.ref[nn.Module]
    table: str
    name: str
    is_apart: bool  # whether it is meant to differ between ranks

    @property
    def is_buffer(self) -> bool:
        return self.table == "_buffers"

    @property
    def is_saved(self) -> bool:
        """Other buffers are mostly caches."""
        return self.name not in getattr(self.module(), "_non_persistent_buffers_set", ())

    def read(self) -> Any:
        try:
            return getattr(self.module(), self.table)[self.name]
        except (AttributeError, KeyError):
            return None

    def entry(self) -> Entry:
        tensor = self.read()
        nbytes = nbytes_of(tensor)
        if self.is_buffer:
            size = None if nbytes <= _SMALL_BUFFER_BYTES else nbytes
            return Entry(self.key, f"the buffer {self.path!r}{self.owner}", self.read, size, True)
        kind = "weight" if tensor.requires_grad else "frozen weight"
        return Entry(self.key, f"the {kind} {self.path!r}{self.owner}", self.read, nbytes, True)


class Root(NamedTuple):
    """A module that is in the replica with all that is below it."""

    key: Hashable
    owner: str
    module: weakref.ref[nn.Module]

    def slots(self, seen: set[int], apart: Container[int]) -> Iterator[Slot]:
        """Of the tensors whose `id` is not `seen` yet. Buffers are apart if their weights are."""
        if (root := self.module()) is None:
            return
        for prefix, module in root.named_modules():
            has_weights_apart = False
            for table in ("_parameters", "_buffers"):
                for name, tensor in getattr(module, table).items():
                    has_weights_apart |= table == "_parameters" and id(tensor) in apart
                    is_buffer_to_come = tensor is None and table == "_buffers"
                    if not is_buffer_to_come and (tensor is None or id(tensor) in seen):
                        continue
                    seen.add(id(tensor))
                    is_apart = id(tensor) in apart or (table == "_buffers" and has_weights_apart)
                    path, place = f"{prefix}.{name}".lstrip("."), (weakref.ref(module), table, name)
                    yield Slot((self.key, path), path, self.owner, *place, is_apart)


class Outline:
    """Tells cheaply whether modules have gained, lost or replaced a part."""

    def __init__(self, roots: Iterable[Root]) -> None:
        modules = (module for root in roots if (module := root.module()) is not None)
        self._modules = [weakref.ref(each) for module in modules for each in module.modules()]
        self._shape = self._present_shape()

    def has_changed(self) -> bool:
        return self._present_shape() != self._shape

    def _present_shape(self) -> list[tuple[int, ...]]:
        return [
            (len(each._parameters), len(each._buffers), *(id(m) for _, m in each._modules.items()))
            for reference in self._modules
            if (each := reference()) is not None
        ]


def uncompiled(module: nn.Module) -> nn.Module:
    """`torch.compile` puts a prefix before all names."""
    inner: nn.Module = getattr(module, "_orig_mod", module)
    return inner


def holding(named: Iterable[tuple[str, Tensor]]) -> nn.Module:
    """A module for tensors that were given without one."""
    module = nn.Module()
    module._parameters.update(named)  # type: ignore[arg-type]
    return module


def broadcast_slots(slots: Iterable[Slot], root_rank: int, process_set: ProcessSet) -> None:
    """What has no counterpart of its shape on some rank is left to the check."""
    own = {slot.key: (slot, tensor) for slot in slots if has_plain_values(tensor := slot.read())}
    forms = {key: (tuple(tensor.shape), tensor.dtype) for key, (_, tensor) in own.items()}
    by_rank = allgather_object(forms, "the model's tensors", process_set)
    keys = [key for key, form in by_rank[0].items() if all(e.get(key) == form for e in by_rank)]
    if keys:
        tensors, labels = [own[key][1] for key in keys], [own[key][0].path for key in keys]
        broadcast_tensors(tensors, labels, root_rank, "the model's tensors", process_set)
