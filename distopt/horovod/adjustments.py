"""Finds what stands under a name in one of Horovod's modules, where distopt's meaning differs."""

import importlib
from typing import Any, Final

from distopt.horovod import ops
from distopt.horovod.modules import SOURCES

# Each has an `adjusted` like the one below, and loads no framework that its source does not.
_ADJUSTERS: Final = {
    "distopt.keras": "distopt.horovod.keras",
    "distopt.keras.callbacks": "distopt.horovod.callbacks",
    "distopt.tensorflow": "distopt.horovod.tensorflow",
    "distopt.torch": "distopt.horovod.torch",
}


def adjusted(original: Any, name: str, module: str) -> Any:
    """What Horovod's `module` has under `name`, where distopt has `original`."""
    if name in ops.NAMES:
        return ops.NAMES[name]
    if (adjuster := _ADJUSTERS.get(SOURCES[module])) is None:
        return original
    found = importlib.import_module(adjuster).adjusted(original, name, module)
    if found is not original:  # pickle looks for it by these
        found.__module__, found.__qualname__ = module, name
    return found
