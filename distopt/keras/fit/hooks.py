"""Every change that distopt makes to Keras's own classes.

They are made by `init()` in a job of several ranks, and else by the first wrap.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from distopt.base.errors import DistoptError
from distopt.keras import hdf5, saving
from distopt.keras.families.base import Distributed, Family
from distopt.keras.fit import entry, preprocessing, unwrapped, weighing, writers
from distopt.keras.frameworks import framework_named
from distopt.keras.frameworks.base import Framework
from distopt.keras.layers import synchronized
from distopt.keras.library import MODULES, backend_of
from distopt.keras.models import pipelines_of
from distopt.keras.wrapping import distribute_scaling, explain_missing_hook

# Takes the original function, and returns the one to put in its place.
Hook = Callable[[Any], Callable[..., Any]]

_HDF5 = "src.legacy.saving.legacy_h5_format"
_LOOKUP = "src.layers.preprocessing.index_lookup:IndexLookup"
_installed: set[str] = set()


def install(family: type[Family]) -> None:
    _install(family.library, family.framework)


def install_where_imported() -> None:
    """A Keras that cannot be distributed is left alone, until an optimizer of it is wrapped."""
    for library in MODULES:
        if library in sys.modules:
            with contextlib.suppress(DistoptError):
                _install(library, framework_named(backend_of(library)))


def _install(library: str, framework: Framework) -> None:
    """All or nothing, and once."""
    if library in _installed:
        return
    hooks = _hooks(library, framework)
    places = [_find(library, path) for path in hooks]
    for (owner, name), hook in zip(places, hooks.values(), strict=True):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(hook(original)))
    _installed.add(library)


def _hooks(library: str, framework: Framework) -> dict[str, Hook]:
    """By module within the library, and name within the module."""
    hooks: dict[str, Hook] = {
        "models:Model.compile": unwrapped.around_compile,
        "models:Model.fit": entry.around_fit,
        "models:Model.train_on_batch": entry.around_batch,
        "models:Model.train_step": functools.partial(weighing.around_step, framework),
        "losses:Loss.__call__": functools.partial(weighing.around_loss, framework),
        f"{_LOOKUP}.__init__": _after(preprocessing.note_lookup),
        "models:Model.save": writers.around_save,
        "models:Model.save_weights": writers.around_save,
        "models:Model.load_weights": saving.drop_windows,
        "src.saving.saving_lib:load_model": unwrapped.around_load,
        "src.saving.serialization_lib:get_build_and_compile_config": saving.extend_config,
    }
    if backend_of(library) == "tensorflow":
        hooks["layers:BatchNormalization._moments"] = synchronized.around_moments
    if library == "keras":
        if hasattr(importlib.import_module(library).Model, "_initialize_ddp"):
            hooks["models:Model._initialize_ddp"] = _without_ddp
        return hooks | {
            "optimizers:LossScaleOptimizer.__init__": _after(_include),
            "optimizers:LossScaleOptimizer.check_finite": _before(_refuse_local_verdict),
            "src.legacy.saving.saving_utils:model_metadata": saving.extend_metadata,
            f"{_HDF5}:save_optimizer_weights_to_hdf5_group": hdf5.save_plain_state,
        }
    return hooks | {
        "src.mixed_precision.loss_scale_optimizer:LossScaleOptimizer.__init__": _after(_include),
        "src.mixed_precision.loss_scale_optimizer:LossScaleOptimizerV3.__init__": _after(_include),
        "src.saving.legacy.saving_utils:model_metadata": saving.extend_metadata,
        "src.saving.legacy.hdf5_format:save_optimizer_weights_to_hdf5_group": hdf5.save_plain_state,
    }


def _find(library: str, path: str) -> tuple[Any, str]:
    """A method is replaced in the class that defines it, so that it does not look overridden."""
    module, _, member = path.partition(":")
    class_name, _, name = member.rpartition(".")
    try:
        owner: Any = importlib.import_module(f"{library}.{module}")
        if class_name:
            owner = next(kind for kind in getattr(owner, class_name).__mro__ if name in vars(kind))
        getattr(owner, name)
    except (ImportError, AttributeError, StopIteration):
        raise DistoptError(explain_missing_hook(library, member)) from None
    return owner, name


def _before(action: Callable[[Any], None]) -> Hook:
    def hook(original: Any) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            action(self)
            return original(self, *args, **kwargs)

        return method

    return hook


def _after(action: Callable[[Any], None]) -> Hook:
    def hook(original: Any) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            action(self)

        return method

    return hook


def _without_ddp(original: Any) -> Callable[[Any], None]:
    """Keras adds DDP if `torch.distributed` is set up, and that would exchange every pass too."""

    def initialize(self: Any) -> None:
        if pipelines_of(self):
            object.__setattr__(self, "ddp_model", None)
        else:
            original(self)

    return initialize


def _include(scaling: Any) -> None:
    """A `LossScaleOptimizer` that is made around a distributed optimizer, as by `compile()`."""
    if isinstance(scaling.inner_optimizer, Distributed):
        distribute_scaling(scaling)


def _refuse_local_verdict(scaling: Any) -> None:
    inner = scaling.inner_optimizer
    parts = [inner, *getattr(inner, "optimizers", ())]
    if not isinstance(scaling, Distributed) and any(isinstance(p, Distributed) for p in parts):
        raise DistoptError(
            "This LossScaleOptimizer would skip updates on its own rank only. Wrap the outermost "
            "optimizer, such as the MultiOptimizer, before you pass it to compile()."
        )
