"""What happens to the gradients inside `step()`: exchange, look for overflow, clip."""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt import _core
from distopt.collectives.arguments import ALLREDUCE, Adasum
from distopt.errors import DistoptError
from distopt.torch import handover
from distopt.torch.clipping import PartlyLocalGradients, WholeGradients
from distopt.torch.compiling import untraced
from distopt.torch.gradients.member import Member
from distopt.torch.gradients.overlap import Overlap
from distopt.torch.memory import export, row_major_copy
from distopt.torch.options import Options
from distopt.torch.replica.check import ReplicaCheck
from distopt.torch.scaler import Scaler

_OVERFLOW_IN_ANOTHER_UNIT = (
    "The gradients are infinite or NaN. In float16 the cause can be a weight far above earlier "
    "ones: wrap the optimizer with loss_scale='dynamic', which skips such an update. Otherwise, "
    "look for a NaN in the loss or the data. No parameter was changed."
)


class Skipped(Exception):
    """Leaves the optimizer's own `step` from within its closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Update:
    """All that distopt keeps in an optimizer, under one name that no subclass will have."""

    def __init__(
        self,
        optimizer: Any,
        names: dict[int, str],
        options: Options,
        replica: ReplicaCheck,
        is_copy: bool,
    ) -> None:
        self.options, self.replica = options, replica
        self.plain_class: type = optimizer.__class__
        rule = dataclasses.replace(options.rule, is_local=options.rule.op is Adasum)
        overlap = Overlap(rule, options.grouping, is_possible=not options.shard)
        self.window = Member(
            optimizer, names, rule, options.passes_per_step, overlap, replica, is_copy
        )
        self.window.settings = options.describe_update()
        self.scaler = Scaler(options.loss_scale, options.loss_scale.initial)
        # A scheduler replaces `step` on the instance, where it would hide the new class's.
        self.patched_step: Callable[..., Any] | None = optimizer.__dict__.pop("step", None)
        self.stepped = False
        self.grad_norm: Tensor | None = None
        self._evaluations = 0
        self._during_step = contextlib.ExitStack()

    def step(
        self, optimizer: Any, plain_step: Any, closure: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self.begin()
        if callable(closure):
            args = (functools.partial(self._evaluate, optimizer, closure), *args)
        elif self._prepare(optimizer):
            args = (closure, *args) if closure is not None or args else ()
        else:
            return None
        try:
            result = plain_step(*args, **kwargs)
        except Skipped as skipped:
            return skipped.loss
        finally:
            self._release()
        self.finish()
        return result

    @property
    def is_whole(self) -> bool:
        """Whether this rank has all of the state. The next four matter only where it may not."""
        return True

    def whole_state(self, optimizer: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def gather_averages(self) -> None:
        pass

    def check_load(self, optimizer: Any, state_dict: dict[str, Any]) -> None:
        pass

    def after_load(self) -> None:
        self.replica.reset()

    def before_broadcast(self, optimizer: Any, root: int) -> None:
        pass

    @untraced
    def synchronize(self, in_step: bool) -> None:
        self.window.synchronize(in_step)
        if self.scaler.policy.skips_overflows and self.window.has_plain_passes:
            raise DistoptError(
                "This optimizer has a loss_scale, which loss.backward() does not apply. Call "
                "optimizer.backward(loss) instead, and use no GradScaler."
            )

    @untraced
    def begin(self) -> None:
        self.stepped, self.grad_norm, self._evaluations = False, None, 0

    @untraced
    def _prepare(self, optimizer: Optimizer) -> bool:
        """Makes the gradients ready. If they are unfit, ends the update and returns False."""
        gradients = self._exchange(optimizer)
        self.replica.before_update(self.window)
        return self._inspect(optimizer, gradients)

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """Calls a closure and then `_prepare`. Returns the loss of the whole batch."""
        is_moved = self._before_closure()
        return self._after_closure(optimizer, closure(), is_moved)

    @untraced
    def finish(self) -> None:
        self.stepped = True
        self.scaler = self.scaler.after_update(finite=True)
        self.window.end_update()

    @untraced
    def _release(self) -> None:
        self._during_step.close()

    @untraced
    def _before_closure(self) -> bool:
        """Returns whether the optimizer has moved each rank's weights apart on purpose."""
        self._release()
        return self.replica.is_moved_on_purpose(self.window)

    @untraced
    def _after_closure(self, optimizer: Optimizer, loss: Any, is_moved: bool) -> Any:
        gradients = self._exchange(optimizer)
        if self._evaluations:
            self.replica.within_update(self.window)
        else:
            self.replica.before_update(self.window, abstains=is_moved)
        loss = self._reduce(loss)
        self._evaluations += 1
        if self._inspect(optimizer, gradients):
            return loss
        if self._evaluations == 1:
            raise Skipped(loss)
        raise DistoptError(
            f"Call {self._evaluations} of the closure overflowed or had no weight, and the "
            "optimizer may have moved the parameters already, so the step cannot be skipped. "
            "Reload a checkpoint, and use this optimizer with float32 or bfloat16."
        )

    def _exchange(self, optimizer: Optimizer) -> WholeGradients:
        window = self.window
        window.keeps_scale = handover.wants_scaled_gradients(optimizer)
        try:
            self.synchronize(in_step=True)
        finally:
            window.keeps_scale = False
        factor, window.kept_scale = 1 / window.kept_scale, 1.0
        if window.local_params and not window.rule.is_alone:
            return PartlyLocalGradients(optimizer, factor, window.local_params, window.rule.ranks)
        return WholeGradients(optimizer, factor)

    def _inspect(self, optimizer: Optimizer, gradients: WholeGradients) -> bool:
        if is_fit := self._is_fit(gradients):
            applied = handover.factor_applied(optimizer, self.plain_class, gradients)
            self._during_step.enter_context(applied)
        return is_fit

    @torch.no_grad()
    def _is_fit(self, gradients: WholeGradients) -> bool:
        """Clips the gradients, or ends the update."""
        window = self.window
        if window.total_weight == 0:
            window.end_update()
            return False
        if (weighting := window.weighting) and self._may_overflow() and not gradients.are_finite():
            self.grad_norm = gradients.norm()
            gradients.settle()
            source: Any = window.source_of_passes()
            window.end_update()
            if not weighting.scale:
                raise DistoptError(_OVERFLOW_IN_ANOTHER_UNIT)
            self._note_overflow(source and source._distopt, weighting.scale)
            return False
        try:
            self.options.clip.apply(gradients)
        except BaseException:
            gradients.settle()
            raise
        self.grad_norm = gradients.first_norm
        return True

    def _may_overflow(self) -> bool:
        """Whether the passes were scaled up: by a loss scale, or by a unit that lagged."""
        weighting, unit = self.window.weighting, self.window.unit
        return bool(weighting and (weighting.scale or weighting.multiplier * unit.wanted > 1))

    def _note_overflow(self, source: "Update | None", scale: float) -> None:
        """The scale falls once, however many optimizers its passes have reached."""
        if source and source.scaler.policy.is_dynamic:
            if source.scaler.scale >= scale:
                source.scaler = source.scaler.after_update(finite=False)
        else:
            self.scaler = self.scaler.after_update(finite=False)

    def _reduce(self, loss: Any) -> Any:
        """A line search branches on the loss, so all must see the one that fits the gradient."""
        window, weighting = self.window, self.window.weighting
        if not isinstance(loss, Tensor | numbers.Real) or window.rule.is_alone:
            return loss
        given = loss if isinstance(loss, Tensor) else torch.tensor(float(loss), dtype=torch.float64)
        total = row_major_copy(given).double()
        weight = window.weight_by_source[weighting.source] if weighting else 1
        total = total * weight if weight else torch.zeros_like(total)
        request = _core.Request(ALLREDUCE, export([total]), None, "loss", window.rule.op)
        request.tally, request.weighted = (weight, 0, 0, 0), weighting is not None
        request.over_active = True
        window.rule.group.engine.run(request)
        return total.to(given) if given is loss else total.item()
