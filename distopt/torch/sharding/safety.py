"""Which optimizers give the same result when each rank updates only some of the tensors."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS

from distopt import _core
from distopt.torch.fused import FusedAdamSWA
from distopt.torch.optimizer_tensors import (
    compute_params_of,
    inner_optimizers,
    params_of,
    weights_of,
)
from distopt.torch.sharding.owners import holding_only
from distopt.torch.update import is_step_patched, step_without_hooks

_TRIAL_STEPS = 6
_TRIAL_LENGTH = 8  # of each axis of a copy


def check_shardable(optimizer: Any, is_vouched: bool) -> None:
    name = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if isinstance(optimizer, LBFGS) or (closure and closure.default is closure.empty):
        raise ValueError(
            f"{name} works on all parameters at once, so it cannot be sharded. Wrap it with "
            "shard=False."
        )
    if inner := inner_optimizers(optimizer):
        raise ValueError(
            f"{name} keeps a part of its state in an inner {type(inner[0]).__name__}, so it cannot "
            "be sharded. Wrap it with shard=False."
        )
    if not is_vouched and (doubt := _doubt_about(optimizer)):
        raise ValueError(
            f"{name} is not safe to shard: {doubt}. Wrap it with shard=False. If you know that it "
            "updates each tensor by itself, and only in step(), pass shard='by_tensor'."
        )


def _doubt_about(optimizer: Any) -> str | None:
    kind = type(optimizer)
    if is_step_patched(optimizer):
        return "its step was replaced"
    if _is_known(kind):
        return None
    known = {name for base in kind.__mro__ if _is_known(base) for name in dir(base)}
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if name not in known and not name.startswith("_") and _needs_no_arguments(kind, name):
            return f"its method {method.__name__}() may change weights or state outside step()"
    try:
        with torch.random.fork_rng(devices=[]):
            return None if _passes_trial(optimizer) else "its update of a tensor depends on others"
    except Exception as error:
        return f"a trial on small tensors raised {error!r}"


def _is_known(kind: type) -> bool:
    return kind.__module__.startswith("torch.optim.") or kind is FusedAdamSWA


def _needs_no_arguments(kind: type, name: str) -> bool:
    """As `train`, `eval` and `first_step` do, which scripts call. Helpers take arguments."""
    if isinstance(inspect.getattr_static(kind, name), staticmethod):
        return False
    try:
        inspect.signature(getattr(kind, name)).bind(None)
    except TypeError:
        return False
    return True


def _passes_trial(optimizer: Any) -> bool:
    """Steps small copies: one on all tensors, and two on half of them each, as two ranks would."""
    whole, *halves = copies = [_small_copy(optimizer) for _ in range(3)]
    before = _core.fingerprint(params_of(whole))
    random = torch.Generator().manual_seed(0)
    for step in range(_TRIAL_STEPS):
        for position, alike in enumerate(zip(*map(compute_params_of, copies), strict=True)):
            # Large at times, so that a clip sets in, and with a mean, so that step sizes grow.
            gradient = (1 + torch.randn(alike[0].shape, generator=random)) * 10.0 ** (step % 3)
            for compute in alike:
                compute.grad = gradient.to(compute, copy=True)
            # A rank's gradient for a tensor that it does not own is not the mean.
            alike[2 - position % 2].grad = (-3 * gradient).to(alike[0])
        step_without_hooks(whole, whole.step)
        for parity, half in enumerate(halves):
            own = params_of(half)[parity::2]
            with holding_only(half, set(map(id, own))):
                step_without_hooks(half, half.step)
            wanted = params_of(whole)[parity::2]
            if _core.fingerprint([own, _common(half)]) != _core.fingerprint(
                [wanted, _common(whole)]
            ):
                return False
            for param, result in zip(params_of(half), params_of(whole), strict=True):
                param.detach().copy_(result)
    if _core.fingerprint(params_of(whole)) == before:
        raise ValueError("no weight has moved")
    return True


def _small_copy(optimizer: Any) -> Any:
    """On the CPU, with a corner of each weight, and of the state that is shaped like it."""
    small: dict[int, Any] = {id(weight): _corner(weight) for weight in weights_of(optimizer)}
    for param in params_of(optimizer):
        entry = optimizer.state.get(param, {})
        tensors = [each for each in entry.values() if isinstance(each, Tensor) and each.dim()]
        if all(tensor.shape == param.shape for tensor in tensors):
            small.update((id(tensor), _corner(tensor)) for tensor in tensors)
        else:
            small[id(entry)] = {}
    clone = small[id(optimizer)] = object.__new__(type(optimizer))
    attributes = {
        name: value
        for name, value in vars(optimizer).items()
        if name != "step" and not name.endswith("_hooks")
    }
    vars(clone).update(copy.deepcopy(attributes, small))
    for group in clone.param_groups:
        if "initial_lr" in group:  # a warm-up begins at a rate that would hide everything
            group["lr"] = group["initial_lr"]
    return clone


def _corner(tensor: Tensor) -> Tensor:
    values = tensor.detach()[(slice(_TRIAL_LENGTH),) * tensor.dim()].to("cpu", copy=True)
    is_weight = tensor.requires_grad or isinstance(tensor, nn.Parameter)
    return nn.Parameter(values, values.is_floating_point()) if is_weight else values


def _common(optimizer: Any) -> int:
    """What it keeps for all tensors together. Each rank would save its own."""
    return _core.fingerprint(vars(optimizer), ignored=frozenset({"params"}))
