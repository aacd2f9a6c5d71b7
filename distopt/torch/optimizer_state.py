"""Gives every rank one rank's optimizer state, to the bit."""

import contextlib
import copy
import zlib
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.collectives.calls import require_same
from distopt.collectives.objects import broadcast_object
from distopt.torch.compiling import untraced
from distopt.torch.memory import axis_order
from distopt.torch.nested_state import Slots, broadcast_data, broadcast_state, is_dense, overwritten
from distopt.torch.optimizer_tensors import (
    inner_optimizers,
    is_optimizer,
    params_of,
    saves_weights,
    weights_of,
)
from distopt.torch.tensors import check_tensor
from distopt.training.merging import broadcast_memory
from distopt.world.process_sets import (
    ProcessSet,
    global_process_set,
    group_of,
    root_in,
)

STATE = "optimizer.state"  # in `local=`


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
    pipeline = getattr(optimizer, "_distopt", None)
    if inner := inner_optimizers(optimizer):
        for each in inner:
            broadcast_state_of(each, root_rank, process_set, local_ids, local_keys)
        _broadcast_wrapper(optimizer, inner, root_rank, process_set, local_ids, local_keys)
        if pipeline:
            broadcast_memory(pipeline.update.memory, root_rank, process_set)
            unscale, window = pipeline.unscale, pipeline.window
            saved = broadcast_object(unscale.save(window), root_rank, "loss scale", process_set)
            unscale.prepare_load(saved, window)()
        return
    if pipeline:
        pipeline.update.before_broadcast(optimizer, root_rank)
    is_root = place.rank == root
    own = optimizer.state_dict() if is_root else None
    slots = {} if STATE in local_keys else _slots(optimizer, local_ids)
    state = broadcast_state(own, root_rank, process_set, slots, params_of(optimizer))
    if not is_root:
        with _keeping(optimizer, local_ids, local_keys):
            load_exactly(optimizer, state)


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
    params = [p for p in params_of(wrapper) if id(p) not in local_ids and STATE not in local_keys]
    groups = [{**group, "params": None} for group in wrapper.param_groups]
    attributes = {
        name: value
        for name, value in vars(wrapper).items()
        if id(value) not in shared and not name.startswith(("param_groups", "_optimizer_"))
    }
    attributes.pop("state", None)
    own = [None if id(state) in shared else state.get(p) for p in params], groups, attributes
    entries, groups, attributes = broadcast_data(own, root_rank, process_set, local_keys, params)
    state.update((param, entry) for param, entry in zip(params, entries, strict=True) if entry)
    for group, received in zip(wrapper.param_groups, groups, strict=True):
        group.update({**received, "params": group["params"]})
    vars(wrapper).update(attributes)


@contextlib.contextmanager
def _keeping(optimizer: Any, local_ids: Container[int], keys: frozenset[str]) -> Iterator[None]:
    """Puts back what is local after a load."""
    own = (p for p in params_of(optimizer) if id(p) in local_ids or STATE in keys)
    entries = {param: optimizer.state.get(param) for param in own}
    saved = weights_of(optimizer) if saves_weights(optimizer) else []
    weights = [(each.detach(), each.detach().clone()) for each in saved if id(each) in local_ids]
    groups = optimizer.param_groups
    values = [{key: copy.copy(group[key]) for key in keys & group.keys()} for group in groups]
    yield
    for weight, before in weights:
        weight.copy_(before)
    for group, kept in zip(optimizer.param_groups, values, strict=True):
        group.update(kept)
    for param, entry in entries.items():
        optimizer.state.pop(param, None)
        if entry is not None:
            optimizer.state[param] = entry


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


def _slots(optimizer: Optimizer, local_ids: Container[int]) -> Slots:
    """The state tensors that have memory of their own, by their parameter's position and key."""
    params = params_of(optimizer)
    slots = {
        (position, key): value
        for position, param in enumerate(params)
        for key, value in optimizer.state.get(param, {}).items()
        if is_dense(value) and axis_order(value) is not None and id(param) not in local_ids
    }
    uses = Counter(tensor.data_ptr() for tensor in (*slots.values(), *params))
    return {slot: tensor for slot, tensor in slots.items() if uses[tensor.data_ptr()] == 1}


def load_exactly(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """`load_state_dict` casts state to its parameter's dtype, which would set this rank apart."""
    groups, entries = optimizer.param_groups, optimizer.state
    optimizer.load_state_dict(state)
    # The script may hold on to a group or a tensor in it, to change the learning rate, and an
    # optimizer may share its groups and state with one inside it.
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        kept = {key: overwritten(group.get(key), value) for key, value in loaded.items()}
        group.clear()
        group.update(kept)
    optimizer.param_groups[:] = groups
    if (loaded_entries := optimizer.state) is not entries:
        entries.clear()
        entries.update(loaded_entries)
    # A class with its own way to load has already linked what it shares to the new objects.
    if loads_as_torch_does(optimizer):
        optimizer.param_groups, optimizer.state = groups, entries

    for group, saved in zip(groups, state.get("param_groups", ()), strict=False):
        for param, index in zip(group["params"], saved["params"], strict=True):
            if (sent := state.get("state", {}).get(index)) and param in optimizer.state:
                _uncast(optimizer.state[param], sent, param)


def loads_as_torch_does(optimizer: Any) -> bool:
    pipeline = getattr(optimizer, "_distopt", None)
    plain_class = pipeline.update.plain_class if pipeline else type(optimizer)
    return plain_class.load_state_dict is Optimizer.load_state_dict


def _uncast(kept: Any, sent: Any, param: Tensor) -> Any:
    """What was loaded, with the tensors in the types in which they were sent."""
    if isinstance(kept, dict) and isinstance(sent, dict):
        kept.update({key: _uncast(kept[key], sent[key], param) for key in kept if key in sent})
    elif type(kept) in (list, tuple) and type(sent) is type(kept) and len(kept) == len(sent):
        return type(kept)(map(_uncast, kept, sent, [param] * len(sent)))
    elif type(kept) is type(sent) is Tensor and not sent.is_sparse:
        if sent.shape == param.shape and sent.stride() != param.stride():
            # Fused optimizers assume that state is laid out like its parameter.
            return torch.empty_like(param, dtype=sent.dtype).copy_(sent)
        if kept.dtype != sent.dtype:
            return sent.to(kept.device)
    return kept


@contextlib.contextmanager
def undone_on_error(optimizer: Any) -> Iterator[None]:
    """A load replaces containers or what they hold, so their contents are all that must be kept."""
    optimizers = [optimizer, *inner_optimizers(optimizer)]
    groups = [(each.param_groups, list(each.param_groups)) for each in optimizers]
    states = [getattr(each, "state", {}) for each in optimizers]
    tables = [*map(vars, optimizers), *states, *(group for _, some in groups for group in some)]
    tables += [entry for state in states for entry in state.values() if isinstance(entry, dict)]
    contents = list(map(dict, tables))
    try:
        yield
    except BaseException:
        for table, kept in zip(tables, contents, strict=True):
            table.clear()
            table.update(kept)
        for own, some in groups:
            own[:] = some
        raise
