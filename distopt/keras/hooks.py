"""Every change that distopt makes to Keras's own classes.

Training enters by `fit/entry.py`, and goes on through one callback and the optimizer's subclass.
The other hooks serve what a script does outside `fit`, where Keras calls neither of those. They are
made by `init()` in a job of several ranks, and else by the first wrap.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from distopt.base.errors import DistoptError
from distopt.keras import hdf5, saving
from distopt.keras.batch_norm import synchronized
from distopt.keras.families.base import Distributed
from distopt.keras.families.conversion import convert_scaling, explain_missing_hook
from distopt.keras.fit import entry, preprocessing, unwrapped, weighing
from distopt.keras.frameworks import framework_named
from distopt.keras.frameworks.base import Framework
from distopt.keras.models import pipelines_of
from distopt.traced.keras_library import MODULES, backend_of

# Takes the original function, and returns the one to put in its place.
Hook = Callable[[Any], Callable[..., Any]]

_LOOKUP = "src.layers.preprocessing.index_lookup:IndexLookup"
_installed: set[str] = set()


def install_where_imported() -> None:
    """A Keras that cannot be distributed is left alone, until an optimizer of it is wrapped."""
    for library in MODULES:
        if library in sys.modules:
            with contextlib.suppress(DistoptError):
                install(library)


def install(library: str) -> None:
    """All or nothing, and once."""
    if library in _installed:
        return
    hooks = _hooks(library, framework_named(backend_of(library)))
    places = [_find(library, path) for path in hooks]
    for (owner, name), hook in zip(places, hooks.values(), strict=True):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(hook(original)))
    _installed.add(library)


def _hooks(library: str, framework: Framework) -> dict[str, Hook]:
    """By module within the library, and name within the module."""
    is_keras3 = library == "keras"
    legacy = "src.legacy.saving" if is_keras3 else "src.saving.legacy"
    hdf5_format = f"{legacy}.{'legacy_h5_format' if is_keras3 else 'hdf5_format'}"
    hooks: dict[str, Hook] = {
        "models:Model.fit": entry.around_fit,
        "models:Model.train_on_batch": entry.around_batch,
        # A script's own step may call Keras's.
        "models:Model.train_step": functools.partial(weighing.around_step, framework),
        "losses:Loss.__call__": functools.partial(weighing.around_loss, framework),
        # What `fit` needs to know of the time before it.
        "models:Model.compile": unwrapped.around_compile,
        "src.saving.saving_lib:load_model": unwrapped.around_load,
        f"{_LOOKUP}.__init__": _after(preprocessing.note_lookup),
        # Files.
        "models:Model.save": saving.around_save,
        "models:Model.save_weights": saving.around_save,
        "models:Model.load_weights": saving.drop_windows,
        "src.saving.serialization_lib:get_build_and_compile_config": saving.extend_config,
        f"{legacy}.saving_utils:model_metadata": saving.extend_metadata,
        f"{hdf5_format}:save_optimizer_weights_to_hdf5_group": hdf5.save_plain_state,
    }
    # Where Keras would decide on one rank alone, or distribute by itself.
    for name in ["LossScaleOptimizer"] + ["LossScaleOptimizerV3"] * (not is_keras3):
        module = "optimizers" if is_keras3 else "src.mixed_precision.loss_scale_optimizer"
        hooks[f"{module}:{name}.__init__"] = _after(_include)
    if backend_of(library) == "tensorflow":
        hooks["layers:BatchNormalization._moments"] = synchronized.around_moments
    if hasattr(importlib.import_module(library).Model, "_initialize_ddp"):
        hooks["models:Model._initialize_ddp"] = _without_ddp
    return hooks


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
    inner = scaling.inner_optimizer
    if isinstance(inner, Distributed):
        convert_scaling(scaling)
    elif any(isinstance(part, Distributed) for part in getattr(inner, "optimizers", ())):
        raise DistoptError(
            "This LossScaleOptimizer would skip updates on its own rank only. Wrap the outermost "
            "optimizer, such as the MultiOptimizer, before you pass it to compile()."
        )
