"""Gives every rank one rank's parameters or optimizer state."""

import contextlib
import copy
import enum
import io
import numbers
import pickle
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt import _core
from distopt.collectives import arguments
from distopt.collectives.calls import require_same
from distopt.collectives.objects import broadcast_object
from distopt.errors import DistoptError
from distopt.torch.compiling import untraced
from distopt.torch.distributed import Transfer, any_carried, runner_of
from distopt.torch.memory import axis_order, dense_on_device, export, readable
from distopt.torch.optimizer_tensors import inner_optimizers, is_optimizer, params_of
from distopt.torch.tensors import check_tensor, has_plain_values, write_back
from distopt.world.process_sets import ProcessSet, global_process_set, group_of, root_in

Slots = dict[tuple[int, str], Tensor]
_DATA = (type(None), numbers.Number, str, bytes, enum.Enum, np.ndarray, np.generic)


@untraced
def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Tensor],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites tensors with those of `root_rank`: all of them or, on an error, none.

    `params` is `model.state_dict()`, which includes buffers, or `model.named_parameters()` or
    `model.parameters()`. `root_rank` is a rank of the whole job, also with a `process_set`.
    """
    entries: list[Any]
    if isinstance(params, Mapping):
        entries = sorted(params.items(), key=lambda entry: str(entry[0]))
    elif isinstance(params, Iterable) and not isinstance(params, Tensor | str | torch.nn.Module):
        entries = [
            entry if isinstance(entry, tuple) else (f"parameter {position}", entry)
            for position, entry in enumerate(params)
        ]
    else:
        raise TypeError(
            f"params must be a state_dict() or named_parameters(), not {type(params).__name__}."
        )
    labels, tensors = [str(name) for name, _ in entries], [tensor for _, tensor in entries]
    broadcast_tensors(tensors, labels, root_rank, "parameters", process_set)


def broadcast_tensors(
    tensors: list[Tensor],
    labels: Sequence[str],
    root_rank: int,
    name: str,
    process_set: ProcessSet,
    context: str = "",
) -> None:
    """In place, as one collective. Ranks must agree on `context` too."""
    group, root = group_of(process_set), root_in(process_set, root_rank)
    for tensor, label in zip(tensors, labels, strict=True):
        check_tensor(tensor, repr(label))
    # First where and as the tensors lie, which needs no copies if the ranks agree on that.
    for as_they_lie in (True, False):
        request: _core.Request
        if as_they_lie and any_carried(tensors, process_set):
            if group.place.size == 1:
                return
            sent = list(map(dense_on_device, tensors))
            request = Transfer(arguments.BROADCAST, sent, None, name, root=root)
        else:
            sent = [readable(tensor, as_they_lie) for tensor in tensors]
            request = _core.Request(arguments.BROADCAST, export(sent), None, name, root=root)
        request.labels = list(map(arguments.check_name, labels))
        request.context, request.tentative = context, as_they_lie
        runner_of(request, process_set).run(request)
        if not request.declined:
            break
    if group.place.rank != root:
        write_back(tensors, sent)


@untraced
def broadcast_optimizer_state(
    optimizer: Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the state and hyperparameters that the optimizer has on `root_rank`.

    The other ranks need no state beforehand. They also get what is attached to a wrapped optimizer,
    and keep what is local. `model` is accepted for Horovod's sake, and not used.
    """
    if not is_optimizer(optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}.")
    root_in(process_set, root_rank)
    if (pipeline := getattr(optimizer, "_distopt", None)) is None:
        broadcast_state_of(optimizer, root_rank, process_set)
        return
    parts = pipeline.replica.parts
    broadcast_state_of(optimizer, root_rank, process_set, parts.held.local_ids, parts.local.names)
    if process_set is pipeline.options.rule.process_set:
        parts.sync_attached(parts.attached, root_rank)


def broadcast_state_of(
    optimizer: Any,
    root_rank: int,
    process_set: ProcessSet,
    local_ids: Container[int] = (),
    local_keys: frozenset[str] = frozenset(),
) -> None:
    """But for the parameters with `local_ids`, and what groups have under `local_keys`."""
    place, root = group_of(process_set).place, root_in(process_set, root_rank)
    _require_alike(optimizer, process_set, local_ids)
    if place.size == 1:
        return
    if inner := inner_optimizers(optimizer):
        for each in inner:
            broadcast_state_of(each, root_rank, process_set, local_ids, local_keys)
        _broadcast_wrapper(optimizer, inner, root_rank, process_set, local_ids, local_keys)
        return
    if pipeline := getattr(optimizer, "_distopt", None):
        pipeline.update.before_broadcast(optimizer, root)
    is_root = place.rank == root
    own = optimizer.state_dict() if is_root else None
    state = broadcast_state(own, root_rank, process_set, _slots(optimizer, local_ids))
    if not is_root:
        with _keeping(optimizer, local_ids, local_keys):
            _load_exactly(optimizer, state)


def _broadcast_wrapper(
    wrapper: Any,
    inner: list[Optimizer],
    root_rank: int,
    process_set: ProcessSet,
    local_ids: Container[int],
    local_keys: frozenset[str],
) -> None:
    """Wrappers have formats of their own, and loading one often parts it from its inner one."""
    shared = {id(each) for one in inner for each in (one.state, one.param_groups, one.defaults)}
    state = getattr(wrapper, "state", inner[0].state)
    params = (
        [] if id(state) in shared else [p for p in params_of(wrapper) if id(p) not in local_ids]
    )
    groups = [{**group, "params": None} for group in wrapper.param_groups]
    attributes = {
        name: value
        for name, value in vars(wrapper).items()
        if id(value) not in shared and not name.startswith(("param_groups", "_optimizer_"))
    }
    attributes.pop("state", None)
    own = [state.get(param) for param in params], groups, attributes
    entries, groups, attributes = broadcast_data(own, root_rank, process_set, local_keys)
    state.update((param, entry) for param, entry in zip(params, entries, strict=True) if entry)
    for group, received in zip(wrapper.param_groups, groups, strict=True):
        group.update({**received, "params": group["params"]})
    vars(wrapper).update(attributes)


@contextlib.contextmanager
def _keeping(optimizer: Any, local_ids: Container[int], keys: frozenset[str]) -> Iterator[None]:
    """Puts back what is local after a load."""
    entries = {p: optimizer.state.get(p) for p in params_of(optimizer) if id(p) in local_ids}
    groups = optimizer.param_groups
    values = [{key: copy.copy(group[key]) for key in keys & group.keys()} for group in groups]
    yield
    for group, kept in zip(optimizer.param_groups, values, strict=True):
        group.update(kept)
    for param, entry in entries.items():
        optimizer.state.pop(param, None)
        if entry is not None:
            optimizer.state[param] = entry


def broadcast_state(
    state: Any, root_rank: int, process_set: ProcessSet, slots: Slots | None = None
) -> Any:
    """Like `broadcast_object`, but tensors travel unpickled, into `slots` or new memory."""
    is_root = group_of(process_set).place.rank == root_in(process_set, root_rank)
    outline, tensors = _outline(state, slots or {}) if is_root else (None, [])
    outline = broadcast_object(outline, root_rank, "optimizer state", process_set)
    if isinstance(outline, DistoptError):
        raise outline
    if not is_root:
        reader = _OutlineReader(outline, slots or {})
        state, tensors = reader.load(), reader.tensors
    labels = [f"state tensor {position}" for position in range(len(tensors))]
    broadcast_tensors(tensors, labels, root_rank, "optimizer state", process_set)
    return state


class _Own:
    """Stands for what each rank keeps, such as a function or another object."""


def broadcast_data(
    own: Any, root_rank: int, process_set: ProcessSet, local_keys: frozenset[str] = frozenset()
) -> Any:
    """The root's numbers and tensors, in nested containers. It overwrites what it can of `own`."""
    return _filled(broadcast_state(_data_in(own, local_keys), root_rank, process_set), own)


def _data_in(value: Any, local_keys: frozenset[str]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_data_in(each, local_keys) for each in value)
    if isinstance(value, dict) and all(isinstance(key, str | numbers.Real) for key in value):
        data = value.copy()  # of its own class, such as Counter
        for key, each in value.items():
            data[key] = _Own if key in local_keys else _data_in(each, local_keys)
        return data
    if isinstance(value, Tensor):
        return value.detach()
    return value if isinstance(value, _DATA) else _Own


def _filled(received: Any, own: Any) -> Any:
    if received is _Own:
        return own
    if type(received) in (list, tuple):
        items = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
        received = type(received)(_filled(each, items.get(i)) for i, each in enumerate(received))
    elif isinstance(received, dict):
        for key, each in received.items():
            received[key] = _filled(each, own.get(key) if isinstance(own, dict) else None)
    # Other objects may share a container with its owner.
    if isinstance(own, list) and isinstance(received, list):
        own[:] = received
        return own
    if isinstance(own, dict) and isinstance(received, dict):
        own.clear()
        own.update(received)
        return own
    return _overwritten(own, received)


def _require_alike(
    optimizer: Optimizer, process_set: ProcessSet, local_ids: Container[int]
) -> None:
    """Raises on every rank unless the optimizer's state would fit on all."""
    groups = [
        [check_tensor(p, "A parameter").shape for p in group["params"] if id(p) not in local_ids]
        for group in optimizer.param_groups
    ]
    summary = (
        f"{type(optimizer).__name__} with groups of {list(map(len, groups))} parameters "
        f"(checksum of their shapes: {zlib.crc32(repr(groups).encode()):08x})"
    )
    require_same("optimizer state", summary, process_set)


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_quantized


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), axis_order(tensor) or tuple(range(tensor.dim())), tensor.dtype


def _slots(optimizer: Optimizer, local_ids: Container[int]) -> Slots:
    """The state tensors that have memory of their own, by their parameter's position and key."""
    params = params_of(optimizer)
    slots = {
        (position, key): value
        for position, param in enumerate(params)
        for key, value in optimizer.state.get(param, {}).items()
        if _is_dense(value) and axis_order(value) is not None and id(param) not in local_ids
    }
    uses = Counter(tensor.data_ptr() for tensor in (*slots.values(), *params))
    return {slot: tensor for slot, tensor in slots.items() if uses[tensor.data_ptr()] == 1}


class _OutlineWriter(pickle.Pickler):
    """Pickles a state but for its dense tensors, which it collects."""

    def __init__(self, file: io.BytesIO, slots: Slots) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._slots = {id(tensor): slot for slot, tensor in slots.items()}

    def persistent_id(self, obj: Any) -> Any:
        if not _is_dense(obj):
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


def _load_exactly(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """`load_state_dict` casts state to its parameter's dtype, which would set this rank apart."""
    groups, entries = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(state)
    # The script may hold on to a group or a tensor in it, to change the learning rate, and an
    # optimizer may share its groups and state with one inside it.
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        kept = {key: _overwritten(group.get(key), value) for key, value in loaded.items()}
        group.clear()
        group.update(kept)
    optimizer.param_groups[:] = groups
    if (loaded_entries := optimizer.state) is not entries:
        entries.clear()
        entries.update(loaded_entries)
    # A class with its own way to load has already linked what it shares to the new objects.
    pipeline = getattr(optimizer, "_distopt", None)
    plain_class = pipeline.update.plain_class if pipeline else type(optimizer)
    if plain_class.load_state_dict is Optimizer.load_state_dict:
        optimizer.param_groups, optimizer.state = groups, entries

    for group, saved in zip(groups, state.get("param_groups", ()), strict=False):
        for param, index in zip(group["params"], saved["params"], strict=True):
            for key, sent in state.get("state", {}).get(index, {}).items():
                kept = optimizer.state[param].get(key)
                if type(sent) is not Tensor or type(kept) is not Tensor or sent.is_sparse:
                    continue
                if sent.shape == param.shape and sent.stride() != param.stride():
                    # Fused optimizers assume that state is laid out like its parameter.
                    optimizer.state[param][key] = torch.empty_like(param, dtype=sent.dtype).copy_(
                        sent
                    )
                elif kept.dtype != sent.dtype:
                    optimizer.state[param][key] = sent.to(kept.device)


def _overwritten(own: Any, received: Any) -> Any:
    if has_plain_values(own) and _is_dense(received) and _form(own) == _form(received):
        own.detach().copy_(received)
        return own
    return received
