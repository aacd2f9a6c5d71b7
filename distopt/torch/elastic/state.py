"""`TorchState`, and Horovod's handlers for the types that it does not know."""

from collections.abc import Iterable
from typing import Any

from distopt.base.errors import DistoptError
from distopt.collectives.objects import allgather_object, broadcast_object
from distopt.elastic import ObjectState
from distopt.elastic.arrays import KINDS
from distopt.elastic.parts import Part
from distopt.torch.elastic.parts import (
    OptimizerPart,
    attached_part,
    attached_to,
    find_part,
    unsaved_buffers,
)
from distopt.torch.elastic.tensors import Tensors
from distopt.torch.nested_state import overwritten
from distopt.torch.optimizer_tensors import describe
from distopt.torch.replica.modules import uncompiled
from distopt.world.queries import rank

KINDS[Tensors.name] = Tensors()


class StateHandler:
    """Keeps one value of a `TorchState` by its own `save`, `restore` and `sync`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Copies the value."""
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to that copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives all ranks the value of rank 0."""
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        """When the script has put another in its place."""
        self.value = value
        self.save()


_registry: list[tuple[type, type[StateHandler]]] = []


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    """Pairs of a type and its handler. PyTorch's own types need none."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    """For the states that are made from now on."""
    _registry[:] = list(registry)


class TorchState(ObjectState):
    """An `ObjectState` that also restores modules, optimizers and what is attached to those.

    With a `BatchSampler` among its values, the optimizer's `backward_passes_per_step` follows that
    sampler's plan.

    >>> state = TorchState(model, optimizer, sampler=sampler, scheduler=scheduler, checkpoint="run")
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **values: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **values}
        self._groups: list[str] = []  # as the function first found them
        self._handlers: dict[str, StateHandler] = {}
        for name, value in values.items():
            if handler := next((h for kind, h in _registry if isinstance(value, kind)), None):
                self._handlers[name] = handler(value)
        if self._handlers and values.get("checkpoint") is not None:
            raise ValueError(
                f"A checkpoint cannot hold {next(iter(self._handlers))!r}, which has a "
                "StateHandler. Give its class state_dict() and load_state_dict() instead."
            )
        super().__init__(**values)

    def save(self) -> None:
        super().save()
        for name, handler in self._handlers.items():
            value = getattr(self, name)
            handler.save() if value is handler.value else handler.set_value(value)

    def restore(self) -> None:
        super().restore()
        for name, handler in self._handlers.items():
            handler.restore()
            setattr(self, name, handler.value)

    def sync(self) -> None:
        super().sync()
        self._sync_handled()

    def _sync_handled(self) -> None:
        for name, handler in self._handlers.items():
            handler.sync()
            handler.save()
            setattr(self, name, handler.value)

    def _enter_generation(self, is_reset: bool) -> None:
        are_new = allgather_object(not self._has_been_shared, "who is new")
        super()._enter_generation(is_reset)
        self._sync_handled()
        if any(are_new) and not all(are_new):
            self._send_unsaved_buffers(are_new.index(False), are_new[rank()])

    def _send_unsaved_buffers(self, root_rank: int, is_new: bool) -> None:
        """Wrapping has given them to the first ranks."""
        for own in map(unsaved_buffers, self._leaves()):
            sent = {key: buffer.cpu() for key, (_, buffer) in own.items() if rank() == root_rank}
            received = broadcast_object(sent, root_rank, "buffers that are not saved")
            for key in own.keys() & received.keys() if is_new else ():
                module, buffer = own[key]
                setattr(module, key[1], overwritten(buffer, received[key].to(buffer.device)))

    def _begin(self) -> None:
        super()._begin()
        self._groups = self._groups or _groups_in(self._leaves())

    def _find_part(self, value: Any) -> Part | None:
        return find_part(value)

    def _values(self) -> dict[str, Any]:
        return {name: v for name, v in super()._values().items() if name not in self._handlers}

    def _parts(self) -> dict[str, Part]:
        parts = super()._parts()
        leaves = [leaf for part in parts.values() for leaf in part.leaves()]
        known = {id(leaf.target) for leaf in leaves}
        attached = (each for leaf in leaves for each in attached_to(leaf.target))
        new = {id(each): each for each in attached if id(uncompiled(each)) not in known}
        return parts | {f"attached {i}": attached_part(each) for i, each in enumerate(new.values())}

    def _check(self, commits: bool) -> None:
        leaves = self._leaves()
        if (self._order_guard or self._saver) and _groups_in(leaves) != self._groups:
            raise DistoptError(
                f"The state began with {self._groups}, and now has {_groups_in(leaves)}, "
                "which a newcomer or a resumed job could not load. Give the optimizers all their "
                "parameters at the start, and unfreeze those later."
            )
        for leaf in leaves:
            if isinstance(leaf, OptimizerPart):
                leaf.check_company([each.target for each in leaves], bool(self._order_guard))
        super()._check(commits)


def _groups_in(leaves: list[Part]) -> list[str]:
    return [describe(leaf.target) for leaf in leaves if isinstance(leaf, OptimizerPart)]
