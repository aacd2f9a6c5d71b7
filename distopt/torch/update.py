"""What happens to the gradients inside `step()`: exchange, look for overflow, clip."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt import _core
from distopt.clipping import Clip
from distopt.collectives.arguments import ALLREDUCE
from distopt.errors import DistoptError
from distopt.torch.clipping import WholeGradients
from distopt.torch.compiling import untraced
from distopt.torch.gradients.schedule import Member
from distopt.torch.scaler import Scaler
from distopt.torch.tensors import export, row_major_copy
from distopt.world.process_sets import group_of


class Skipped(Exception):
    """Leaves the optimizer's own `step` from within its closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Update:
    def __init__(self, window: Member, clip: Clip, scaler: Scaler) -> None:
        self.window = window
        self.clip = clip
        self.scaler = scaler
        self.stepped = False
        self.grad_norm: Tensor | None = None
        self._evaluations = 0

    @untraced
    def begin(self) -> None:
        self.stepped, self.grad_norm, self._evaluations = False, None, 0

    @untraced
    def synchronize(self, in_step: bool) -> None:
        self.window.synchronize(in_step)
        if self.scaler.policy.skips_overflows and self.window.has_plain_passes:
            raise DistoptError(
                "This optimizer has a loss_scale, which loss.backward() does not apply. Call "
                "optimizer.backward(loss) instead, and use no GradScaler."
            )

    @untraced
    def prepare(self, optimizer: Optimizer) -> bool:
        """Makes the gradients ready. If they are unfit, ends the update and returns False."""
        self.synchronize(in_step=True)
        return self._inspect(optimizer)

    @untraced
    def finish(self) -> None:
        self.stepped = True
        self.scaler = self.scaler.after_update(finite=True)
        self.window.end_update()

    @untraced
    def after_closure(self, optimizer: Optimizer, loss: Any) -> Any:
        """`prepare`, for each call of a closure. Returns the loss of the whole batch."""
        self.synchronize(in_step=True)
        loss = None if loss is None else self._reduce(loss)
        self._evaluations += 1
        if self._inspect(optimizer):
            return loss
        if self._evaluations == 1:
            raise Skipped(loss)
        raise DistoptError(
            f"Call {self._evaluations} of the closure overflowed or had no weight, and the "
            "optimizer may have moved the parameters already, so the step cannot be skipped. "
            "Reload a checkpoint, and use this optimizer with float32 or bfloat16."
        )

    @torch.no_grad()
    def _inspect(self, optimizer: Optimizer) -> bool:
        window = self.window
        if window.total_weight == 0:
            window.end_update()
            return False
        gradients = WholeGradients(optimizer)
        if window.weighting and window.weighting.is_scaled and not gradients.are_finite():
            self.grad_norm = gradients.norm()
            window.end_update()
            self.scaler = self.scaler.after_update(finite=False)
            return False
        self.clip.apply(gradients)
        self.grad_norm = gradients.first_norm
        return True

    def _reduce(self, loss: Any) -> Any:
        """A line search branches on the loss, so all must see the one that fits the gradient."""
        window, weighting = self.window, self.window.weighting
        given = loss if isinstance(loss, Tensor) else torch.tensor(float(loss), dtype=torch.float64)
        total = row_major_copy(given).double()
        weight = window.weight_by_source[weighting.source] if weighting else 1
        total = total * weight if weight else torch.zeros_like(total)
        request = _core.Request(ALLREDUCE, export([total]), None, "loss", window.rule.op)
        request.tally, request.weighted = (weight, 0, 0, 0), weighting is not None
        group_of(window.rule.process_set).engine.run(request)
        return total.to(given) if given is loss else total.item()
