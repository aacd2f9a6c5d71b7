"""The step under `local_steps=DiLoCo(...)`, and `merge()`."""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.base.attributes import replaced
from distopt.base.errors import DistoptError
from distopt.collectives.objects import allgather_object
from distopt.torch.compiling import untraced
from distopt.torch.gradients.exchange import Exchange
from distopt.torch.host_arrays import as_arrays
from distopt.torch.optimizer_state import broadcast_optimizer_state
from distopt.torch.optimizer_tensors import has_other_weights, params_of
from distopt.torch.replica.check import ReplicaCheck
from distopt.torch.state import broadcast_tensors
from distopt.torch.tensors import has_plain_values
from distopt.torch.update import Evaluate, Skipped, StepCall, Update
from distopt.training.active import Table
from distopt.training.diloco import Claim, OuterLoop
from distopt.training.merging import average
from distopt.world.process_sets import global_process_set

_KEEPS_COPIES = (
    "{} also keeps copies or averages of the weights, which an outer step would leave behind. Drop "
    "local_steps, or use a plain optimizer."
)


def check_outer_steps(optimizer: Optimizer) -> None:
    if has_other_weights(optimizer):
        raise ValueError(_KEEPS_COPIES.format(type(optimizer).__name__))


def _refuse_copies(optimizer: Optimizer, params: Iterable[Tensor]) -> None:
    """Those in its state, from which its next update would undo the outer step."""
    for param in params:
        for kept in optimizer.state.get(param, {}).values():
            is_alike = isinstance(kept, Tensor) and kept.shape == param.shape and kept.numel() > 1
            is_alike = is_alike and not kept.is_sparse
            if is_alike and torch.equal(kept.to(param), param) and param.any():
                raise DistoptError(_KEEPS_COPIES.format(type(optimizer).__name__))


class DiLoCoUpdate(Update):
    def __init__(
        self, optimizer: Any, replica: ReplicaCheck, loop: OuterLoop, exchange: Exchange
    ) -> None:
        super().__init__(optimizer, exchange)
        self.memory, self._replica, self._loop = loop.memory, replica, loop
        self._claim, self._has_made_outer_step = Claim(), False
        # A script may freeze what it has just differentiated, as GANs do.
        self._trainable = {id(param) for param in params_of(optimizer) if param.requires_grad}

    def step(self, call: StepCall, evaluate: Evaluate) -> Any:
        """A skipped update counts too, or a worker would miss the others' outer step."""
        self._before_update(call.optimizer)
        items, trained = 0.0, np.zeros(0, bool)

        def evaluate_and_note() -> Any:
            """A hook, or the optimizer's own step, may clear the gradients."""
            nonlocal items, trained
            loss, total = evaluate(), self._window.total_weight
            items = 1.0 if total is None else total / self._window.rule.process_set.size()
            params = params_of(call.optimizer)
            trained = np.array([param.grad is not None for param in params])
            self._claim.renew(compress(params, trained))
            return loss

        try:
            result = super().step(call, evaluate_and_note)
        except Skipped:
            self._after_update(call.optimizer, 0.0, np.zeros(len(params_of(call.optimizer)), bool))
            raise
        self._after_update(call.optimizer, items, trained)
        return result

    def check_grad_scaler(self, optimizer: Any) -> None:
        raise DistoptError(
            "A GradScaler leaves out step() on the worker that has overflowed, which would then "
            "miss the others' outer step. With local_steps, use loss_scale='dynamic'. No "
            "parameter was changed."
        )

    def merge(self, optimizer: Any, weight: float) -> None:
        self._replica.take_observed()
        own = self._replica.parts.list_slots()
        by_rank = allgather_object(list(own), "merge()")  # one may have run a module alone
        common = set(own).intersection(*by_rank)
        slots = [own[key] for key in by_rank[0] if key in common]
        tensors = [*self._shared(optimizer).values(), *(slot.read() for slot in slots)]
        tensors = list(filter(has_plain_values, tensors))
        floats = [each for each in tensors if each.is_floating_point() or each.is_complex()]
        with as_arrays(dict(enumerate(floats)), keeps_float64=True) as arrays:
            average(list(arrays.values()), weight, global_process_set)
        counts = [each for each in tensors if not (each.is_floating_point() or each.is_complex())]
        broadcast_tensors(counts, ["a buffer"] * len(counts), 0, "merge()", global_process_set)
        with replaced(self.memory, "arrays", {}):  # which is equal already
            broadcast_optimizer_state(optimizer, 0)
        self._replica.note_agreement()

    @untraced
    def _before_update(self, optimizer: Any) -> None:
        if self._window.rule.is_alone:  # so that no check does it
            self._replica.take_observed()
        shared, lacks_anchor = self._shared(optimizer), self._loop.lacks_anchor
        self._trainable.update(
            id(p) for p in shared.values() if p.requires_grad or p.grad is not None
        )
        if new := {i: p for i, p in shared.items() if id(p) in self._trainable and lacks_anchor(i)}:
            with as_arrays(new, keeps_float64=True) as weights:
                self._loop.anchor(weights)

    @untraced
    def _after_update(self, optimizer: Any, items: float, trained: Table) -> None:
        params, is_due = params_of(optimizer), self._loop.count(items, trained)
        if not self._has_made_outer_step:  # a copy may equal its weight only at some updates
            _refuse_copies(optimizer, self._shared(optimizer).values())
        if is_due:
            self._has_made_outer_step = True
            due = {position: params[position] for position in self._loop.due_positions()}
            _refuse_copies(optimizer, due.values())
            with as_arrays(due, keeps_float64=True) as weights:
                self._loop.step(weights)

    def _shared(self, optimizer: Any) -> dict[int, Tensor]:
        """By position. A parameter that is listed twice has the first."""
        seen, shared = set(self._replica.parts.held.local_ids), {}
        for position, param in enumerate(params_of(optimizer)):
            if id(param) not in seen:
                seen.add(id(param))
                shared[position] = param
        return shared
