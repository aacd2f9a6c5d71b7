"""The families of optimizers. An optimizer's own class tells its family."""

import importlib
from typing import Any

from distopt.keras.families.base import Family
from distopt.keras.library import MODULES, library_of


def family_of(optimizer: Any) -> type[Family]:
    if library := library_of(optimizer):
        module = importlib.import_module(f"{__name__}.{MODULES[library]}")
        family: type[Family] | None = module.family_of(optimizer)
        if family:
            return family
    kind = type(optimizer)
    hint = "Create it first, as in keras.optimizers.Adam()"
    if kind.__module__.startswith("torch."):
        hint = "For PyTorch's own, use distopt.torch.DistributedOptimizer"
    elif not isinstance(optimizer, str | dict | type):
        hint = "Use a subclass of keras.optimizers.Optimizer"
    raise TypeError(
        f"optimizer must be an optimizer of Keras 3 or tf_keras, not {kind.__module__}."
        f"{kind.__qualname__}. {hint}."
    )
