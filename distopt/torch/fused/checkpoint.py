"""The saved form of `FusedAdamSWA`: torch.optim.Adam's, with one more entry for the weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.torch.fused.settings import AdamMathType, check_scalar, settings_of
from distopt.torch.fused.weight_lists import LIST_NAMES, MOMENTS, Weights, check_shape
from distopt.torch.tensors import check_tensor

KEY = "fused_adam_swa"
VERSION = 1
_BUFFERS = "swa_buffers"  # an entry only where the averaged model has some
# These choose how torch's optimizers run, and mean nothing here.
_TORCH_ONLY = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}
_TORCH_ONLY |= {"amsgrad", "maximize"}


def add_weights(
    saved: dict[str, Any], all_weights: Sequence[Weights], swa_buffers: Sequence[Tensor]
) -> None:
    """Leaves only plain numbers and tensors, so that `torch.load` needs no trust."""
    for group in saved["param_groups"]:
        group["adam_math_mode"] = int(group["adam_math_mode"])
    saved[KEY] = {"version": VERSION} | {
        name: [None if (t := each[column]) is None else t.detach() for each in all_weights]
        for column, name in enumerate(LIST_NAMES)
    }
    if swa_buffers:
        saved[KEY][_BUFFERS] = [each.detach() for each in swa_buffers]


def check_version(version: Any) -> None:
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"The saved FusedAdamSWA has format version {version!r}, but this distopt reads "
            f"version {VERSION}. Load it with the distopt that saved it, or a newer one."
        )


def prepare(
    saved: Mapping[str, Any], groups: list[dict[str, Any]], all_weights: Sequence[Weights]
) -> dict[str, Any]:
    """Checks all of a state dict, and returns it with state that is the optimizer's own."""
    if KEY in saved:
        check_version(saved[KEY].get("version") if isinstance(saved[KEY], Mapping) else None)
    try:
        sizes, own_sizes = (
            [len(g["params"]) for g in gs] for gs in (saved["param_groups"], groups)
        )
        if sizes != own_sizes:
            raise ValueError(
                f"The saved optimizer has groups of {sizes} parameters, but this one has "
                f"{own_sizes}. Create it with the same groups."
            )
        if KEY in saved:
            _check_weights(saved[KEY], all_weights)
        new_groups = [
            dict(group) if KEY in saved else _adopt_torch_group(group, own)
            for group, own in zip(saved["param_groups"], groups, strict=True)
        ]
        for group in new_groups:
            group["adam_math_mode"] = settings_of(group).mode
        keys = [key for group in new_groups for key in group["params"]]
        state = {
            key: _own_state(saved["state"][key], index, weights.master)
            for index, (key, weights) in enumerate(zip(keys, all_weights, strict=True))
            if saved["state"].get(key)
        }
    except KeyError as missing:
        raise ValueError(
            f"The state dict lacks {missing}. Pass the whole state_dict() of a FusedAdamSWA, or "
            "of torch's Adam or AdamW."
        ) from None
    return {**saved, "state": state, "param_groups": new_groups}


def check_buffers(saved: Mapping[str, Any], swa_buffers: Sequence[Tensor]) -> None:
    if swa_buffers and _BUFFERS in saved.get(KEY, ()):
        shapes = [check_tensor(each, "A saved buffer").shape for each in saved[KEY][_BUFFERS]]
        if shapes != [each.shape for each in swa_buffers]:
            raise ValueError(
                "The saved buffers do not have the shapes of swa_model's. Create it as it was."
            )


@torch.no_grad()
def restore_weights(
    saved: Mapping[str, Any], all_weights: Sequence[Weights], swa_buffers: Sequence[Tensor]
) -> None:
    if KEY not in saved:
        return
    for buffer, values in zip(swa_buffers, saved[KEY].get(_BUFFERS, ()), strict=False):
        buffer.copy_(values)
    columns = (saved[KEY][name] for name in LIST_NAMES)
    for weights, master, compute, average in zip(all_weights, *columns, strict=True):
        weights.master.copy_(master)
        if (copy := weights.separate_copy()) is not None:
            copy.copy_(compute if compute.dtype == copy.dtype else weights.master)
        if weights.average is not None:
            weights.average.copy_(average)


def _check_weights(saved: Mapping[str, Any], all_weights: Sequence[Weights]) -> None:
    for column, name in enumerate(LIST_NAMES):
        if len(saved[name]) != len(all_weights):
            raise ValueError(
                f"The saved {name} has {len(saved[name])} tensors, not {len(all_weights)}."
            )
        for index, (tensor, weights) in enumerate(zip(saved[name], all_weights, strict=True)):
            if (tensor is None) != (weights[column] is None):
                holder = "this optimizer" if tensor is None else "the saved optimizer"
                raise ValueError(
                    f"Only {holder} has {name}[{index}]. Create both with the same lists."
                )
            if tensor is not None:
                _check_saved(f"{name}[{index}]", tensor, weights.master)


def _check_saved(label: str, tensor: Any, master: Tensor) -> Tensor:
    checked = check_tensor(tensor, f"The saved {label}")
    check_shape(f"The saved {label}", checked, "the parameter", master)
    if not checked.is_floating_point():
        raise TypeError(f"The saved {label} is {checked.dtype}, not a floating-point type.")
    return checked


def _adopt_torch_group(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """torch's optimizers have no average, so it starts afresh."""
    if "amsgrad" not in saved:  # which only Adam and AdamW have
        raise KeyError(KEY)
    mode = own["adam_math_mode"]
    if saved.get("decoupled_weight_decay"):
        mode = AdamMathType.ApexAdamW
    elif "decoupled_weight_decay" in saved and mode == AdamMathType.ApexAdamW:
        mode = AdamMathType.PyTorchAdam
    group = {**saved, "adam_math_mode": mode, "swa_decay_rate": own["swa_decay_rate"]}
    group |= {"bias_correction": True, "n_averaged": 0}
    settings_of(group)
    return {key: value for key, value in group.items() if key not in _TORCH_ONLY}


def _own_state(saved: Mapping[str, Any], index: int, master: Tensor) -> dict[str, Any]:
    step = float(check_scalar(f"The saved step of params[{index}]", saved["step"]))
    if not (step >= 0 and step.is_integer()):
        raise ValueError(f"The saved step of params[{index}] is {step}, which is not a count.")
    state: dict[str, Any] = {"step": int(step)}
    for name in MOMENTS:
        moment = _check_saved(f"{name} of params[{index}]", saved[name], master)
        state[name] = torch.empty_like(master).copy_(moment.detach())
    return state
