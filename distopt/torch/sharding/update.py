"""The step of a sharded optimizer: reduce to the owners, update, gather."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from distopt import _core
from distopt.clipping import NoClip
from distopt.collectives.calls import require_same
from distopt.collectives.objects import allgather_object
from distopt.errors import DistoptError, MismatchError
from distopt.torch import handover
from distopt.torch.clipping import WholeGradients
from distopt.torch.compiling import untraced
from distopt.torch.fused.settings import check_scalar
from distopt.torch.gradients.exchange import Route
from distopt.torch.gradients.snapshot import Gradients
from distopt.torch.holders import holders_of, params_of
from distopt.torch.memory import axis_order
from distopt.torch.options import Options
from distopt.torch.replica.check import ReplicaCheck
from distopt.torch.sharding.gradients import ShardedGradients
from distopt.torch.sharding.kernels import kernel_for
from distopt.torch.sharding.layout import Layout
from distopt.torch.sharding.owners import Owners
from distopt.torch.sharding.parts import Parts, Plan, can_cut, check_shapes
from distopt.torch.sharding.safety import is_step_patched
from distopt.torch.update import Skipped, Update
from distopt.world.process_sets import group_of

_HALF_DONE = (
    "A sharded step failed halfway, so some parameters may be updated and others not. Load a "
    "checkpoint into the model and, with load_state_dict(), into the optimizer, on every rank."
)


class ShardedUpdate(Update):
    """The state is whole until the first step, and again from a load until the next step."""

    def __init__(
        self,
        optimizer: Any,
        names: dict[int, str],
        options: Options,
        replica: ReplicaCheck,
        is_copy: bool,
    ) -> None:
        super().__init__(optimizer, names, options, replica, is_copy)
        self.window.waits_for_step = True
        self._process_set = options.rule.process_set
        self._layout: Layout | None = None
        self._is_half_done = False
        self._is_checked = False  # the replica, in this step
        self._in_one_pass: _core.Request | None = None
        self._loss: Any = None  # the closure's, during a step

    @property
    def is_whole(self) -> bool:
        return self._layout is None

    @untraced
    def step(
        self, optimizer: Any, plain_step: Any, closure: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._refuse_if_half_done()
        self.begin()
        if has_closure := callable(closure):
            with torch.enable_grad():
                self._loss, closure = closure(), None
        args = (closure, *args) if closure is not None or args else ()
        try:
            layout = self._arrange(optimizer)
            if isinstance(layout, Parts):
                run = functools.partial(self._step_in_core, layout)
            else:
                run = functools.partial(self._step_by_owners, layout, plain_step)
            # Hooks see the step as a whole: all the groups before it, and all updates after it.
            result = Optimizer.profile_hook_step(run)(optimizer, *args, **kwargs)
            return self._loss if has_closure else result
        except Skipped:
            return self._loss
        finally:
            self._loss = None

    @contextlib.contextmanager
    def whole_state(self, optimizer: Any) -> Iterator[None]:
        """Inside, `optimizer.state` is that of an unsharded optimizer. All ranks enter."""
        self._refuse_if_half_done()
        own = optimizer.state
        if self._layout:
            self._meet("state_dict() of a sharded optimizer, which all ranks must call")
            self._layout.gather_averages()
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

    def check_load(self, optimizer: Any, state_dict: dict[str, Any]) -> None:
        if kernel_for(self.plain_class):
            keys = [key for group in state_dict["param_groups"] for key in group["params"]]
            for position, (key, param) in enumerate(zip(keys, params_of(optimizer), strict=False)):
                check_shapes(state_dict["state"].get(key, {}), position, param)

    def after_load(self) -> None:
        self._layout, self._is_half_done = None, False
        self.replica.share_state(True)

    def before_broadcast(self, optimizer: Any, root: int) -> None:
        ranks = self._process_set.ranks
        are_whole = allgather_object(self.is_whole, "optimizer state", self._process_set)
        if not any(are_whole):
            self._make_whole(optimizer)
        elif not are_whole[root]:
            raise DistoptError(
                f"Rank {ranks[are_whole.index(True)]} has loaded a state in place of its shard, so "
                f"the state of rank {ranks[root]} cannot be completed. Broadcast from the rank "
                "that loaded it."
            )
        elif self._layout:
            optimizer.state.clear()
            self.after_load()

    def _step_in_core(
        self, layout: Parts, optimizer: Any, closure: None = None, grad_clip_scale: Any = None
    ) -> None:
        factor = (
            1.0 if grad_clip_scale is None else check_scalar("grad_clip_scale", grad_clip_scale)
        )
        window, plans = self.window, list[Plan]()

        def in_one_pass(request: _core.Request, gradients: Gradients) -> None:
            plans.append(layout.plan(optimizer, gradients, float(factor)))
            layout.attach(plans[0], request, reduces=True)
            self._in_one_pass = request

        must_look_first = self.options.clip != NoClip() or self._may_overflow()
        if must_look_first:
            route = _route_to_owners(layout)
        else:
            route = Route("reduced and updated", in_one_pass, overwrites=False)
        with self._reduced(optimizer, layout, route) as gradients:
            if not self._is_fit(gradients):
                raise Skipped(None)
            if must_look_first or not window.took_route:
                plan, request = layout.update(optimizer, float(factor) * gradients.factor)
                with self._changing_parameters():
                    group_of(self._process_set).engine.run(request)
            else:
                [plan] = plans
            layout.commit(optimizer, plan)
            self.finish()

    def _step_by_owners(
        self, layout: Any, plain_step: Any, optimizer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._reduced(optimizer, layout, _route_to_owners(layout)) as gradients:
            if not self._is_fit(gradients):
                raise Skipped(None)
            applied = handover.factor_applied(optimizer, self.plain_class, gradients)
            with handover.hooks_set_aside(optimizer), applied, self._changing_parameters():
                result = layout.update(optimizer, lambda: plain_step(*args, **kwargs))
            self.finish()
            return result

    @contextlib.contextmanager
    def _reduced(self, optimizer: Any, layout: Layout, route: Route) -> Iterator[WholeGradients]:
        """Where the ranks' gradients differ in form, the exchange reduces them whole instead."""
        window = self.window
        window.route = route if len(window.params) == len(layout.params) else None
        window.took_route = False
        with contextlib.nullcontext() if self._is_checked else self.replica.riding(window):
            try:
                gradients = self._exchange(optimizer)
            except BaseException as error:
                was_running = self._in_one_pass is not None and not self._in_one_pass.declined
                self._is_half_done = was_running and not isinstance(error, MismatchError)
                raise
            finally:
                window.route = self._in_one_pass = None
        if window.took_route and route.overwrites:
            gradients = ShardedGradients(optimizer, gradients.factor, layout)
        updates = window.updates
        try:
            self._loss = self._reduce(self._loss)
            yield gradients
        finally:
            if isinstance(gradients, ShardedGradients):
                window.leave_parts(gradients.leftover(), is_over=window.updates > updates)
            else:
                gradients.settle()

    @contextlib.contextmanager
    def _changing_parameters(self) -> Iterator[None]:
        self._is_half_done = True
        yield
        self._is_half_done = False

    def _arrange(self, optimizer: Any) -> Layout:
        self._is_checked = False
        if self._layout and self._layout.fits(optimizer):
            return self._layout
        self._meet("the first sharded step after a load or change, which all ranks must make")
        self._make_whole(optimizer)
        kernel = None if is_step_patched(self.patched_step) else kernel_for(self.plain_class)
        is_fit = kernel is not None and can_cut(optimizer, kernel)
        forms = [(p.shape, p.dtype, h.requires_grad) for p, h in _pairs(optimizer)]
        own = (repr(forms), is_fit and repr(list(map(axis_order, params_of(optimizer)))))
        by_rank = allgather_object(own, "sharded layout", self._process_set)
        ranks = self._process_set.ranks
        if other := [ranks[i] for i, each in enumerate(by_rank) if each[0] != by_rank[0][0]]:
            raise MismatchError(
                f"The optimizer's parameters on rank {other[0]} differ from those on rank "
                f"{ranks[0]}, in shape, dtype or requires_grad. Build the same model on every rank."
            )
        self.replica.before_update(self.window)  # while the state is whole
        self._is_checked = True
        if kernel and is_fit and all(each == own for each in by_rank):
            self._layout = Parts(optimizer, self._process_set, kernel)
        else:
            self._layout = Owners(optimizer, self._process_set)
        averages = (id(average) for _, average in self._layout.extras if average is not None)
        self.replica.share_state(False, frozenset(averages))
        return self._layout

    def _make_whole(self, optimizer: Any) -> None:
        with self.whole_state(optimizer):
            whole = optimizer.state
        optimizer.state, self._layout = whole, None
        self.replica.share_state(True)

    def _meet(self, purpose: str) -> None:
        require_same(purpose, "", self._process_set)

    def _refuse_if_half_done(self) -> None:
        if self._is_half_done:
            raise DistoptError(_HALF_DONE)


def _pairs(optimizer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return zip(params_of(optimizer), holders_of(optimizer), strict=True)


def _route_to_owners(layout: Layout) -> Route:
    return Route("reduced to their owners", layout.reduce_only, overwrites=True)
