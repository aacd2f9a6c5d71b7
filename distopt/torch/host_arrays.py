"""Tensors as the arrays that the lossy methods work on, and their memory in a `state_dict()`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.base.errors import DistoptError
from distopt.torch.memory import as_real, is_plain
from distopt.torch.optimizer_tensors import note_writes
from distopt.training.active import Table
from distopt.training.memory import FORMAT, KEY, Arrays, Memory, check_saved


@contextlib.contextmanager
def as_arrays(tensors: Mapping[int, Tensor], keeps_float64: bool) -> Iterator[dict[int, Table]]:
    """Row-major float32 on the host, whose changes reach the tensors. It copies only if it must."""
    arrays, copied = {}, []
    for key, tensor in tensors.items():
        values = as_real(tensor.detach())
        dtype = values.dtype if keeps_float64 and values.dtype is torch.float64 else torch.float32
        if values.dtype is not dtype or not (is_plain(values) and values.is_contiguous()):
            copied.append((values, torch.empty(values.shape, dtype=dtype, device="cpu")))
            values = copied[-1][1].copy_(values)
        arrays[key] = values.numpy()
    yield arrays
    for values, copy in copied:
        values.copy_(copy)
    if tensors:
        note_writes(list(tensors.values()))


def save_memory(memory: Memory) -> dict[str, Any]:
    tensors = {name: torch.from_numpy(array) for name, array in memory.arrays.items()}
    return {KEY: {"format": FORMAT, "arrays": tensors}} if tensors else {}


def marked(state_dict: dict[str, Any]) -> dict[str, Any]:
    """A plain optimizer drops the memory and keeps its groups, so a mark there shows the loss."""
    if KEY not in state_dict or not (groups := state_dict.get("param_groups")):
        return state_dict
    return {**state_dict, "param_groups": [{**groups[0], KEY: True}, *groups[1:]]}


def unmarked(state_dict: dict[str, Any]) -> dict[str, Any]:
    if not (groups := state_dict.get("param_groups")) or KEY not in groups[0]:
        return state_dict
    first = {name: value for name, value in groups[0].items() if name != KEY}
    return {**state_dict, "param_groups": [first, *groups[1:]]}


def check_mark(optimizer: Optimizer, needs_memory: bool) -> None:
    """Of a plain optimizer that is being wrapped."""
    for group in optimizer.param_groups[:1]:
        if KEY in group and needs_memory:
            raise DistoptError(
                "This optimizer has loaded a state with residuals or DiLoCo's outer state, which "
                "a plain optimizer drops. Wrap it first, and then call load_state_dict()."
            )
        group.pop(KEY, None)


def saved_memory(state_dict: Mapping[str, Any]) -> Arrays:
    if (saved := state_dict.get(KEY)) is None:
        return {}
    version, given = FORMAT, None
    if isinstance(saved, Mapping):
        version, given = saved.get("format", FORMAT), saved.get("arrays")
    with contextlib.suppress(AttributeError, TypeError):  # which the check explains
        given = {name: each.numpy(force=True) for name, each in given.items()}  # type: ignore[union-attr]
    return check_saved(version, given)
