"""`DistributedOptimizer` for Keras 3 and tf_keras."""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

from distopt.clipping import Clip
from distopt.collectives.arguments import Adasum, Average, ReduceOp
from distopt.collectives.compression import Compressor, NoCompression
from distopt.errors import DistoptError
from distopt.keras.families import family_of
from distopt.keras.families.base import Distributed, Family, Reading
from distopt.keras.settings import Settings
from distopt.keras.update.pipeline import Pipeline
from distopt.loss_scale import LossScale
from distopt.tensorflow_arguments import check_groups, check_layers
from distopt.world.process_sets import ProcessSet, global_process_set, is_member


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    accumulate: int = 1,
    clip: Clip | None = None,
    loss_scale: LossScale | str | float | None = None,
    broadcast: bool = True,
) -> Any:
    """Makes a Keras optimizer data-parallel, and returns it. This never communicates.

    It stays the same object, and an instance of its own class, with the state that it has.

    >>> model.compile(DistributedOptimizer(keras.optimizers.AdamW()), "mse")
    >>> model.fit(x[rank() :: size()], y[rank() :: size()])

    Args:
        optimizer: Of Keras 3 or tf_keras (new or legacy), or a `LossScaleOptimizer` around one.
        name: Tells optimizers apart in error messages.
        device_dense, device_sparse, num_groups, groups: Accepted for Horovod's sake. Gradients
            always travel as one group.
        compression: How dense gradients travel, such as `Compression.fp16`.
        sparse_as_dense: Makes `IndexedSlices` dense, rather than gathering their rows.
        gradient_predivide_factor: With `Average`, divides before the sum and multiplies after it.
        op: `Average` or `Sum` of the ranks' gradients, or `Adasum` of their own updates.
        backward_passes_per_step: Horovod's accumulation, in which `iterations` counts passes.
        average_aggregated_gradients: Averages those passes, rather than summing them.
        process_set: The ranks that train together. Any other trains alone.
        scale_local_gradients: With `Average`, divides local variables' gradients by the ranks.
        accumulate: The passes of one update, which equals that of one large batch.
        clip: Limits the whole batch's gradient, such as `ClipNorm(1.0)`.
        loss_scale: `"dynamic"`, a `LossScale` or a number.
        broadcast: Gives every rank the weights and optimizer state of rank 0 when training begins.
    """
    is_member(process_set)
    check_groups(num_groups, groups)
    unchecked: dict[str, Any] = {"name": name, "clip": clip, "loss_scale": loss_scale}
    settings = Settings(
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        backward_passes_per_step=backward_passes_per_step,
        average_aggregated_gradients=average_aggregated_gradients,
        scale_local_gradients=scale_local_gradients,
        accumulate=accumulate,
        broadcast=broadcast,
        process_set=process_set,
        **unchecked,
    )
    if loss_scale is not None and isinstance(optimizer, family_of(optimizer).scaling_class):
        raise ValueError("optimizer is a LossScaleOptimizer already. Remove that, or loss_scale=.")
    return distribute(optimizer, settings)


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Compressor = NoCompression,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: int | list[list[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
    **options: Any,
) -> Any:
    """`DistributedOptimizer`, where each rank trains its own copy of `local_layers`.

    That is a layer or a list of them, built or not. Their shapes may differ between ranks.
    """
    layers = check_layers(local_layers)
    wrapped = DistributedOptimizer(
        *(optimizer, name, device_dense, device_sparse, compression, sparse_as_dense),
        *(gradient_predivide_factor, op, backward_passes_per_step, average_aggregated_gradients),
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
        **options,
    )
    wrapped._distopt.variables.local_layers = layers
    return wrapped


def distribute(optimizer: Any, settings: Settings) -> Any:
    """Changes nothing if it refuses."""
    kind = family_of(optimizer)
    is_scaling = isinstance(optimizer, kind.scaling_class)
    family = kind(optimizer.inner_optimizer if is_scaling else optimizer)
    _check(family, optimizer, settings)
    importlib.import_module("distopt.keras.fit.hooks").install(kind)
    pipeline = Pipeline(family, settings)
    _convert(family.optimizer, kind.mixin, pipeline)
    pipeline.adopt(family.known_variables())
    if is_scaling:
        join_inner(optimizer)
    return optimizer


def restore(optimizer: Any, settings: Settings) -> Any:
    """Pickles name this function and its arguments, so both must stay as they are."""
    return distribute(optimizer, settings)


def join_inner(scaling: Any) -> None:
    """A `LossScaleOptimizer` must not decide on an overflow alone, before the exchange."""
    if not isinstance(scaling, Distributed):
        pipeline = scaling.inner_optimizer._distopt
        _check_scaling(pipeline.family, scaling)
        _convert(scaling, pipeline.family.scaling_mixin, pipeline)
        if getattr(scaling, "built", True):
            pipeline.use_scaler(scaling._distopt_scaler())


def optimizers_of(model: Any) -> Iterator[tuple[str, Any]]:
    """The optimizers that a model holds, as a GAN does, each with a name that says where."""
    for attribute, value in sorted(vars(model).items()):
        entries = {attribute: value}
        if isinstance(value, dict | list | tuple) and not attribute.startswith("_"):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            entries = {f"{attribute}/{key}": entry for key, entry in items}
        for name, entry in entries.items():
            if hasattr(type(entry), "apply_gradients"):
                yield name, entry


def pipelines_of(model: Any) -> list[Pipeline]:
    found = {}
    for _, optimizer in optimizers_of(model):
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        for part in (optimizer, *getattr(optimizer, "optimizers", ())):
            if isinstance(part, Distributed):
                found[id(part._distopt)] = part._distopt
    return list(found.values())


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
    is_scaling = outermost is not optimizer
    if is_scaling:
        _check_scaling(family, outermost)
    elif getattr(optimizer, "_is_wrapped_by_loss_scale_optimizer", False):
        raise ValueError("optimizer is inside a LossScaleOptimizer; wrap that one instead.")
    if settings.op is Adasum and any(getattr(part, "use_ema", False) for part in family.parts()):
        raise ValueError(
            "With op=Adasum, use_ema would average each rank's own update rather than the combined "
            "one. Remove use_ema, or use op=Average."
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
        "Install a release that docs/keras.md lists, or a newer distopt."
    )


def _convert(optimizer: Any, mixin: type, pipeline: Pipeline) -> None:
    """Gives the optimizer a subclass that is named, and so saved, like its own class."""
    plain, settings = type(optimizer), pipeline.settings

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        """`from_config` makes another distributed optimizer, with the same settings."""
        object.__setattr__(self, "__class__", plain)
        plain.__init__(self, *args, **kwargs)
        if not isinstance(self, Distributed):
            distribute(self, settings)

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
