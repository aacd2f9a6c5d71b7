"""Keeps `torch.compile` out of distopt's bookkeeping, and lets gradients leave its graphs early."""

import functools
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any, TypeVar, cast

import torch
from torch.nn.parallel import DistributedDataParallel

Function = TypeVar("Function", bound=Callable[..., Any])

_FIRST_BUCKET_BYTES = 1 << 20  # Dynamo's, which the others may not be below


def untraced(function: Function) -> Function:
    """`torch.compiler.disable`, but without importing the compiler, which takes a second."""
    if isinstance(function, MethodType):  # torch caches in an attribute, which a method refuses
        function = cast(Function, functools.wraps(function)(functools.partial(function)))
    return cast(Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def skip_frames_of(function: Callable[..., Any]) -> None:
    """Like `untraced` at no cost per call, but what the function calls may still be traced."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


def split_graphs(bucket_bytes: int) -> None:
    """A compiled graph gives up its gradients all at once, when its backward pass is over.

    Dynamo cuts a graph at the bounds of buckets while a DDP module is active, of which it reads
    only their size. `torch._dynamo.config.optimize_ddp = False` stops that.
    """
    active = SimpleNamespace(bucket_bytes_cap=max(bucket_bytes, _FIRST_BUCKET_BYTES))
    DistributedDataParallel._active_ddp_module = cast(Any, active)
