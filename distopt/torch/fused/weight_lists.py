"""Pairs each master weight with its compute copy and its average."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from distopt.torch.memory import axis_order
from distopt.torch.tensors import check_tensor

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
LIST_NAMES = ("params", "compute_params", "swa_params")
MOMENTS = ("exp_avg", "exp_avg_sq")


class Weights(NamedTuple):
    """One parameter's three forms. `compute` may be `master`, or another view of its memory."""

    master: Tensor
    compute: Tensor
    average: Tensor | None

    def separate_copy(self) -> Tensor | None:
        """The compute copy, if it has memory of its own."""
        master, compute, _ = self
        if compute is master:
            return None
        if compute.dtype is not master.dtype or compute.data_ptr() != master.data_ptr():
            return compute
        # Empty tensors have no address to tell them apart.
        return None if master.numel() and _steps(compute) == _steps(master) else compute


def flatten(name: str, given: Any) -> list[Any]:
    """The entries of a list of tensors, of (name, tensor) pairs, or of parameter groups."""
    entries = []
    for entry in ordered(name, given):
        if not isinstance(entry, dict):
            entries.append(entry[1] if isinstance(entry, tuple) and len(entry) == 2 else entry)
        elif "params" in entry:
            entries += flatten(name, members(name, entry["params"]))
        else:
            raise ValueError(f"A group in {name} lacks the key 'params'.")
    return entries


def members(name: str, given: Any) -> list[Any]:
    """A group's entry as a list. As in torch, it may be a lone tensor."""
    return [given] if isinstance(given, Tensor) else ordered(name, given)


def ordered(name: str, given: Any) -> list[Any]:
    if not isinstance(given, Iterable) or isinstance(given, Tensor | set | str | Mapping):
        raise TypeError(
            f"{name} must be tensors in a fixed order, such as a list or model.parameters(), "
            f"not {type(given).__name__}."
        )
    return list(given)


def pair_up(masters: list[Any], compute_params: Any, swa_params: Any) -> list[Weights]:
    computes = masters if compute_params is None else flatten("compute_params", compute_params)
    averages = [None] * len(masters) if swa_params is None else flatten("swa_params", swa_params)
    for name, tensors in zip(LIST_NAMES[1:], (computes, averages), strict=True):
        if len(tensors) != len(masters):
            index = min(len(tensors), len(masters))
            longer, extra = ("params", masters) if index == len(tensors) else (name, tensors)
            shape = tuple(getattr(extra[index], "shape", ()))
            raise ValueError(
                f"params has {len(masters)} tensors but {name} has {len(tensors)}, so "
                f"{longer}[{index}], of shape {shape}, has no partner. List the same parameters "
                "in the same order."
            )
    return list(map(Weights, masters, computes, averages))


def pair_buffers(model: Any, swa_model: Any) -> tuple[list[Tensor], list[Tensor]]:
    """As they are now: a move to another device replaces a module's buffers."""
    if model is None and swa_model is None:
        return [], []
    if not (isinstance(model, Module) and isinstance(swa_model, Module)):
        raise TypeError(
            f"model and swa_model must both be modules, not {type(model).__name__} and "
            f"{type(swa_model).__name__}."
        )
    sources, copies = saved_buffers(model), saved_buffers(swa_model)
    shapes = [[tuple(each.shape) for each in buffers] for buffers in (sources, copies)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"model has buffers of the shapes {shapes[0]!s:.200}, but swa_model has "
            f"{shapes[1]!s:.200}. Make the one a copy of the other."
        )
    return sources, copies


def saved_buffers(model: Module | None) -> list[Tensor]:
    """The others are mostly caches, which each model grows for itself."""
    return [
        buffer
        for module in (() if model is None else model.modules())
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]


def check_weights(all_weights: Sequence[Weights]) -> None:
    """Refuses tensors that do not fit together, by their place in the flattened lists."""
    extents: list[tuple[str, int, int, str]] = []
    for index, weights in enumerate(all_weights):
        labels = [f"{name}[{index}]" for name in LIST_NAMES]
        for label, tensor in zip(labels, weights, strict=True):
            if tensor is not None or label != labels[2]:
                _check_fits(label, tensor, labels[0], weights.master)
        written = (weights.master, weights.separate_copy(), weights.average)
        extents += [
            _extent(label, tensor)
            for label, tensor in zip(labels, written, strict=True)
            if tensor is not None and tensor.numel()
        ]
    extents.sort(key=lambda extent: extent[:2])
    for (device, _, end, first), (other, start, _, second) in itertools.pairwise(extents):
        if device == other and start < end:
            raise ValueError(
                f"{first} and {second} share memory. List each parameter once, and make copies "
                "with detach().clone()."
            )


def check_step(index: int, weights: Weights, state: Mapping[str, Any]) -> None:
    """Refuses one parameter's tensors, its gradient and moments included, unless they fit."""
    master, own = weights.master, f"params[{index}]"
    moments = {f"The {name} of {own}": state[name] for name in MOMENTS if name in state}
    tensors = {f"{name}[{index}]": tensor for name, tensor in zip(LIST_NAMES, weights, strict=True)}
    tensors[f"The gradient of compute_params[{index}]"] = weights.compute.grad
    for label, tensor in (tensors | moments).items():
        if tensor is not None:
            _check_fits(label, tensor, own, master)
    for label, moment in moments.items():
        if moment.dtype != master.dtype:
            raise TypeError(
                f"{label} is {moment.dtype}, but the parameter has become {master.dtype}. Convert "
                "the state too, with optimizer.load_state_dict(optimizer.state_dict())."
            )


def match(params: Sequence[Tensor], all_weights: Sequence[Weights]) -> list[Weights]:
    """The weights for each of another optimizer's parameters: by identity, or else by position."""
    if len(params) != len(all_weights):
        raise ValueError(
            f"adam_optimizer has {len(params)} parameters, but fp32_params has {len(all_weights)}."
        )
    places = {id(tensor): i for i, weights in enumerate(all_weights) for tensor in weights[:2]}
    order = [places.get(id(param), i) for i, param in enumerate(params)]
    if len(set(order)) != len(order):
        raise ValueError("List fp32_params in the order of adam_optimizer's parameters.")
    for i, (param, place) in enumerate(zip(params, order, strict=True)):
        master = all_weights[place].master
        check_shape(f"fp32_params[{place}]", master, f"adam_optimizer's parameter {i}", param)
    return [all_weights[place] for place in order]


def check_shape(label: str, tensor: Tensor, other_label: str, other: Tensor) -> None:
    if tensor.shape != other.shape:
        raise ValueError(
            f"{label} has shape {tuple(tensor.shape)}, but {other_label} has shape "
            f"{tuple(other.shape)}. List the same parameters in the same order."
        )


def _check_fits(label: str, tensor: Any, master_label: str, master: Tensor) -> None:
    check_tensor(tensor, label)
    if tensor.dtype not in DTYPES:
        raise TypeError(
            f"{label} is {tensor.dtype}, but must be float16, bfloat16, float32 or float64."
        )
    check_shape(label, tensor, master_label, master)
    if tensor.device != master.device:
        raise ValueError(
            f"{label} is on {tensor.device}, but {master_label} is on {master.device}. Move "
            "them to one device before you create the optimizer."
        )


def _steps(tensor: Tensor) -> list[int]:
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=False) if size > 1]


def _extent(label: str, tensor: Tensor) -> tuple[str, int, int, str]:
    """The memory that is surely the tensor's own: if it has gaps, only its first element."""
    if 0 in _steps(tensor) or tensor.is_neg():
        raise ValueError(
            f"{label} is an expanded or negated view, so it cannot be written; clone it."
        )
    size = tensor.element_size() if axis_order(tensor) is None else tensor.nbytes
    return str(tensor.device), tensor.data_ptr(), tensor.data_ptr() + size, label
