"""How modules, optimizers and scalers are committed and restored."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from distopt.base.errors import DistoptError
from distopt.elastic.parts import Part, Parts, plain_part_of
from distopt.elastic.snapshots import Snapshot
from distopt.torch.gradients.window import State
from distopt.torch.nested_state import filled
from distopt.torch.optimizer_state import load_exactly, loads_as_torch_does
from distopt.torch.optimizer_tensors import describe, inner_optimizers, is_optimizer, weights_of
from distopt.torch.replica.attached import Attached
from distopt.torch.replica.modules import uncompiled
from distopt.training.batches.plan import BatchPlan
from distopt.world.process_sets import global_process_set

_LACKING = (
    "The optimizer has a {0} that the state lacks, so a recovery would leave it wrong. Pass it to "
    "TorchState(..., {1}={1})."
)


def find_part(value: Any) -> Part | None:
    if isinstance(value, nn.Module):
        return _Module(uncompiled(value))
    if isinstance(value, Tensor) and value.requires_grad and value.is_leaf:
        return _Weights([value])
    if isinstance(value, GradScaler):
        return _Scaler(value)
    return OptimizerPart(value) if is_optimizer(value) else plain_part_of(value)


def attached_to(optimizer: Any) -> list[Any]:
    """The rest of its replica."""
    if (pipeline := getattr(optimizer, "_distopt", None)) is None:
        return []
    parts = pipeline.replica.parts
    given = [*parts.model, *parts.attached]
    return [each.target if isinstance(each, Attached) else each.module() for each in given]


def attached_part(value: Any) -> Part:
    if isinstance(value, nn.Module) and type(value) is nn.Module:  # it only holds named tensors
        return _Weights(list(value._parameters.values()))
    return find_part(value) or _Table(value)


class _Module(Part):
    copies_what_it_loads = True

    def write(self, tree: Any) -> None:
        # A module keeps the extra state that it is given.
        kept = {k: copy.deepcopy(v) for k, v in tree.items() if k.endswith("_extra_state")}
        versioned: Any = OrderedDict(tree, **kept)
        versioned._metadata = getattr(self.read(), "_metadata", None)
        self.target.load_state_dict(versioned)

    def outline(self) -> dict[str, str]:
        return {f"/{name}": _describe(value) for name, value in self.read().items()}

    def settle(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


def unsaved_buffers(part: Part) -> dict[tuple[str, str], tuple[nn.Module, Tensor]]:
    """Those that `state_dict()` leaves out, with their modules, by the paths of both."""
    modules = part.target.named_modules() if isinstance(part.target, nn.Module) else ()
    return {
        (path, name): (module, buffer)
        for path, module in modules
        for name in module._non_persistent_buffers_set
        if (buffer := module._buffers.get(name)) is not None
    }


class _Weights(_Module):
    def read(self) -> Any:
        return dict(enumerate(self.target))

    @torch.no_grad()
    def write(self, tree: Any) -> None:
        for position, weight in enumerate(self.target):
            weight.copy_(tree[position])


class _Table(Part):
    def read(self) -> Any:
        return self.target

    def write(self, tree: Any) -> None:
        filled(tree, self.target, set())  # the script may hold its tensors


class _Scaler(Part):
    def restart(self, plan: BatchPlan | None) -> None:
        if self.target.is_enabled():
            self.target._per_optimizer_states.clear()


class _Settings(Part):
    def restore(self, snapshot: Snapshot, branch: Any) -> None:
        """The old state goes first, to make room, unless the class may load into it."""
        if loads_as_torch_does(self.target):
            self.target.state.clear()
        super().restore(snapshot, branch)

    def write(self, tree: Any) -> None:
        load_exactly(self.target, tree)

    def outline(self) -> dict[str, str]:
        return {"": describe(self.target)}


class OptimizerPart(Parts):
    """Its weights too, which the model need not hold. Those that it does are copied only once."""

    def __init__(self, optimizer: Any) -> None:
        self.target, self._pipeline = optimizer, getattr(optimizer, "_distopt", None)
        self._weights = _Weights(weights_of(optimizer))
        inner = {
            f"inner {i}": _Settings(each) for i, each in enumerate(inner_optimizers(optimizer))
        }
        # The state is read first: a sharded optimizer then makes its averages whole.
        super().__init__({"state": _Settings(optimizer), **inner, "weights": self._weights})

    def leaves(self) -> list[Part]:
        return [self]

    def outline(self) -> dict[str, str]:
        if self._pipeline:
            local, rule = self._pipeline.replica.parts.local, self._pipeline.options.rule
            if local.names or local.tensors() or rule.process_set is not global_process_set:
                raise ValueError(
                    "A state is the same on all ranks, so its optimizers can have neither local= "
                    "nor a process set."
                )
        return super().outline()

    def restart(self, plan: BatchPlan | None) -> None:
        if self._pipeline is None:
            return self.target.zero_grad()  # type: ignore[no-any-return]
        self._pipeline.restart()
        if plan:
            self.target.set_backward_passes_per_step(plan.passes)

    def restore(self, snapshot: Snapshot, branch: Any) -> None:
        super().restore(snapshot, branch)
        if self._pipeline:
            self._pipeline.window.drop_gradients()
            self._pipeline.replica.note_agreement()

    def settle(self) -> None:
        self._weights.settle()

    def merge(self) -> None:
        if self._pipeline:
            self.target.merge()

    def check(self, is_exact: bool) -> None:
        if is_exact and self._pipeline and self._pipeline.window.state is State.LOCAL:
            raise DistoptError(
                "check_host_updates() or commit() was called between the passes of an update, "
                "whose gradients a recovery would lose. Call it after optimizer.step()."
            )

    def check_company(self, others: list[Any], is_exact: bool) -> None:
        """`others` are all objects of the state."""
        has_scaler = any(isinstance(each, GradScaler) for each in others)
        if self._pipeline and self._pipeline.grad_scaler.has_seen_one and not has_scaler:
            raise DistoptError(_LACKING.format("GradScaler", "scaler"))
        is_scheduled = any(getattr(each, "optimizer", None) is self.target for each in others)
        if is_exact and "initial_lr" in self.target.param_groups[0] and not is_scheduled:
            raise DistoptError(_LACKING.format("scheduler", "scheduler"))

    def progress(self) -> object:
        """A script or a `GradScaler` may leave out the step."""
        pipeline = self._pipeline
        return pipeline and (pipeline.window.updates, pipeline.window.all_passes)


def _describe(value: Any) -> str:
    if torch.nn.parameter.is_lazy(value):
        raise ValueError("The model has a lazy module. Run it once before you make the state.")
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else "a plain value"
