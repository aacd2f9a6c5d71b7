"""Makes `distopt.tensorflow.keras` and its submodules other names for those of `distopt.keras`."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_ALIAS, _REAL = __name__, "distopt.keras"


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Without this, Python would run each submodule a second time under its other name."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name.startswith(f"{_ALIAS}.") else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sys.modules[name] = importlib.import_module(_REAL + name.removeprefix(_ALIAS))


sys.meta_path.insert(0, _Aliases())
sys.modules[_ALIAS] = importlib.import_module(_REAL)
