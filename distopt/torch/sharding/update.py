"""The step of a sharded optimizer: reduce to the owners, update, gather."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt import _core
from distopt.base.errors import DistoptError, MismatchError
from distopt.collectives.calls import require_same
from distopt.collectives.objects import allgather_object
from distopt.torch.clipping import WholeGradients
from distopt.torch.compiling import untraced
from distopt.torch.fused.settings import check_scalar
from distopt.torch.gradients.allreduce import Route
from distopt.torch.gradients.exchange import Demand, Exchange, Outcome
from distopt.torch.gradients.snapshot import Gradients
from distopt.torch.memory import axis_order
from distopt.torch.optimizer_tensors import params_of, with_compute_params
from distopt.torch.replica.check import ReplicaCheck
from distopt.torch.sharding.gradients import ShardedGradients
from distopt.torch.sharding.kernels import kernel_for
from distopt.torch.sharding.layout import Layout
from distopt.torch.sharding.leftovers import Leftovers
from distopt.torch.sharding.owners import Owners
from distopt.torch.sharding.parts import Parts, Plan, can_cut, check_shapes
from distopt.torch.sharding.swa_guard import SwaGuard
from distopt.torch.update import Evaluate, StepCall, Update, step_without_hooks, with_closure
from distopt.world.process_sets import group_of

_ROUNDING = 1e-4  # between the norms that unlike processors find
_HALF_DONE = (
    "A sharded step failed halfway, so some parameters may be updated and others not. Load a "
    "checkpoint into the model and, with load_state_dict(), into the optimizer, on every rank."
)


@dataclass
class _Step:
    """What one step has come to so far."""

    factor: float  # the script's own, on the gradients
    gradients: WholeGradients | None = None
    plan: Plan | None = None  # of an update that goes with the exchange
    request: _core.Request | None = None
    is_applied: bool = False


class ShardedUpdate(Update):
    """The state is whole until the first step, and again from a load until the next step."""

    def __init__(self, optimizer: Any, replica: ReplicaCheck, exchange: Exchange) -> None:
        super().__init__(optimizer, exchange)
        self._window.waits_for_step = True
        self._replica, self._process_set = replica, exchange.rule.process_set
        self._kernel = None if self.patched_step else kernel_for(self.plain_class)
        self._layout: Layout | None = None
        self._is_half_done = False
        self._step, self._leftovers = _Step(1.0), Leftovers()
        self._swa_guard = SwaGuard(optimizer)

    @untraced
    def step(self, call: StepCall, evaluate: Evaluate) -> Any:
        self._refuse_if_half_done()
        # The exchange may be the update too, so hooks go around both.
        run = Optimizer.profile_hook_step(functools.partial(self._run, call.plain_step, evaluate))
        try:
            return run(call.optimizer, *with_closure(call.closure, call.args), **call.kwargs)
        finally:
            self._step = _Step(1.0)

    def _run(
        self,
        plain_step: Any,
        evaluate: Evaluate,
        optimizer: Any,
        /,
        closure: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        step = self._step = _Step(_factor_in(*args, **kwargs) if self._kernel else 1.0)
        if args or kwargs:
            self._require_same_numbers([step.factor] if self._kernel else [*args, *kwargs.values()])
        with torch.enable_grad():
            loss = evaluate()
        layout, result = self._layout, None
        assert step.gradients
        if isinstance(layout, Owners):
            args = with_closure(None if callable(closure) else closure, args)
            own_step = functools.partial(step_without_hooks, optimizer, plain_step, *args, **kwargs)
            with self._changing_parameters():
                result = layout.update(optimizer, own_step)
        elif isinstance(layout, Parts):
            if step.plan is None:
                step.plan, request = layout.update(optimizer, step.factor * step.gradients.factor)
                with self._changing_parameters():
                    group_of(self._process_set).engine.run(request)
            layout.commit(optimizer, step.plan)
        step.is_applied = True
        if layout:
            self._swa_guard.note_step(layout)
        return loss if callable(closure) else result

    def demand(self, optimizer: Any, is_inspected: bool) -> Demand:
        """Where the ranks' gradients differ in form, the exchange reduces them whole instead."""
        layout, step = self._arrange(optimizer), self._step

        def in_one_pass(request: _core.Request, gradients: Gradients) -> None:
            assert isinstance(layout, Parts)
            step.plan = layout.plan(optimizer, gradients, step.factor)
            layout.attach(step.plan, request, reduces=True)
            step.request = request

        if is_inspected or isinstance(layout, Owners) or self._exchange.overlap.is_on:
            route = Route("reduced to their owners", layout.reduce_only, True, layout.scatter)
        else:
            route = Route("reduced and updated", in_one_pass, overwrites=False)
        # The update would overwrite a weight that differs before the check has come to it.
        self._replica.first_bytes = layout.first_bytes() if self._window.may_read() else None
        demand = super().demand(optimizer, is_inspected)
        parameters = self._window.parameters
        is_only_user = (
            len(parameters.exchanged) == len(layout.params) and not parameters.is_shared()
        )
        return demand._replace(route=route) if is_only_user else demand

    def exchange(self, synchronize: Callable[[Demand], Outcome], demand: Demand) -> Outcome:
        try:
            outcome = synchronize(demand)
        except BaseException as error:
            was_running = (request := self._step.request) is not None and not request.declined
            self._is_half_done = was_running and not isinstance(error, MismatchError)
            raise
        if outcome.route is None:
            self._step.plan = None
        return outcome

    @contextlib.contextmanager
    def gradients(self, optimizer: Any, outcome: Outcome) -> Iterator[WholeGradients]:
        step, window, updates = self._step, self._window, self._window.updates
        if not (self._layout and outcome.route and outcome.route.overwrites):
            with super().gradients(optimizer, outcome) as step.gradients:
                yield step.gradients
            return
        step.gradients = parts = ShardedGradients(optimizer, 1 / outcome.kept_scale, self._layout)
        try:
            yield parts
        finally:
            is_complete = step.is_applied or window.updates != updates
            window.leave_parts(self._leftovers.leave(parts, is_complete))
            if not is_complete:
                window.fail_pass()

    def applying(
        self, optimizer: Any, gradients: WholeGradients
    ) -> contextlib.AbstractContextManager[None]:
        is_in_core = isinstance(self._layout, Parts)  # whose kernel takes the factor
        return contextlib.nullcontext() if is_in_core else super().applying(optimizer, gradients)

    @property
    def is_whole(self) -> bool:
        return self._layout is None

    @contextlib.contextmanager
    def whole_state(self, optimizer: Any) -> Iterator[None]:
        """Inside, `optimizer.state` is that of an unsharded optimizer. All ranks enter."""
        self._refuse_if_half_done()
        own = optimizer.state
        if self._layout:
            self._meet("state_dict() of a sharded optimizer, which all ranks must call")
            self._layout.gather_averages()
            self._swa_guard.note_whole()
            optimizer.state = defaultdict(dict, self._layout.whole_state(optimizer))
        try:
            yield
        finally:
            optimizer.state = own

    def gather_averages(self) -> None:
        self._refuse_if_half_done()
        if self._layout:
            self._meet("gather_averages(), which all ranks must call")
            self._layout.gather_averages()
            self._swa_guard.note_whole()

    def check_load(self, optimizer: Any, state_dict: dict[str, Any]) -> None:
        if kernel_for(self.plain_class):
            keys = [key for group in state_dict["param_groups"] for key in group["params"]]
            for position, (key, param) in enumerate(zip(keys, params_of(optimizer), strict=False)):
                check_shapes(state_dict["state"].get(key, {}), position, param)

    def after_load(self) -> None:
        self._layout, self._is_half_done = None, False
        self._swa_guard.note_whole()
        self._replica.share_state(True)

    def before_broadcast(self, optimizer: Any, root_rank: int) -> None:
        ranks = self._process_set.ranks
        are_whole = allgather_object(self.is_whole, "optimizer state", self._process_set)
        if not any(are_whole):
            self._make_whole(optimizer)
        elif root_rank in ranks and not are_whole[ranks.index(root_rank)]:
            raise DistoptError(
                f"Rank {ranks[are_whole.index(True)]} has loaded a state in place of its shard, so "
                f"the state of rank {root_rank} cannot be completed. Broadcast from the rank "
                "that loaded it."
            )
        elif self._layout:
            optimizer.state.clear()
            self.after_load()

    @contextlib.contextmanager
    def _changing_parameters(self) -> Iterator[None]:
        self._is_half_done = True
        yield
        self._is_half_done = False

    def _arrange(self, optimizer: Any) -> Layout:
        if self._layout and self._layout.fits(optimizer):
            return self._layout
        self._meet("the first sharded step after a load or change, which all ranks must make")
        self._make_whole(optimizer)
        kernel = self._kernel
        is_fit = kernel is not None and can_cut(optimizer, kernel)
        forms = [(p.shape, p.dtype, h.requires_grad) for p, h in with_compute_params(optimizer)]
        own = (repr(forms), is_fit and repr(list(map(axis_order, params_of(optimizer)))))
        by_rank = allgather_object(own, "sharded layout", self._process_set)
        ranks = self._process_set.ranks
        if other := [ranks[i] for i, each in enumerate(by_rank) if each[0] != by_rank[0][0]]:
            raise MismatchError(
                f"The optimizer's parameters on rank {other[0]} differ from those on rank "
                f"{ranks[0]}, in shape, dtype or requires_grad. Build the same model on every rank."
            )
        self._replica.check_ahead(self._window)  # while the state is whole
        if kernel and is_fit and all(each == own for each in by_rank):
            self._layout = Parts(optimizer, self._process_set, kernel)
        else:
            self._layout = Owners(optimizer, self._process_set)
        averages = (id(average) for _, average in self._layout.extras if average is not None)
        self._replica.share_state(False, frozenset(averages))
        return self._layout

    def _require_same_numbers(self, arguments: list[Any]) -> None:
        """Each rank applies its own to its part, which the replica's check cannot see."""
        own = [
            float(each)
            for each in arguments
            if isinstance(each, Real) or (isinstance(each, Tensor) and each.numel() == 1)
        ]
        by_rank = allgather_object(own, "the arguments of step()", self._process_set)
        for numbers in zip_longest(*by_rank, fillvalue=1.0):
            if max(numbers) - min(numbers) > _ROUNDING * max(map(abs, numbers)):
                raise MismatchError(
                    "An argument of step() such as grad_clip_scale differs between the ranks, from "
                    f"{min(numbers):g} to {max(numbers):g}. With shard=True the gradients are each "
                    "rank's own until step(): use clip=, or call synchronize() before you measure "
                    "them. No parameter was changed."
                )

    def _make_whole(self, optimizer: Any) -> None:
        with self.whole_state(optimizer):
            whole = optimizer.state
        optimizer.state, self._layout = whole, None
        self._replica.share_state(True)

    def _meet(self, purpose: str) -> None:
        require_same(purpose, "", self._process_set)

    def _refuse_if_half_done(self) -> None:
        if self._is_half_done:
            raise DistoptError(_HALF_DONE)


def _factor_in(grad_clip_scale: Any = None) -> float:
    """The one further argument of a step that the core has a kernel for."""
    if grad_clip_scale is None:
        return 1.0
    return float(check_scalar("grad_clip_scale", grad_clip_scale))
