"""Gives every rank one rank's parameters or optimizer state."""

import io
import pickle
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt import _core
from distopt.collectives import arguments
from distopt.collectives.calls import require_same
from distopt.collectives.objects import broadcast_object
from distopt.errors import DistoptError
from distopt.torch.tensors import axis_order, check_tensor, export, readable, write_back
from distopt.world.process_sets import ProcessSet, global_process_set, group_of


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Tensor],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites tensors with those of `root_rank`: all of them or, on an error, none.

    `params` is `model.state_dict()`, which includes buffers, or `model.named_parameters()` or
    `model.parameters()`.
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
    group = group_of(process_set)
    root_rank = arguments.check_integer("root_rank", root_rank, 0, group.place.size - 1)
    for tensor, label in zip(tensors, labels, strict=True):
        check_tensor(tensor, repr(label))
    # First in whatever dense layout the tensors have, which needs no copies if ranks agree on it.
    for keep_layout in (True, False):
        sent = [readable(tensor, keep_layout) for tensor in tensors]
        request = _core.Request(arguments.BROADCAST, export(sent), None, name, root=root_rank)
        request.labels = list(map(arguments.check_name, labels))
        request.context, request.tentative = context, keep_layout
        group.engine.run(request)
        if not request.declined:
            break
    if group.place.rank != root_rank:
        write_back(tensors, sent)


def broadcast_optimizer_state(
    optimizer: Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the state and hyperparameters that the optimizer has on `root_rank`.

    The other ranks need no state beforehand. `model` is accepted for Horovod's sake, and not used.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}.")
    place = group_of(process_set).place
    root_rank = arguments.check_integer("root_rank", root_rank, 0, place.size - 1)
    _require_alike(optimizer, process_set)
    if place.size == 1:
        return
    tensors: list[Tensor] = []
    is_root = place.rank == root_rank
    outline = _outline(optimizer.state_dict(), tensors) if is_root else None
    outline = broadcast_object(outline, root_rank, "optimizer state", process_set)
    if isinstance(outline, DistoptError):
        raise outline
    state = None if is_root else _allocate(outline, tensors)
    labels = [f"state tensor {position}" for position in range(len(tensors))]
    broadcast_tensors(tensors, labels, root_rank, "optimizer state", process_set)
    if state is not None:
        _load_exactly(optimizer, state)


def _require_alike(optimizer: Optimizer, process_set: ProcessSet) -> None:
    """Raises on every rank unless the optimizer's state would fit on all."""
    groups = [
        [check_tensor(p, "A parameter").shape for p in group["params"]]
        for group in optimizer.param_groups
    ]
    summary = (
        f"{type(optimizer).__name__} with groups of {list(map(len, groups))} parameters "
        f"(checksum of their shapes: {zlib.crc32(repr(groups).encode()):08x})"
    )
    require_same("optimizer state", summary, process_set)


def _outline(state: dict[str, Any], tensors: list[Tensor]) -> bytes | DistoptError:
    """Pickles the state but for its dense tensors, which are added to `tensors`."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> Any:
            if type(obj) is not Tensor or obj.layout is not torch.strided or obj.is_quantized:
                return None
            tensors.append(obj)
            return tuple(obj.shape), axis_order(obj) or tuple(range(obj.dim())), obj.dtype

    file = io.BytesIO()
    try:
        Pickler(file).dump(state)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        return DistoptError(
            f"The optimizer's state_dict() cannot be pickled ({error}). Remove that entry, or wrap "
            "with broadcast=False and start all ranks from the same state."
        )
    return file.getvalue()


def _allocate(outline: bytes, tensors: list[Tensor]) -> dict[str, Any]:
    """Unpickles an outline with empty tensors, which are added to `tensors`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Tensor:
            shape, order, dtype = pid
            tensors.append(torch.empty_permuted(shape, order, dtype=dtype, device="cpu"))
            return tensors[-1]

    state: dict[str, Any] = Unpickler(io.BytesIO(outline)).load()
    return state


def _load_exactly(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """`load_state_dict` casts state to its parameter's dtype, which would set this rank apart."""
    groups = list(optimizer.param_groups)
    optimizer.load_state_dict(state)
    # The script may hold on to a group, to change its learning rate.
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        if loaded is not group:
            group.clear()
            group.update(loaded)
    optimizer.param_groups[:] = groups

    for group, saved in zip(groups, state["param_groups"], strict=True):
        for param, index in zip(group["params"], saved["params"], strict=True):
            for key, sent in state["state"].get(index, {}).items():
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
