"""Makes Horovod's modules on import, as views of distopt's."""

import functools
import importlib
import importlib.abc
import inspect
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from distopt.horovod.modules import REFUSALS, SOURCES, VERSION
from distopt.not_offered import stand_in

# Horovod's scripts broadcast by themselves, and may wrap or load on some ranks only.
_WITHOUT_BROADCAST = ("DistributedOptimizer", "PartialDistributedOptimizer", "load_model")


def is_horovod(name: str) -> bool:
    return name.partition(".")[0] == "horovod"


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Every module is a package with an empty path, so an installed Horovod is never searched."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name in SOURCES or _refusal_of(name):
            return ModuleSpec(name, self, origin="distopt", is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        if refusal := _refusal_of(module.__name__):
            _look_up_lazily(module, lambda name: stand_in(f"{module.__name__}.{name}", refusal))
        else:
            _make_view(module, importlib.import_module(SOURCES[module.__name__]))


def _refusal_of(name: str) -> str | None:
    return next((why for top, why in REFUSALS.items() if f"{name}.".startswith(f"{top}.")), None)


def _make_view(module: ModuleType, source: ModuleType) -> None:
    def look_up(name: str) -> Any:
        if (path := f"{module.__name__}.{name}") in SOURCES or path in REFUSALS:
            return importlib.import_module(path)
        if name in _WITHOUT_BROADCAST:
            return _without_broadcast(getattr(source, name), module.__name__)
        return getattr(source, name)

    public = getattr(source, "__all__", [name for name in dir(source) if name[0] != "_"])
    vars(module).update(
        __all__=list(public),
        __dir__=lambda: sorted({*vars(module), *public}),
        __doc__=source.__doc__,
        __file__=__file__,
        __version__=VERSION,
    )
    _look_up_lazily(module, look_up)


def _look_up_lazily(module: ModuleType, look_up: Callable[[str], Any]) -> None:
    """Some names load a framework, which the program may not use."""

    def get(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return vars(module).setdefault(name, look_up(name))

    vars(module)["__getattr__"] = get


def _without_broadcast(make: Callable[..., Any], module: str) -> Callable[..., Any]:
    @functools.wraps(make, updated=())
    def wrapper(*args: Any, broadcast: bool = False, **kwargs: Any) -> Any:
        return make(*args, broadcast=broadcast, **kwargs)

    signature = inspect.signature(functools.partial(make, broadcast=False))
    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    wrapper.__module__ = module
    return wrapper
