"""distopt for Keras 3 and tf_keras. Importing it loads no framework."""

import importlib as _importlib
from typing import Any as _Any

from distopt import common as _common
from distopt.common import *  # noqa: F403

__all__ = []
__all__ += _common.__all__


def __getattr__(name: str) -> _Any:
    if name in ("callbacks", "layers"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
