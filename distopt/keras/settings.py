"""The arguments of `DistributedOptimizer`, and their checks."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from distopt.base.checks import check_integer
from distopt.collectives.arguments import (
    Adasum,
    Average,
    ReduceOp,
    Sum,
    check_name,
    check_op,
    check_predivide,
)
from distopt.collectives.compression import (
    Compressor,
    Lossy,
    NoCompression,
    check_compression,
)
from distopt.training.clipping import Clip, ClipAdaptive, ClipNorm, ClipValue, NoClip, check_clip
from distopt.training.diloco import DiLoCo, check_local_steps
from distopt.training.loss_scale import (
    DynamicScale,
    FixedScale,
    LossScale,
    NoScale,
    ScalePolicy,
    check_loss_scale,
)
from distopt.world.process_sets import ProcessSet, global_process_set, inner_set, is_member

# Passes are counted in float32 when they are exchanged.
_MOST_PASSES = 2**24
_DESCRIBED = (str, int, float, Lossy, DiLoCo)
_SCALES = (NoScale, FixedScale, DynamicScale, LossScale)
RULES = {kind.__name__: kind for kind in (NoClip, ClipNorm, ClipValue, ClipAdaptive, *_SCALES)}


@dataclass(frozen=True)
class Settings:
    """The fields are named after the arguments, and take whatever those do."""

    name: str = ""
    compression: Compressor = NoCompression
    sparse_as_dense: bool = False
    gradient_predivide_factor: float = 1.0
    op: ReduceOp = Average
    backward_passes_per_step: int = 1
    average_aggregated_gradients: bool = False
    scale_local_gradients: bool = True
    accumulate: int = 1
    clip: Clip = dataclasses.field(default_factory=NoClip)
    loss_scale: ScalePolicy = dataclasses.field(default_factory=NoScale)
    broadcast: bool = True
    process_set: ProcessSet = global_process_set
    local_steps: DiLoCo | None = None

    def __post_init__(self) -> None:
        if self.process_set not in (global_process_set, inner_set):
            is_member(self.process_set)
        op = check_op(self.op)
        checked: dict[str, Any] = {
            "name": check_name(self.name),
            "compression": check_compression(self.compression, op),
            "gradient_predivide_factor": check_predivide(self.gradient_predivide_factor, op),
            "op": op,
            "clip": check_clip(self.clip),
            "loss_scale": check_loss_scale(self.loss_scale),
        }
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is bool:
                checked[field.name] = _check_flag(field.name, value)
            elif field.type is int:
                checked[field.name] = check_integer(field.name, value, 1, _MOST_PASSES)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

        check_local_steps(self.local_steps, self.compression, op, self.process_set)
        if self.op not in (Average, Sum, Adasum):
            raise ValueError(f"op must be Average, Sum or Adasum for Keras, not {self.op.name}.")
        if self.accumulate > 1 and self.backward_passes_per_step > 1:
            raise ValueError(
                "Pass accumulate or backward_passes_per_step, not both. Only accumulate equals "
                "the large batch."
            )

    def inner(self) -> "Settings":
        """For the gradients. Under DiLoCo, the ranks and compression are those of outer steps."""
        if not self.local_steps:
            return self
        return dataclasses.replace(
            self, process_set=inner_set, compression=NoCompression, local_steps=None
        )

    def describe(self) -> str:
        """What ranks must agree on, in words for an error message."""
        default, words = Settings(), []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value != getattr(default, field.name) and field.name != "process_set":
                is_plain = isinstance(value, _DESCRIBED) or type(value) in RULES.values()
                words.append(f"{field.name}={repr(value) if is_plain else type(value).__name__}")
        return ", ".join(words) or "default settings"

    def as_arguments(self) -> dict[str, Any]:
        """In public terms, for pickles. A new field therefore needs a default."""
        arguments = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        clip = None if self.clip == NoClip() else self.clip
        if not self.local_steps:  # so that the first release can load it
            del arguments["local_steps"]
        return arguments | {"clip": clip, "loss_scale": self.loss_scale.as_argument()}


def _check_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)
