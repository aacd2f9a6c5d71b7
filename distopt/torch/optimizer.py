"""`DistributedOptimizer` for PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from distopt.base.attributes import Reading, replaced
from distopt.base.errors import DistoptError
from distopt.collectives.arguments import Adasum, Average, ReduceOp
from distopt.collectives.compression import Compressor, NoCompression
from distopt.torch import joining, unscale
from distopt.torch.accelerate_guard import refuse_prepared
from distopt.torch.adasum import check_combinable
from distopt.torch.batch_norm.layer import name_layers
from distopt.torch.compiling import untraced
from distopt.torch.diloco import check_outer_steps
from distopt.torch.gradients.weighting import check_loss, check_weight
from distopt.torch.gradients.window import State
from distopt.torch.host_arrays import check_mark, marked, save_memory, saved_memory, unmarked
from distopt.torch.optimizer_state import undone_on_error
from distopt.torch.optimizer_tensors import (
    compute_params_of,
    is_optimizer,
    params_of,
    weights_of,
)
from distopt.torch.options import BY_TENSOR, Options, check_options, check_passes
from distopt.torch.pipeline import Pipeline
from distopt.torch.replica.check import ReplicaCheck
from distopt.torch.replica.given import check_model, check_names
from distopt.torch.replica.local import Local
from distopt.torch.sharding.safety import check_shardable
from distopt.torch.update import StepCall
from distopt.training import memory, merging
from distopt.training.clipping import Clip, NoClip
from distopt.training.diloco import DiLoCo
from distopt.training.loss_scale import LossScale
from distopt.world.generations import left_to_the_state
from distopt.world.lifecycle import is_newcomer
from distopt.world.process_sets import ProcessSet, global_process_set, is_member, registered

_OWN_KEYS = (unscale.KEY, memory.KEY)


class DistributedOptimizer(Optimizer):
    """Makes an optimizer data-parallel, and returns it.

    It stays the same object, and an instance of its own class, so its state, schedulers and hooks
    carry on. When the last backward pass of a step returns, every `p.grad` is already reduced.
    If the ranks come to hold different models, `step()` raises `MismatchError`.

    >>> optimizer = DistributedOptimizer(torch.optim.AdamW(model.parameters()), model)
    >>> loss_of(batch).backward()
    >>> optimizer.step()

    Args:
        optimizer: Any `torch.optim.Optimizer`, or a wrapper of one.
        named_parameters: The model, whose frozen layers and buffers are then kept equal too. Its
            `named_parameters()` cover the parameters only.
        compression: How gradients travel, such as `Compression.bf16` or `Compression.int8`.
        backward_passes_per_step: The passes that are summed on each rank before one exchange.
        op: How the ranks' gradients are combined. `Adasum` combines their updates instead.
        gradient_predivide_factor: With `Average`, divides before the sum and multiplies after it.
        num_groups, groups: How many buckets the gradients travel in, or the parameters of each,
            where the exchange overlaps with backward.
        sparse_as_dense: Sends all rows of a sparse gradient, and not just those that are used.
        process_set: The ranks that train together. Any other rank trains alone.
        clip: A rule, such as `ClipNorm(1.0)`, that `step()` applies to the reduced gradients.
        loss_scale: "dynamic", a `LossScale` or a fixed number, which `backward()` applies.
        shard: Each rank keeps and updates 1/N of the state. The exchange then happens in `step()`,
            and all ranks call `state_dict()`. "by_tensor" vouches for an optimizer that is refused.
        broadcast: Gives every rank the model and state of the first, now and for what is added
            later. All ranks must then wrap at the same point.
        attach: What else is to be equal on all ranks, as for the method `attach`.
        local: The modules, tensors or names that may differ between ranks.
        local_steps: A `DiLoCo`, with which hosts exchange no gradients, and their weights seldom.
    """

    _distopt: Pipeline

    def __new__(
        cls,
        optimizer: Optimizer,
        named_parameters: Module | Iterable[tuple[str, Tensor]] | None = None,
        compression: Compressor = NoCompression,
        backward_passes_per_step: int = 1,
        op: ReduceOp = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: int | list[list[Tensor]] | None = None,
        sparse_as_dense: bool = False,
        process_set: ProcessSet = global_process_set,
        *,
        clip: Clip | None = None,
        loss_scale: LossScale | str | float | None = None,
        shard: bool | Literal["by_tensor"] = False,
        broadcast: bool = True,
        attach: Any = (),
        local: Iterable[Module | Tensor | str] = (),
        local_steps: DiLoCo | None = None,
    ) -> DistributedOptimizer:
        if not is_optimizer(optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}.")
        if isinstance(optimizer, DistributedOptimizer):
            raise ValueError("optimizer is already a DistributedOptimizer; wrap it only once.")
        is_member(process_set)  # refuses one that is not in use, and a call before init()
        options = check_options(
            compression,
            backward_passes_per_step,
            op,
            gradient_predivide_factor,
            sparse_as_dense,
            clip,
            loss_scale,
            broadcast,
            shard,
            process_set,
            groups,
            num_groups,
            local_steps,
        )
        if not options.rule.is_alone:
            refuse_prepared(optimizer)
        if options.rule.op is Adasum:
            check_combinable(optimizer)
        if options.local_steps:
            check_outer_steps(optimizer)
        if shard:
            check_shardable(optimizer, is_vouched=shard == BY_TENSOR)
        model = check_model(named_parameters)
        names = check_names(model, optimizer)
        replica = ReplicaCheck(optimizer, model, names, Local(local), options.inner_rule)
        parts = replica.parts
        parts.attached = parts.to_attach(attach)
        parts.check_local(may_be_held=not shard)
        if broadcast and options.rule.is_member:
            # What is merely listed may be for an optimizer of another set, which is yet to come.
            only_frozen = isinstance(model, list) and len(registered()) > 1
            with left_to_the_state():
                parts.sync_first(process_set.ranks[0], only_frozen)
        check_mark(optimizer, options.is_lossy)  # now, since the first rank may have loaded alone
        if isinstance(model, Module):
            name_layers(model)
        return _convert(optimizer, options, replica, is_copy=is_newcomer())

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has returned an optimizer that is complete."""

    @Reading
    def stepped(self) -> bool:
        """Whether the last `step()` was applied. It is not after an overflow, or with no weight."""
        return self._distopt.stepped

    @Reading
    def grad_norm(self) -> Tensor | None:
        """The gradient's norm in the last `step()`, before clipping, if the clip took it."""
        return self._distopt.grad_norm

    @Reading
    def loss_scale(self) -> float:
        """What `backward()` scales the loss by at present."""
        return self._distopt.unscale.scaler.scale

    @untraced
    def backward(self, loss: Tensor, weight: float | Tensor | None = None, **options: Any) -> None:
        """Backpropagates a loss that is a mean over `weight` items, such as samples or tokens.

        The update is that of the mean over the items of all passes and ranks. This never waits for
        other ranks, so they may make different numbers of passes, up to `backward_passes_per_step`.
        `p.grad` holds the unscaled mean only after `synchronize()` or `step()`.

        `options` go to `Tensor.backward`: `retain_graph`, `create_graph` and `inputs`.
        """
        items = check_weight(weight)
        check_loss(loss, items)
        if unknown := set(options) - {"retain_graph", "create_graph", "inputs"}:
            raise TypeError(f"backward() has no argument {unknown.pop()!r}.")
        if (op := self._distopt.options.rule.op) is not Average:
            raise DistoptError(
                f"backward() takes a mean, but op is {op.name}. Use loss.backward(), or op=Average."
            )
        self._distopt.weighted_backward(loss, items, options)

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Exchanges the gradients if that has not happened yet, clips them, and updates.

        A closure's gradients and loss are reduced each time that the optimizer calls it.
        """
        self._opt_called = True  # for schedulers
        plain_step = self._distopt.update.patched_step or super().step
        return self._distopt.step(StepCall(self, plain_step, closure, args, kwargs))

    # The optimizer's own step already runs the step hooks, and schedulers need not patch this one.
    step.hooked = True  # type: ignore[attr-defined]
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    def attach(self, *objects: Any) -> None:
        """Keeps them equal on all ranks: now, in `join()` and by the check at each update.

        Each is a module, a tensor, a dict, or has `state_dict()` and `load_state_dict()`, as a
        scheduler, a `GradScaler` or a weight average does. All ranks call this.
        """
        options, replica = self._distopt.options, self._distopt.replica
        new = replica.parts.to_attach(objects)
        if options.broadcast and options.rule.is_member:
            with left_to_the_state():
                first_rank = options.rule.process_set.ranks[0]
                replica.parts.sync_attached(new, first_rank, with_caches=True)
        replica.parts.attached += new
        replica.note_agreement()
        self._distopt.grad_scaler.rewind(replica.parts.attached_objects())

    def broadcast_replica(self, root_rank: int | None = None) -> None:
        """Gives all ranks the model, state and attached objects of one, as after a `MismatchError`.

        `root_rank` is a rank of the whole job, by default the process set's first. What is local
        stays. All ranks call this.
        """
        rule = self._distopt.options.rule
        if rule.is_member:
            first_rank = rule.process_set.ranks[0]
            self._distopt.replica.sync(first_rank if root_rank is None else root_rank)

    @untraced
    def merge(self) -> None:
        """Makes the ranks equal, where a lossy method lets them differ. All ranks call this.

        Afterwards any one rank's model and `state_dict()` stand for all, so call it before you
        evaluate or save. Ranks take the mean of their residuals and, with `local_steps`, of their
        weights and buffers, and the optimizer state of rank 0. Otherwise it does nothing.
        """
        rule, update = self._distopt.options.rule, self._distopt.update
        if update.memory.kinds and not rule.is_alone:
            update.merge(self, merging.merge_memory(update.memory.arrays, rule.process_set))

    def synchronize(self) -> None:
        """Exchanges the gradients now, if that has not happened yet.

        Call it before you read or edit gradients after `optimizer.backward()`, or after fewer than
        `backward_passes_per_step` passes.
        """
        self._distopt.synchronize()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside are not counted, and never communicate."""
        with replaced(self._distopt.window, "counts_passes", False):
            yield

    @property
    def backward_passes_per_step(self) -> int:
        """The passes before one exchange. Setting it calls `set_backward_passes_per_step`."""
        return self._distopt.options.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Passes that the present window has made count towards the new number."""
        pipeline, passes = self._distopt, check_passes(passes)
        pipeline.options = dataclasses.replace(pipeline.options, passes_per_step=passes)
        pipeline.window.set_passes_per_step(passes)

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        """Accepted for Horovod's sake: `step()` never repeats an exchange anyway."""
        return contextlib.nullcontext()

    @untraced
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        super().zero_grad(*args, **kwargs)
        self._distopt.parameters.refresh()
        self._distopt.window.clear()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """With `broadcast=True`, all ranks call this, and get the new parameters of rank 0."""
        known = {id(tensor) for tensor in weights_of(self)}
        super().add_param_group(param_group)
        options, parts = self._distopt.options, self._distopt.replica.parts
        try:
            parts.check_local(may_be_held=not options.shard)
            if options.broadcast and options.rule.is_member:
                with left_to_the_state():
                    parts.held.sync_weights(options.rule.process_set.ranks[0], known)
        except Exception:
            self.param_groups.pop()
            raise
        self._distopt.parameters.refresh()

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's own, with an entry each for a loss scale and a lossy method's memory.

        With `shard=True` all ranks call this, and each gets the whole state.
        """
        with self._distopt.update.whole_state(self):
            return marked({**super().state_dict(), **_own_entries(self._distopt)})

    def gather_averages(self) -> None:
        """With `shard=True`, makes `FusedAdamSWA`'s averages whole. All ranks call it."""
        self._distopt.update.gather_averages()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Never communicates. Load on every rank, or call `broadcast_optimizer_state` next.

        If it raises, the optimizer is as it was.
        """
        pipeline = self._distopt
        load_scale = pipeline.unscale.prepare_load(state_dict, pipeline.window)
        arrays = saved_memory(state_dict)
        pipeline.update.check_load(self, state_dict)
        plain_state = unmarked({k: v for k, v in state_dict.items() if k not in _OWN_KEYS})
        with undone_on_error(self):
            super().load_state_dict(plain_state)
        pipeline.update.memory.load(arrays)
        pipeline.update.after_load()
        pipeline.replica.reset()
        load_scale()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle stays distributed. Making one never communicates."""
        if not self._distopt.update.is_whole:
            raise DistoptError(
                "This rank has only a part of the optimizer's state, so a copy or pickle would "
                "lose the rest. Call state_dict() on all ranks, and save that."
            )
        names = self._distopt.parameters.names
        held = [*params_of(self), *compute_params_of(self)]
        parts = self._distopt.replica.parts
        local, local_ids = parts.local, parts.held.local_ids
        extras = {
            "local": [
                *local.tensors(),
                *(each for each in held if id(each) in local_ids),
                *local.names,
            ],
            "arguments": self._distopt.options.as_arguments(),
            "names": [(names[id(tensor)], tensor) for tensor in held if id(tensor) in names],
            **_own_entries(self._distopt),
        }
        return DistributedOptimizer._restore, (
            self._distopt.update.plain_class,
            self.__getstate__(),
            extras,
        )

    @staticmethod
    def _restore(*arguments: Any) -> DistributedOptimizer:
        """Pickles name this method."""
        return restore(*arguments)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler` leaves unscaling to a fused optimizer that says yes.

        That is too late for a clip, and before the exchange ranks would disagree on overflows.
        """
        window, options = self._distopt.window, self._distopt.options
        self._distopt.grad_scaler.is_about_to_step = True
        is_ready = window.state is State.REDUCED and options.clip == NoClip() and not options.shard
        inherited = getattr(super(), "_step_supports_amp_scaling", False)
        return is_ready and bool(self.__dict__.get("_step_supports_amp_scaling", inherited))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self.__dict__["_step_supports_amp_scaling"] = value


def restore(
    plain_class: type[Optimizer], state: dict[str, Any], extras: dict[str, Any]
) -> DistributedOptimizer:
    """Pickles hold these arguments, and those of the first release name this function."""
    plain = plain_class.__new__(plain_class)
    plain.__setstate__(state)
    names = {id(tensor): name for name, tensor in extras["names"]}
    options, local = check_options(**extras["arguments"]), Local(extras.get("local"))
    replica = ReplicaCheck(plain, None, names, local, options.inner_rule)
    optimizer = _convert(plain, options, replica, is_copy=True)
    optimizer._distopt.unscale.prepare_load(extras, optimizer._distopt.window)()
    optimizer._distopt.update.memory.load(saved_memory(extras))
    return optimizer


def _own_entries(pipeline: Pipeline) -> dict[str, Any]:
    return pipeline.unscale.save(pipeline.window) | save_memory(pipeline.update.memory)


def _convert(
    optimizer: Any, options: Options, replica: ReplicaCheck, is_copy: bool
) -> DistributedOptimizer:
    distributed_class = _distributed_class(optimizer.__class__)
    optimizer._distopt = Pipeline(optimizer, options, replica, is_copy)
    optimizer.__class__ = distributed_class
    for hooks in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        if not hasattr(optimizer, hooks):  # wrappers often leave out Optimizer.__init__
            setattr(optimizer, hooks, OrderedDict())
    replica.start(is_copy)
    joining.take_part(optimizer)
    converted: DistributedOptimizer = optimizer
    return converted


@functools.cache
def _distributed_class(plain_class: type) -> type:
    name = plain_class.__name__

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise TypeError(
            f"This is the class of a wrapped {name}. Create a plain {name}, and wrap it with "
            "DistributedOptimizer."
        )

    # An object can change only to a class whose first base is laid out like its own.
    bases = type(name, (plain_class,), {}), DistributedOptimizer, plain_class
    return type(name, bases, {"__new__": refuse})
