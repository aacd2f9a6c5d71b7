"""The layout in which every rank has 1/N of every tensor, and the core does the update.

A part is a range of elements in memory order. `optimizer.state` holds it as a flat tensor, and the
step count as a number.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, TypeVar

import torch
from torch import Tensor

from distopt import _core
from distopt.base.kinds import ALLREDUCE
from distopt.torch.distributed import uses_torch_distributed
from distopt.torch.fused.weight_lists import DTYPES
from distopt.torch.gradients.snapshot import Gradients
from distopt.torch.memory import HAS_EXCHANGE_API, axis_order, export, is_plain
from distopt.torch.optimizer_tensors import compute_params_of, note_writes, params_of
from distopt.torch.sharding.kernels import Kernel, copies_and_averages
from distopt.torch.sharding.layout import Layout, State
from distopt.world.process_sets import ProcessSet, global_process_set, group_of

T = TypeVar("T")


@dataclass
class Plan:
    """One update. Nothing has changed until its request has run and it is committed."""

    # The first four have an entry for each parameter with a gradient.
    rows: list[Any] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    states: list[dict[str, Any]] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    new_states: State = field(default_factory=dict)
    idle_averages: list[tuple[int, Any]] = field(default_factory=list)


def can_cut(optimizer: Any, kernel: Kernel) -> bool:
    params = params_of(optimizer)
    return all(map(kernel.supports, optimizer.param_groups)) and all(
        tensor.dtype in DTYPES
        and tensor.layout is torch.strided
        and is_plain(tensor)
        and not uses_torch_distributed([tensor], global_process_set)
        and tensor.shape == param.shape
        and axis_order(tensor) == axis_order(param) is not None
        for param, extras in zip(params, copies_and_averages(optimizer), strict=True)
        for tensor in (param, *extras)
        if tensor is not None
    )


def check_shapes(state: dict[str, Any], position: int, param: Tensor) -> None:
    for key, value in state.items():
        if key != "step" and isinstance(value, Tensor) and value.shape != param.shape:
            raise ValueError(
                f"The {key} for parameter {position} has shape {tuple(value.shape)}, but the "
                f"parameter has {tuple(param.shape)}. Load the state of this model."
            )


class Parts(Layout):
    def __init__(self, optimizer: Any, process_set: ProcessSet, kernel: Kernel) -> None:
        super().__init__(optimizer, process_set)
        self._kernel = kernel
        extras = [tensor for pair in self.extras for tensor in pair if tensor is not None]
        self._copies = [copy for copy, _ in self.extras]
        self._averages = [average for _, average in self.extras]
        self._written = [*self.params, *extras]
        self._first_bytes = 0
        self._forms = self._present_forms()
        self._shapes = [(param.shape, param.stride()) for param in self.params]
        cut = {
            param: {key: self._cut(position, key, value) for key, value in state.items()}
            for position, param in enumerate(self.params)
            if (state := optimizer.state.get(param))
        }
        optimizer.state.update(cut)

    def fits(self, optimizer: Any) -> bool:
        return (
            super().fits(optimizer)
            and all(map(self._kernel.supports, optimizer.param_groups))
            and self._present_forms() == self._forms
        )

    def first_bytes(self) -> int:
        """`fits` has just read them, along with the forms."""
        return self._first_bytes

    def own_part(self, position: int, gradient: Tensor) -> Tensor:
        count = gradient.numel()
        first, end = (count * rank // self.size for rank in (self.rank, self.rank + 1))
        return gradient.detach().as_strided((count,), (1,))[first:end]

    def reduce_only(self, request: _core.Request, gradients: Gradients) -> None:
        # Each rank's part of a gradient must be its part of the parameter.
        for gradient, param in zip(gradients, self.params, strict=True):
            if gradient is not None and not _is_laid_out_like(gradient, param):
                raise _core.NeedsCopy
        _core.shard_reduce(request, [])

    def scatter(self, request: _core.Request, params: list[Tensor]) -> str:
        if not all(map(Tensor.is_contiguous, params)):
            return ""
        _core.shard_reduce(request, [])
        return "in even parts"

    def plan(self, optimizer: Any, gradients: Gradients, factor: float) -> Plan:
        kernel, plan, end = self._kernel, Plan(), 0
        # A tensor's hash is a call into Python.
        by_id = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))
        states = list(map(by_id.get, map(id, self.params), repeat({})))
        kernel.check(optimizer)
        for group in optimizer.param_groups:
            first, end = end, end + len(group["params"])
            settings = functools.cache(functools.partial(kernel.settings, group, factor=factor))
            positions = [i for i in range(first, end) if gradients[i] is not None]
            self._plan_group(plan, positions, states, kernel.state_names(group), settings)
            if len(positions) < end - first:
                idle = [i for i in range(first, end) if gradients[i] is None]
                plan.idle_averages += [
                    (i, settings(1)) for i in idle if self._averages[i] is not None
                ]
        return plan

    def _plan_group(
        self,
        plan: Plan,
        positions: list[int],
        all_states: list[dict[str, Any]],
        names: tuple[str, ...],
        settings: Callable[[int], Any],
    ) -> None:
        """A list at a time: with many small parameters, a loop in Python outlasts the update."""
        lists = (all_states, self.params, self._copies, self._averages)
        states, *weights = (_picked(each, positions) for each in lists)
        steps = [state.get("step", 1) + 1 for state in states]
        tensors = [[state.get(name) for state in states] for name in names]
        for i in [i for column in tensors[:1] for i, each in enumerate(column) if each is None]:
            param = self.params[positions[i]]
            states[i], steps[i] = plan.new_states.setdefault(param, {}), 1
            for name, column in zip(names, tensors, strict=True):
                column[i] = states[i][name] = torch.zeros_like(self.own_part(positions[i], param))
        plan.rows += zip(map(settings, steps), *weights, *tensors, strict=True)
        plan.positions += positions
        plan.states += states
        plan.steps += steps

    def attach(self, plan: Plan, request: _core.Request, reduces: bool) -> None:
        if not HAS_EXCHANGE_API:
            plan.rows = [(settings, *export(tensors)) for settings, *tensors in plan.rows]
        _core.shard_update(request, plan.rows, self.rank, self.size, reduces)

    def update(self, optimizer: Any, factor: float) -> tuple[Plan, _core.Request]:
        """Prepares one for gradients of which at least this rank's parts are reduced already."""
        gradients = [
            None if (gradient := compute.grad) is None else _laid_out_like(gradient, param)
            for compute, param in zip(compute_params_of(optimizer), self.params, strict=True)
        ]
        try:
            request = _core.Request(ALLREDUCE, export(gradients), None, "sharded update")
        except _core.NeedsCopy:  # some share memory
            gradients = [None if gradient is None else gradient.clone() for gradient in gradients]
            request = _core.Request(ALLREDUCE, export(gradients), None, "sharded update")
        plan = self.plan(optimizer, gradients, factor)
        request.context = f"{len(self.params)} parameters"
        self.attach(plan, request, reduces=False)
        return plan, request

    def commit(self, optimizer: Any, plan: Plan) -> None:
        if self._kernel.counts_steps:
            for state, step in zip(plan.states, plan.steps, strict=True):
                state["step"] = step
        optimizer.state.update(plan.new_states)
        for position, settings in plan.idle_averages:
            pair = (self.params[position], self._averages[position])
            parts = export([self.own_part(position, each) for each in pair if each is not None])
            _core.adam_update(parts[:1], [None], [None], [None], [settings], averages=parts[1:])
        self._kernel.end_step(optimizer)
        note_writes(self._changed(plan))

    def whole_state(self, optimizer: Any) -> State:
        state: State = dict(optimizer.state)
        for position, param in enumerate(self.params):
            if param in state:
                state[param] = dict(self._whole_entries(position, state[param]))
        return state

    def gather_averages(self) -> None:
        for position, average in enumerate(self._averages):
            if average is not None and average.shape == self._shapes[position][0]:
                whole = self._empty(position, average.dtype).copy_(average.detach())
                self._gather(whole)
                average.detach().copy_(whole)

    def _computes(self) -> list[Tensor]:
        pairs = zip(self.params, self._copies, strict=True)
        return [param if copy is None else copy for param, copy in pairs]

    def _changed(self, plan: Plan) -> list[Tensor]:
        if len(plan.positions) == len(self.params):
            return self._written
        return _picked(self.params, plan.positions) + _picked(self._computes(), plan.positions)

    def _present_forms(self) -> bytes | None:
        try:
            forms, self._first_bytes = _core.forms_of(export(self._written), len(self.params))
            return forms
        except (_core.NeedsCopy, BufferError, RuntimeError):
            return None

    def _empty(self, position: int, dtype: torch.dtype) -> Tensor:
        """In the layout that the parameter had when it was cut."""
        return torch.empty_strided(*self._shapes[position], dtype=dtype, device="cpu")

    def _cut(self, position: int, key: str, value: Any) -> Any:
        param = self.params[position]
        if key == "step":
            return int(value)
        if not isinstance(value, Tensor):
            return value
        check_shapes({key: value}, position, param)
        dense = value.to_dense() if value.is_sparse else value
        return self.own_part(position, _laid_out_like(dense, param)).to(param.dtype, copy=True)

    def _whole_entries(self, position: int, state: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        if "step" in state:
            yield "step", self._kernel.saved_step(state["step"])
        for key, value in state.items():
            if isinstance(value, Tensor):
                whole = self._empty(position, value.dtype)
                self.own_part(position, whole).copy_(value)
                self._gather(whole)
                yield key, _laid_out_like(whole, self.params[position])
            elif key != "step":
                yield key, value

    def _gather(self, whole: Tensor) -> None:
        request = _core.Request(ALLREDUCE, export([whole]), None, "sharded state")
        _core.shard_gather(request)
        group_of(self.process_set).engine.run(request)


def _picked(items: list[T], positions: list[int]) -> list[T]:
    return items.copy() if len(positions) == len(items) else [items[i] for i in positions]


def _is_laid_out_like(tensor: Tensor, param: Tensor) -> bool:
    return not tensor.is_sparse and axis_order(tensor) == axis_order(param)


def _laid_out_like(tensor: Tensor, param: Tensor) -> Tensor:
    if _is_laid_out_like(tensor, param) and tensor.device == param.device and not tensor.is_neg():
        return tensor.detach()
    dense = tensor.to_dense() if tensor.is_sparse else tensor
    return torch.empty_like(param, dtype=tensor.dtype).copy_(dense.detach())
