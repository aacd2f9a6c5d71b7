"""The last stage: the optimizer's own step. Sharding, Adasum and DiLoCo have subclasses."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from distopt.base.errors import DistoptError
from distopt.torch import update_factor
from distopt.torch.clipping import PartlyLocalGradients, WholeGradients
from distopt.torch.gradients.exchange import Demand, Exchange, Outcome
from distopt.torch.optimizer_tensors import with_compute_params
from distopt.training.memory import Memory

Evaluate = Callable[[], Any]


class StepCall(NamedTuple):
    """The script's call of `step()`."""

    optimizer: Any
    plain_step: Callable[..., Any]
    closure: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Skipped(Exception):
    """Leaves the optimizer's own `step`, also from within its closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Update:
    """The pipeline calls `step`, and from within its `evaluate` the next four, in their order."""

    def __init__(self, optimizer: Any, exchange: Exchange) -> None:
        self.plain_class: type = optimizer.__class__
        is_patched = is_step_patched(optimizer)
        patch = vars(optimizer).pop("step", None)  # which would hide the new class's
        self.patched_step = patch if is_patched else None
        self._exchange, self._window = exchange, exchange.window
        self.memory = exchange.feedback.reducer.memory if exchange.feedback else Memory()

    def step(self, call: StepCall, evaluate: Evaluate) -> Any:
        if callable(call.closure):
            return call.plain_step(evaluate, *call.args, **call.kwargs)
        evaluate()
        return call.plain_step(*with_closure(call.closure, call.args), **call.kwargs)

    def demand(self, optimizer: Any, is_inspected: bool) -> Demand:
        """`is_inspected` if a clip or a search for overflows comes before the update."""
        return Demand(keeps_scale=update_factor.wants_scaled_gradients(optimizer))

    def exchange(self, synchronize: Callable[[Demand], Outcome], demand: Demand) -> Outcome:
        return synchronize(demand)

    @contextlib.contextmanager
    def gradients(self, optimizer: Any, outcome: Outcome) -> Iterator[WholeGradients]:
        """As the exchange has left them. Afterwards, `p.grad` holds what was done to them."""
        rule, local = self._window.rule, self._window.parameters.local
        factor = 1 / outcome.kept_scale
        if local and not rule.is_alone:
            gradients: WholeGradients = PartlyLocalGradients(optimizer, factor, local, rule.ranks)
        else:
            gradients = WholeGradients(optimizer, factor)
        try:
            yield gradients
        finally:
            gradients.settle()

    def applying(
        self, optimizer: Any, gradients: WholeGradients
    ) -> contextlib.AbstractContextManager[None]:
        """The optimizer's step goes inside."""
        return update_factor.factor_applied(optimizer, self.plain_class, gradients)

    def check_grad_scaler(self, optimizer: Any) -> None:
        """Before a step that a `GradScaler` has called."""
        if any(param is not compute for param, compute in with_compute_params(optimizer)):
            raise DistoptError(
                "A GradScaler does not see the gradients of compute_params, so it has neither "
                "unscaled nor checked them. Use loss_scale='dynamic'. No parameter was changed."
            )
        if self._exchange.feedback and not self._window.rule.is_alone:
            self._exchange.feedback.check_grad_scaler()

    def merge(self, optimizer: Any, weight: float) -> None:
        """Makes equal what is not yet, once the memory is. This rank's weights count so much."""

    # The state, which only a sharded optimizer does not have whole.

    @property
    def is_whole(self) -> bool:
        return True

    def whole_state(self, optimizer: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def gather_averages(self) -> None:
        pass

    def check_load(self, optimizer: Any, state_dict: dict[str, Any]) -> None:
        pass

    def after_load(self) -> None:
        pass

    def before_broadcast(self, optimizer: Any, root_rank: int) -> None:
        pass


def with_closure(closure: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Some optimizers take none."""
    return (closure, *args) if closure is not None or args else ()


def is_step_patched(optimizer: Any) -> bool:
    """Whether the instance has a `step` of its own. A scheduler's only notes the call."""
    if (patch := vars(optimizer).get("step")) is None:
        return False
    leads_to_class = getattr(patch, "__wrapped__", None) is type(optimizer).step
    return not (leads_to_class and hasattr(patch, "_wrapped_by_lr_sched"))


def step_without_hooks(optimizer: Any, plain_step: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a step that is only a part of what the hooks are to see."""
    if inspect.ismethod(plain_step) and getattr(plain_step, "hooked", False):
        plain_step, args = plain_step.__wrapped__, (optimizer, *args)  # type: ignore[attr-defined]
    # A subclass or a patch reaches a step that would run them again.
    names = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    tables = {name: getattr(optimizer, name, {}) for name in names}
    vars(optimizer).update({name: {} for name in names})
    try:
        return plain_step(*args, **kwargs)
    finally:
        vars(optimizer).update(tables)
