"""Registers the backend "distopt" with torch.distributed.

Every `import torch` runs this, by an entry point. So it stands outside the package, and imports
that only once a script asks for the backend.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

NAME = "distopt"


def register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    dist.Backend.backend_list.append(NAME)
    # torch looks for MASTER_ADDR before it calls a backend, and mpirun sets none.
    wrappers = {
        "init_process_group": lambda plain, **given: _joining().init(plain, **given),
        "new_group": lambda plain, **given: plain(**given),
    }
    for name, call in wrappers.items():
        wrapped = _when_asked_for(getattr(dist, name), call, dist.Backend)
        vars(dist)[name] = vars(dist.distributed_c10d)[name] = wrapped


def _when_asked_for(plain: Callable[..., Any], call: Callable[..., Any], backends: Any) -> Any:
    @functools.wraps(plain)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(plain).bind(*args, **kwargs).arguments
        if NAME not in str(given.get("backend")).lower():
            return plain(*args, **kwargs)
        # Not sooner: once there is a plugin, torch gives "cpu:gloo" groups no default backend.
        backends.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
        return call(plain, **given)

    return wrapper


def _create(description: Any, options: Any) -> Any:
    return _joining().create(description)


def _joining() -> Any:
    return importlib.import_module("distopt.torch.backend.joining")
