"""Keeps `torch.compile` out of distopt's bookkeeping."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """`torch.compiler.disable`, but without importing the compiler, which takes a second."""
    if isinstance(function, MethodType):  # torch caches in an attribute, which a method refuses
        function = cast(Function, functools.wraps(function)(functools.partial(function)))
    return cast(Function, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def skip_frames_of(function: Callable[..., Any]) -> None:
    """Like `untraced` at no cost per call, but what the function calls may still be traced."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
