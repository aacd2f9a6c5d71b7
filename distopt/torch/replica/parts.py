"""All that one optimizer's replica is made of, and how it becomes the same on every rank."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from distopt.torch.gradients.parameters import all_parameters
from distopt.torch.optimizer_state import STATE
from distopt.torch.optimizer_tensors import compute_params_of, forms_of, weights_of
from distopt.torch.replica.attached import Attached
from distopt.torch.replica.local import Local
from distopt.torch.replica.modules import Outline, Root, Slot, broadcast_slots, holding, uncompiled
from distopt.torch.replica.optimizers import Held
from distopt.training.replica import Entry
from distopt.world.process_sets import ProcessSet


class Parts:
    """The optimizer, the model and the attached objects, without what is local."""

    def __init__(
        self, optimizer: Any, names: Mapping[int, str], local: Local, process_set: ProcessSet
    ) -> None:
        self.held = Held(optimizer, names, local.names, process_set)
        self.local = local
        self.model: list[Root] = []
        self.observed: list[Root] = []  # where the model was not given
        self.attached: list[Root | Attached] = []
        self.slots: dict[Hashable, Slot] = {}  # as last listed
        self.unchecked: set[Hashable] = set()  # the keys of slots that are kept equal otherwise
        self.checks_attached = True
        self.outline = Outline([])  # as last listed
        self._optimizer, self.names, self._process_set = weakref.ref(optimizer), names, process_set
        self._given: list[nn.Module] = []  # kept alive, unlike those that were observed
        self._entries: list[Entry] = []
        self._optimizers = 0

    def add_model(self, model: nn.Module) -> None:
        self.model.append(self._root(model, "model", ""))

    def to_attach(self, given: Any) -> list[Root | Attached]:
        parts: list[Root | Attached] = []
        for position, each in enumerate(_flatten(given), len(self.attached)):
            key, label = ("attached", position), f"the attached {type(each).__name__}"
            if isinstance(each, nn.Module | Tensor):
                module = holding([("data", each)]) if isinstance(each, Tensor) else each
                parts.append(self._root(module, key, f" of {label}"))
            else:
                parts.append(Attached(key, label, each, self._process_set, self.local.names))
        return parts

    def attached_objects(self) -> list[Any]:
        """But for modules and tensors."""
        return [each.target for each in self.attached if isinstance(each, Attached)]

    def check_local(self, may_be_held: bool) -> None:
        optimizer: Any = self._optimizer()
        ids = self.find_local_parameters()
        if (ids or STATE in self.local.names) and not may_be_held:
            raise ValueError(
                "With shard=True every rank updates a part of each parameter, so the optimizer "
                "cannot hold local ones, or local state. Give those a plain optimizer of their own."
            )
        if ids and ids.issuperset(map(id, compute_params_of(optimizer))):
            raise ValueError("All of the optimizer's parameters are local: leave it unwrapped.")
        if self.local.names:
            slots = (slot for root in self._roots(self.attached) for slot in root.slots(set(), ()))
            states = (each.state() for each in self.attached if isinstance(each, Attached))
            keys = (key for state in (*optimizer.param_groups, *states) for key in state)
            self.local.check_names([*self.names.values(), *(slot.path for slot in slots)], keys)

    def find_local_parameters(self) -> set[int]:
        """The `id`s of those that the optimizer holds, with their compute copies and averages."""
        local = self.local
        models: list[Any] = [root.module() for root in self.model if local.names]
        named = [(name, id(each)) for model in models for name, each in model.named_parameters()]
        named += [(name, key) for key, name in self.names.items()]
        given = {*map(id, local.tensors()), *(key for name, key in named if local.has_name(name))}
        by_param = (set(map(id, forms)) for forms in forms_of(self._optimizer()))
        self.held.local_ids = set().union(*(ids for ids in by_param if ids & given))
        return self.held.local_ids

    def entries(self) -> list[Entry]:
        """They stay until `forget_entries`, or until another optimizer is wrapped or dropped."""
        before, self._optimizers = self._optimizers, len(all_parameters())
        if not self._entries or before != self._optimizers:
            self.list_slots()
            attached = self.attached if self.checks_attached else []
            self._entries = [
                *self.held.entries(),
                *(slot.entry() for slot in self.slots.values()),
                *(each.entry() for each in attached if isinstance(each, Attached)),
            ]
        unchecked = self.unchecked
        return [e for e in self._entries if e.key not in unchecked] if unchecked else self._entries

    def forget_entries(self) -> None:
        self._entries = []

    def list_slots(self) -> dict[Hashable, Slot]:
        roots = self._roots(self.attached if self.checks_attached else [])
        self.slots = {slot.key: slot for slot in self._list(roots) if slot.is_saved}
        self.outline = Outline(roots)
        return self.slots

    def forget_dropped_modules(self) -> bool:
        """Returns whether there were any."""
        before, self.observed = self.observed, [r for r in self.observed if r.module() is not None]
        return len(before) > len(self.observed)

    def sync(self, root_rank: int) -> None:
        if pipeline := getattr(optimizer := self._optimizer(), "_distopt", None):
            pipeline.update.before_broadcast(optimizer, root_rank)  # it completes sharded averages
        self.held.sync(root_rank)
        self._sync_modules(self._roots([]), root_rank, with_caches=False)
        self.sync_attached(self.attached, root_rank)

    def sync_first(self, root_rank: int, only_frozen: bool) -> None:
        """When wrapping. It also covers the buffers that a `state_dict()` leaves out."""
        self.held.sync(root_rank)
        slots = self._list(self.model)
        slots = [slot for slot in slots if not (only_frozen and slot.read().requires_grad)]
        broadcast_slots(slots, root_rank, self._process_set)
        self.sync_attached(self.attached, root_rank, with_caches=True)

    def sync_attached(
        self, parts: Sequence[Root | Attached], root_rank: int, with_caches: bool = False
    ) -> None:
        if roots := [each for each in parts if isinstance(each, Root)]:
            self._sync_modules(roots, root_rank, with_caches)
        for each in parts:
            if isinstance(each, Attached):
                each.sync(root_rank)

    def _sync_modules(self, roots: list[Root], root_rank: int, with_caches: bool) -> None:
        slots = [slot for slot in self._list(roots) if with_caches or slot.is_saved]
        broadcast_slots(slots, root_rank, self._process_set)

    def _roots(self, attached: Iterable[Root | Attached]) -> list[Root]:
        return [*self.model, *self.observed, *(each for each in attached if isinstance(each, Root))]

    def _list(self, roots: Iterable[Root]) -> list[Slot]:
        """The tensors that the optimizer does not hold, nor one of another process set."""
        apart = self.held.local_ids.union(map(id, self.local.tensors()))
        for other in all_parameters():
            is_in_set = other.rule.everyone is self._process_set
            apart.update(map(id, other.local if is_in_set else other.held))
        seen = set(map(id, weights_of(self._optimizer())))
        return self.local.leave_out(slot for root in roots for slot in root.slots(seen, apart))

    def _root(self, module: nn.Module, key: Hashable, owner: str) -> Root:
        self._given.append(module := uncompiled(module))
        return Root(key, owner, weakref.ref(module))


def _flatten(given: Any) -> Iterator[Any]:
    has_state = hasattr(given, "state_dict") and hasattr(given, "load_state_dict")
    if has_state or isinstance(given, Tensor | dict):
        yield given
    elif isinstance(given, Iterable) and not isinstance(given, str):
        for each in given:
            yield from _flatten(each)
    elif given is not None:
        raise TypeError(
            "attach takes modules, tensors, dicts, and objects with state_dict() and "
            f"load_state_dict(), not {type(given).__name__}."
        )
