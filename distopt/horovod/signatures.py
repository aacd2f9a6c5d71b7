"""Gives distopt's functions Horovod's defaults and order of parameters."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def without_broadcast(make: Callable[..., Any]) -> Callable[..., Any]:
    """Horovod's scripts broadcast by themselves, and may wrap or load on some ranks only."""

    @functools.wraps(make, updated=())
    def wrapper(*args: Any, broadcast: bool = False, **kwargs: Any) -> Any:
        return make(*args, broadcast=broadcast, **kwargs)

    signature = inspect.signature(functools.partial(make, broadcast=False))
    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    return wrapper


def keyword_only(function: Callable[..., Any], *names: str) -> Callable[..., Any]:
    """Takes parameters that Horovod lacks out of the order, so that those after them move up."""
    original = inspect.signature(function)
    parameters = [
        each.replace(kind=each.KEYWORD_ONLY) if each.name in names else each
        for each in original.parameters.values()
    ]
    signature = original.replace(parameters=sorted(parameters, key=lambda each: each.kind))

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(**signature.bind(*args, **kwargs).arguments)

    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    return wrapper
