"""Every change that distopt makes to Keras's own classes, once an optimizer is wrapped.

None of them does anything for a model or a `LossScaleOptimizer` without a distributed optimizer.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from distopt.errors import DistoptError
from distopt.keras import hdf5, saving
from distopt.keras.families.base import Distributed, Family
from distopt.keras.fit import agreement, weighing
from distopt.keras.frameworks.base import Framework
from distopt.keras.models import pipelines_of
from distopt.keras.wrapping import distribute_scaling, explain_missing_hook

# Takes the original function, and returns the one to put in its place.
Hook = Callable[[Any], Callable[..., Any]]

_HDF5 = "src.legacy.saving.legacy_h5_format"
_installed: set[str] = set()


def install(family: type[Family]) -> None:
    """All or nothing, and once."""
    library = family.library
    if library in _installed:
        return
    hooks = _hooks(library, family.framework)
    places = [_find(library, path) for path in hooks]
    for (owner, name), hook in zip(places, hooks.values(), strict=True):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(hook(original)))
    _installed.add(library)


def _hooks(library: str, framework: Framework) -> dict[str, Hook]:
    """By module within the library, and name within the module."""
    hooks: dict[str, Hook] = {
        "callbacks:CallbackList.on_train_begin": _after(agreement.begin_fit),
        "callbacks:CallbackList.on_epoch_begin": _after(agreement.begin_epoch),
        "callbacks:CallbackList.on_train_batch_end": _after(agreement.end_batch),
        "callbacks:CallbackList.on_epoch_end": _after(agreement.end_epoch),
        "callbacks:CallbackList.on_train_end": _after(agreement.end_fit),
        "models:Model.fit": functools.partial(agreement.around, "fit"),
        "models:Model.train_on_batch": functools.partial(agreement.around, "train_on_batch"),
        "models:Model.make_train_function": _before(agreement.begin_batch),
        "models:Model.train_step": functools.partial(weighing.around_step, framework),
        "models:Model.compute_loss": functools.partial(weighing.around_loss, framework),
        "src.saving.serialization_lib:get_build_and_compile_config": saving.extend_config,
    }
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
        "models:Model._maybe_load_initial_counters_from_ckpt": agreement.around_resuming,
        "src.mixed_precision.loss_scale_optimizer:LossScaleOptimizer.__init__": _after(_include),
        "src.mixed_precision.loss_scale_optimizer:LossScaleOptimizerV3.__init__": _after(_include),
        "src.saving.legacy.saving_utils:model_metadata": saving.extend_metadata,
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
