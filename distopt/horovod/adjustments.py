"""The functions that behave differently under Horovod's names than under distopt's."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

_OPTIMIZER_MAKERS = ("DistributedOptimizer", "PartialDistributedOptimizer", "load_model")
_KERAS_COLLECTIVES = ("allreduce", "allgather", "broadcast", "reducescatter")


def adjusted(original: Any, name: str, module: str) -> Any:
    """What Horovod's `module` has under `name`, where distopt has `original`."""
    if name in _OPTIMIZER_MAKERS:
        wrapper = _without_broadcast(original)
    elif name in _KERAS_COLLECTIVES and module.endswith(".keras"):
        wrapper = _on_tensors(original)
    else:
        return original
    wrapper.__module__ = module  # where pickle looks for it
    return wrapper


def _without_broadcast(make: Callable[..., Any]) -> Callable[..., Any]:
    """Horovod's scripts broadcast by themselves, and may wrap or load on some ranks only."""

    @functools.wraps(make, updated=())
    def wrapper(*args: Any, broadcast: bool = False, **kwargs: Any) -> Any:
        return make(*args, broadcast=broadcast, **kwargs)

    signature = inspect.signature(functools.partial(make, broadcast=False))
    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    return wrapper


def _on_tensors(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Horovod's scripts call `.numpy()` on the result, or mix it with float32 tensors."""

    @functools.wraps(collective)
    def wrapper(value: Any, *args: Any, **kwargs: Any) -> Any:
        tf, keras = sys.modules.get("tensorflow"), sys.modules.get("keras")
        if tf is None or (keras and keras.backend.backend() != "tensorflow"):
            return collective(value, *args, **kwargs)
        return tf.convert_to_tensor(collective(tf.convert_to_tensor(value), *args, **kwargs))

    return wrapper
