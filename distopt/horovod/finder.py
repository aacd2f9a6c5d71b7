"""Makes Horovod's modules on import, as views of distopt's."""

import importlib
import importlib.abc
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from distopt.base.not_offered import placeholder
from distopt.horovod.adjustments import adjusted
from distopt.horovod.modules import REFUSALS, SOURCES, VERSION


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
            _look_up_lazily(module, lambda name: placeholder(f"{module.__name__}.{name}", refusal))
        else:
            _make_view(module, importlib.import_module(SOURCES[module.__name__]))


def _refusal_of(name: str) -> str | None:
    return next((why for top, why in REFUSALS.items() if f"{name}.".startswith(f"{top}.")), None)


def _make_view(module: ModuleType, source: ModuleType) -> None:
    def look_up(name: str) -> Any:
        if (path := f"{module.__name__}.{name}") in SOURCES or path in REFUSALS:
            return importlib.import_module(path)
        return adjusted(getattr(source, name), name, module.__name__)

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
