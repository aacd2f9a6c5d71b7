"""Where `horovod.torch` differs from `distopt.torch`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Final, NoReturn

import torch
from torch import Tensor

from distopt.collectives import calls
from distopt.collectives.asynchronous import Asynchronous
from distopt.horovod.gradients import RESCALED, Scale, rescaled
from distopt.horovod.ops import ReduceOp, takes_op, with_op_numbers
from distopt.horovod.signatures import without_broadcast
from distopt.torch.autograd import Differentiable
from distopt.torch.compiling import untraced
from distopt.torch.gradients.rule import Rule
from distopt.torch.tensors import TensorRequests, has_plain_values


def adjusted(original: Any, name: str, module: str) -> Any:
    if name == "DistributedOptimizer":
        return with_op_numbers(_with_attributes(without_broadcast(original)))
    if name in _REPLACED:
        return untraced(_REPLACED[name])
    if name not in RESCALED and not takes_op(original):
        return original
    function = inspect.unwrap(original)  # to pay for `untraced` once
    if name in RESCALED:
        function = rescaled(function, name, _scaling_gradient)
    return untraced(with_op_numbers(function) if takes_op(original) else function)


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scale: Scale) -> Tensor:
        ctx.scale = scale
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.scale(gradient), None


def _scaling_gradient(tensor: Any, scale: Scale) -> Any:
    if has_plain_values(tensor) and tensor.requires_grad:
        return _ScaledGradient.apply(tensor, scale)  # type: ignore[no-untyped-call]
    return tensor


class _Int32Counts(TensorRequests):
    def from_counts(self, counts: list[int]) -> Tensor:
        return torch.tensor(counts, dtype=torch.int32, device="cpu")


def synchronize(handle: int) -> Any:
    """Waits for an asynchronous collective, and returns its result. A spent handle gives None."""
    return None if calls.is_spent(handle) else calls.synchronize(handle)


_REPLACED: Final[dict[str, Callable[..., Any]]] = {
    "alltoall": Differentiable(_Int32Counts()).alltoall,
    "alltoall_async": Asynchronous(_Int32Counts()).alltoall_async,
    "synchronize": synchronize,
}

_ATTRIBUTES: Final[dict[str, Callable[[Rule], Any]]] = {
    "op": lambda rule: ReduceOp[rule.op.name],
    "process_set": lambda rule: rule.process_set,
    "gradient_predivide_factor": lambda rule: rule.predivide,
    "sparse_as_dense": lambda rule: rule.sparse_as_dense,
}


def _with_attributes(wrap: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wrap)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        optimizer = wrap(*args, **kwargs)
        free = tuple(name for name in _ATTRIBUTES if not hasattr(optimizer, name))
        optimizer.__class__ = _subclass_with(optimizer.__class__, free)
        return optimizer

    return wrapper


@functools.cache
def _subclass_with(base: type, names: tuple[str, ...]) -> type:
    return type(base.__name__, (base,), {name: _attribute(name) for name in names})


def _attribute(name: str) -> property:
    def refuse(optimizer: Any, value: Any) -> NoReturn:
        raise AttributeError(f"{name} cannot change any more; pass it to DistributedOptimizer.")

    return property(lambda optimizer: _ATTRIBUTES[name](optimizer._distopt.options.rule), refuse)
