"""Turns a plain optimizer into a distributed one, in place."""

import importlib
import inspect
import weakref
from collections.abc import Sequence
from typing import Any

from distopt.base.attributes import Reading
from distopt.base.errors import DistoptError
from distopt.collectives.arguments import Adasum
from distopt.keras.families.base import Distributed
from distopt.keras.settings import Settings
from distopt.keras.update.family import Family
from distopt.keras.update.pipeline import Pipeline
from distopt.traced.arguments import Local
from distopt.traced.keras_library import MODULES, library_of


def family_of(optimizer: Any) -> type[Family]:
    if library := library_of(optimizer):
        module = importlib.import_module(f"distopt.keras.families.{MODULES[library]}")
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


def convert(
    optimizer: Any, settings: Settings, attached: Sequence[Any] = (), local: Local | None = None
) -> Any:
    """Changes nothing if it refuses."""
    kind = family_of(optimizer)
    is_scaling = isinstance(optimizer, kind.scaling_class)
    family = kind(optimizer.inner_optimizer if is_scaling else optimizer)
    _check(family, optimizer, settings)
    pipeline = Pipeline(family, settings, attached, local or Local([], [], []))
    _subclass(family.optimizer, kind.mixin, pipeline)
    pipeline.adopt(family.known_variables())
    if is_scaling:
        convert_scaling(optimizer)
    return optimizer


def convert_scaling(scaling: Any) -> None:
    """A `LossScaleOptimizer` must not decide on an overflow alone, before the exchange."""
    if not isinstance(scaling, Distributed):
        pipeline = scaling.inner_optimizer._distopt
        _check_scaling(pipeline.family, scaling)
        _subclass(scaling, pipeline.family.scaling_mixin, pipeline)
        if getattr(scaling, "built", True):
            pipeline.scaler = scaling._distopt_scaler()


def _check(family: Family, outermost: Any, settings: Settings) -> None:
    optimizer = family.optimizer
    if any(isinstance(part, Distributed) for part in family.parts()):
        raise ValueError("optimizer is already distributed, or a part of it is; wrap only once.")
    if obstacle := family.framework.obstacle():
        raise DistoptError(f"The optimizer cannot be distributed: {obstacle}.")
    if missing := [hook for hook in family.hooks if not hasattr(optimizer, hook)]:
        raise DistoptError(explain_missing_hook(family.library, f"Optimizer.{missing[0]}"))
    if replaced := [hook for hook in family.hooks if callable(vars(optimizer).get(hook))]:
        raise DistoptError(
            f"The optimizer's {replaced[0]} was replaced on the instance, and would bypass the "
            "exchange. Override it in a subclass instead."
        )
    family.check(family.known_variables())
    is_scaling = outermost is not optimizer
    if is_scaling:
        _check_scaling(family, outermost)
    elif getattr(optimizer, "_is_wrapped_by_loss_scale_optimizer", False):
        raise ValueError("optimizer is inside a LossScaleOptimizer; wrap that one instead.")
    combines = "op=Adasum" if settings.op is Adasum else settings.local_steps and "local_steps"
    if combines and any(getattr(part, "use_ema", False) for part in family.parts()):
        raise ValueError(
            f"With {combines}, use_ema would average each rank's own update rather than the "
            f"combined one. Remove use_ema, or {combines}."
        )
    if settings.loss_scale.skips_overflows and getattr(optimizer, "loss_scale_factor", None):
        raise ValueError("optimizer has a loss_scale_factor. Remove that, or loss_scale=.")


def _check_scaling(family: Family, scaling: Any) -> None:
    for method in ("apply", "apply_gradients", "stateless_apply"):
        if not getattr(getattr(scaling, method, None), "__module__", family.library).startswith(
            family.library
        ):
            raise DistoptError(
                f"{type(scaling).__name__} overrides {method}, but distopt decides on overflows in "
                "its place. Use the plain LossScaleOptimizer, or loss_scale=."
            )


def explain_missing_hook(library: str, hook: str) -> str:
    version = getattr(importlib.import_module(library), "__version__", "")
    return (
        f"{library} {version} has no {hook}, which distopt needs to keep the ranks in step. "
        "Install a release that docs/reference.md lists, or a newer distopt."
    )


def _subclass(optimizer: Any, mixin: type, pipeline: Pipeline) -> None:
    """Gives the optimizer a subclass that is named, and so saved, like its own class."""
    plain, settings, latest = type(optimizer), pipeline.settings, weakref.ref(pipeline)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        """`from_config` makes another distributed optimizer, with the same settings."""
        object.__setattr__(self, "__class__", plain)
        plain.__init__(self, *args, **kwargs)
        if not isinstance(self, Distributed):
            source = latest()
            convert(self, settings, local=source.variables.declared_local() if source else None)

    members = {"__module__": plain.__module__, "__init__": __init__, "_distopt_plain_class": plain}
    if not isinstance(optimizer, pipeline.family.scaling_class):
        for name, member in vars(Distributed).items():
            if isinstance(member, Reading) and hasattr(plain, name):
                members[name] = inspect.getattr_static(plain, name)
    metaclass: Any = type(plain)
    distributed = metaclass(plain.__name__, (mixin, plain), members)
    saving = importlib.import_module(pipeline.family.library).saving
    package, registered, name = saving.get_registered_name(plain).partition(">")
    if registered:  # the second registration makes the name load as the plain class again
        owner = saving.get_registered_object(f"{package}>{name}")
        for kind in (distributed, owner or plain):
            saving.register_keras_serializable(package, name)(kind)
    vars(optimizer)["_distopt"] = pipeline
    object.__setattr__(optimizer, "__class__", distributed)
