"""Broadcasts nested state: a pickled outline, and then its tensors."""

import copy
import enum
import io
import numbers
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distopt.base.errors import DistoptError
from distopt.collectives.objects import broadcast_object
from distopt.torch.memory import axis_order
from distopt.torch.state import broadcast_tensors
from distopt.torch.tensors import has_plain_values
from distopt.world.process_sets import ProcessSet, group_of, root_in

Slots = dict[tuple[int, str], Tensor]
_DATA = (type(None), numbers.Number, str, bytes, enum.Enum, np.ndarray, np.generic)


class _Key(NamedTuple):
    """Stands for a parameter, or its `id`, as the key of a dict."""

    position: int
    is_id: bool


def broadcast_state(
    state: Any,
    root_rank: int,
    process_set: ProcessSet,
    slots: Slots | None = None,
    params: Sequence[Tensor] = (),
) -> Any:
    """Like `broadcast_object`, but tensors travel unpickled, into `slots` or new memory.

    Where one of the `params` or its `id` is a key, each rank gets its own.
    """
    is_root = group_of(process_set).place.rank == root_in(process_set, root_rank)
    positions = {id(param): position for position, param in enumerate(params)}

    def to_send(key: Any) -> Any:
        position = positions.get(key if type(key) is int else id(key))
        return key if position is None else _Key(position, type(key) is int)

    def to_keep(key: Any) -> Any:
        if not isinstance(key, _Key):
            return key
        return id(params[key.position]) if key.is_id else params[key.position]

    outline, tensors = _outline(_rekeyed(state, to_send), slots or {}) if is_root else (None, [])
    outline = broadcast_object(outline, root_rank, "optimizer state", process_set)
    if isinstance(outline, DistoptError):
        raise outline
    if not is_root:
        reader = _OutlineReader(outline, slots or {})
        state, tensors = _rekeyed(reader.load(), to_keep), reader.tensors
    labels = [f"state tensor {position}" for position in range(len(tensors))]
    broadcast_tensors(tensors, labels, root_rank, "optimizer state", process_set)
    return state


def _rekeyed(value: Any, new_key: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_rekeyed(each, new_key) for each in value)
    if not isinstance(value, dict):
        return value
    (result := copy.copy(value)).clear()  # of its own class, such as Counter
    for key, each in value.items():
        result[new_key(key)] = _rekeyed(each, new_key)
    return result


class _Own:
    """Stands for what each rank keeps, such as a function or another object."""


def broadcast_data(
    own: Any,
    root_rank: int,
    process_set: ProcessSet,
    local_keys: frozenset[str],
    params: Sequence[Tensor] = (),
) -> Any:
    """The root's numbers and tensors, in nested containers. It overwrites what it can of `own`."""
    data = _data_in(own, local_keys, set(map(id, params)))
    return filled(broadcast_state(data, root_rank, process_set, params=params), own, set())


def _data_in(value: Any, local_keys: frozenset[str], param_ids: set[int]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_data_in(each, local_keys, param_ids) for each in value)
    if isinstance(value, dict):
        if not all(isinstance(key, str | numbers.Real) or id(key) in param_ids for key in value):
            return _Own
        data = copy.copy(value)
        for key, each in value.items():
            data[key] = _Own if key in local_keys else _data_in(each, local_keys, param_ids)
        return data
    if isinstance(value, Tensor):
        return value.detach()
    return value if isinstance(value, _DATA) else _Own


def filled(received: Any, own: Any, taken: set[int]) -> Any:
    """Two places may share a container here and not on the root, so each is `taken` once."""
    if received is _Own:
        return own
    if type(received) in (list, tuple):
        items = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
        received = type(received)(
            filled(each, items.get(i), taken) for i, each in enumerate(received)
        )
    elif isinstance(received, dict):
        for key, each in received.items():
            received[key] = filled(each, own.get(key) if isinstance(own, dict) else None, taken)
    if id(own) in taken:
        return received
    taken.add(id(own))
    # Other objects may share a container with its owner.
    if isinstance(own, list) and isinstance(received, list):
        own[:] = received
        return own
    if isinstance(own, dict) and isinstance(received, dict):
        own.clear()
        own.update(received)
        return own
    return overwritten(own, received)


def is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_quantized


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), axis_order(tensor) or tuple(range(tensor.dim())), tensor.dtype


class _OutlineWriter(pickle.Pickler):
    """Pickles a state but for its dense tensors, which it collects."""

    def __init__(self, file: io.BytesIO, slots: Slots) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._slots = {id(tensor): slot for slot, tensor in slots.items()}

    def persistent_id(self, obj: Any) -> Any:
        if not is_dense(obj):
            return None
        self.tensors.append(obj)
        return self._slots.pop(id(obj), None), _form(obj), obj.is_cuda


class _OutlineReader(pickle.Unpickler):
    """Finds a tensor to receive each of an outline's: to save memory, this rank's if it fits."""

    def __init__(self, outline: bytes, slots: Slots) -> None:
        super().__init__(io.BytesIO(outline))
        self.tensors: list[Tensor] = []
        self._slots = slots

    def persistent_load(self, pid: Any) -> Tensor:
        slot, (shape, order, dtype), is_cuda = pid
        tensor = self._slots.get(slot)
        if tensor is None or _form(tensor) != (shape, order, dtype):
            device = "cuda" if is_cuda and torch.cuda.is_initialized() else "cpu"
            tensor = torch.empty_permuted(shape, order, dtype=dtype, device=device)
        self.tensors.append(tensor)
        return tensor


def _outline(state: Any, slots: Slots) -> tuple[bytes | DistoptError, list[Tensor]]:
    file = io.BytesIO()
    writer = _OutlineWriter(file, slots)
    try:
        writer.dump(state)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        refusal = DistoptError(
            f"The optimizer's state_dict() cannot be pickled ({error}). Remove that entry, or wrap "
            "with broadcast=False and start all ranks from the same state."
        )
        return refusal, []
    return file.getvalue(), writer.tensors


def overwritten(own: Any, received: Any) -> Any:
    if has_plain_values(own) and is_dense(received) and _form(own) == _form(received):
        own.detach().copy_(received)
        return own
    return received
