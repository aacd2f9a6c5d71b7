"""Checks the arguments of `DistributedOptimizer`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from distopt.base.checks import check_integer
from distopt.collectives.arguments import Adasum, Average, check_op, check_predivide
from distopt.collectives.compression import Lossy, NoCompression, check_compression
from distopt.torch.gradients.buckets import Grouping
from distopt.torch.gradients.rule import Rule
from distopt.training.clipping import Clip, NoClip, check_clip
from distopt.training.diloco import DiLoCo, check_local_steps
from distopt.training.loss_scale import ScalePolicy, check_loss_scale
from distopt.world.process_sets import ProcessSet, global_process_set, inner_set, is_member

_MOST_GROUPS = 1 << 31
BY_TENSOR = "by_tensor"  # as `shard`, vouches that the optimizer updates each tensor by itself


@dataclass(frozen=True)
class Options:
    rule: Rule
    passes_per_step: int
    clip: Clip
    loss_scale: ScalePolicy
    broadcast: bool
    shard: bool
    grouping: Grouping
    local_steps: DiLoCo | None

    @property
    def inner_rule(self) -> Rule:
        """For the gradients. Under DiLoCo, `rule` has the ranks and compression of outer steps."""
        if not self.local_steps:
            return self.rule
        return replace(self.rule, process_set=inner_set, compression=NoCompression)

    @property
    def is_lossy(self) -> bool:
        return bool(self.local_steps) or isinstance(self.rule.compression, Lossy)

    def describe_update(self) -> str:
        """Ranks that differ in these would drift apart. A user's clip is known by its name."""
        is_built_in = type(self.clip).__module__ == Clip.__module__
        clip = repr(self.clip) if is_built_in else type(self.clip).__name__
        scale = f", {self.loss_scale}" if self.loss_scale.skips_overflows else ""
        scale += ", sharded" if self.shard else ""
        scale += f", {self.rule.compression!r}" if isinstance(self.rule.compression, Lossy) else ""
        return scale if self.clip == NoClip() else f", {clip}{scale}"

    def as_arguments(self) -> dict[str, Any]:
        """For `check_options`. Pickles hold these, so a new argument needs a default there."""
        return {
            "compression": self.rule.compression,
            "backward_passes_per_step": self.passes_per_step,
            "op": self.rule.op,
            "gradient_predivide_factor": self.rule.predivide,
            "sparse_as_dense": self.rule.sparse_as_dense,
            "clip": None if self.clip == NoClip() else self.clip,
            "loss_scale": self.loss_scale.as_argument(),
            "broadcast": self.broadcast,
            "shard": self.shard,
            "process_set": self.rule.process_set,
            "groups": self.grouping.lists or self.grouping.count,
            "local_steps": self.local_steps,
        }


def check_options(
    compression: Any,
    backward_passes_per_step: Any,
    op: Any,
    gradient_predivide_factor: Any,
    sparse_as_dense: Any,
    clip: Any,
    loss_scale: Any,
    broadcast: Any,
    shard: Any,
    process_set: ProcessSet = global_process_set,
    groups: Any = None,
    num_groups: Any = 0,
    local_steps: Any = None,
) -> Options:
    is_included = process_set is global_process_set or is_member(process_set)
    op = check_op(op)
    predivide = check_predivide(gradient_predivide_factor, op)
    policy = check_loss_scale(loss_scale)
    if policy.skips_overflows and op is not Average:
        raise ValueError(f"loss_scale needs op=Average, not op={op.name}.")
    if isinstance(shard, str) and shard != BY_TENSOR:
        raise ValueError(f"shard must be True, False or {BY_TENSOR!r}, not {shard!r}.")
    if shard and op is Adasum:
        raise ValueError("With op=Adasum every rank needs a whole state of its own: drop shard.")
    compressor, as_dense = check_compression(compression, op), bool(sparse_as_dense)
    outer = check_local_steps(local_steps, compressor, op, process_set)
    if shard and (outer or isinstance(compressor, Lossy)):
        raise ValueError(
            f"With {'local_steps' if outer else repr(compressor)} every rank keeps arrays as large "
            "as the model, and shard=True would send whole weights in every step. Drop one of them."
        )
    rule = Rule(op, predivide, compressor, as_dense, process_set, is_included)
    passes, grouping = check_passes(backward_passes_per_step), _check_groups(num_groups, groups)
    return Options(
        rule, passes, check_clip(clip), policy, bool(broadcast), bool(shard), grouping, outer
    )


def check_passes(passes: Any) -> int:
    return check_integer("backward_passes_per_step", passes, 1)


def _check_groups(num_groups: Any, groups: Any) -> Grouping:
    count = check_integer("num_groups", num_groups, 0, _MOST_GROUPS)
    if groups is None:
        return Grouping(count)
    if not isinstance(groups, list | tuple):
        name = "groups, unless it is a list of lists of parameters,"
        return Grouping(check_integer(name, groups, 0, _MOST_GROUPS))
    is_flat = not all(
        isinstance(each, Iterable) and not isinstance(each, Tensor) for each in groups
    )
    lists = [] if is_flat else list(map(list, groups))
    if is_flat or not all(isinstance(param, Tensor) for each in lists for param in each):
        raise ValueError(
            "groups must be a number, or a list of lists of parameters such as "
            "[list(encoder.parameters()), list(decoder.parameters())]."
        )
    return Grouping(lists=lists)
