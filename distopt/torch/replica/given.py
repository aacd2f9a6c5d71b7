"""The model, or the named parameters, that a script gives with its optimizer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from distopt.torch.optimizer_tensors import with_compute_params
from distopt.torch.replica.modules import uncompiled

Model = nn.Module | list[tuple[str, Tensor]] | None


def check_model(given: Any) -> Model:
    if given is None or isinstance(given, nn.Module):
        return given
    pairs: list[Any] = list(given) if isinstance(given, Iterable) else [None]
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must be the model, or yield (name, parameter) pairs as "
            "model.named_parameters() does."
        )
    if repeated := [name for name, uses in Counter(name for name, _ in pairs).items() if uses > 1]:
        raise ValueError(
            f"named_parameters has the name {repeated[0]!r} more than once. Give each model's "
            "names a prefix, as in model.named_parameters(prefix='encoder')."
        )
    return [(str(name), param) for name, param in pairs]


def check_names(model: Model, optimizer: Optimizer) -> dict[int, str]:
    """The names of the optimizer's parameters and of their compute copies, by `id`."""
    names = {
        id(param): name
        for group in optimizer.param_groups
        for name, param in zip(group.get("param_names", ()), group["params"], strict=False)
    }
    if model is not None:
        named = uncompiled(model).named_parameters() if isinstance(model, nn.Module) else model
        names = {id(param): name for name, param in named}
    pairs = with_compute_params(optimizer)
    for position, (param, compute) in enumerate(pairs):
        name = names.get(id(compute), names.get(id(param)))
        if name is not None:
            names[id(compute)] = names[id(param)] = name
        elif isinstance(model, list):
            raise ValueError(
                f"named_parameters lacks the optimizer's parameter {position}, of shape "
                f"{tuple(param.size())}. Name all of them, or pass the model instead."
            )
    return names
