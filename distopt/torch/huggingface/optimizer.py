"""What `prepare()` makes of a wrapped optimizer."""

import dataclasses
import math
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor

from distopt.base.attributes import replaced
from distopt.torch.optimizer import DistributedOptimizer
from distopt.training.clipping import Clip, ClipNorm, Gradients


@dataclasses.dataclass(frozen=True)
class _InTurn(Clip):
    first: Clip
    second: Clip

    def apply(self, gradients: Gradients) -> None:
        self.first.apply(gradients)
        self.second.apply(gradients)


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    optimizer: DistributedOptimizer
    _promised: tuple[Clip, Tensor] | None = None

    def clip_in_step(self, max_norm: float) -> Tensor:
        """Has the next step clip, which needs no whole gradient and no pass over it of its own.

        That step fills in the norm that this returns.
        """
        norm = torch.full((), math.nan, device=self.accelerator_state.device)
        self._promised = ClipNorm(max_norm), norm
        return norm

    def merge(self) -> None:
        self.optimizer.merge()

    def step(self, closure: Any = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        pipeline, promised, self._promised = self.optimizer._distopt, self._promised, None
        options = pipeline.options
        if promised:
            options = dataclasses.replace(options, clip=_InTurn(promised[0], options.clip))
        with replaced(pipeline, "options", options):
            super().step(closure)
        if promised and pipeline.grad_norm is not None:
            promised[1].copy_(pipeline.grad_norm)
        if self.scaler is None:
            # Schedulers wait after an overflow, as they do for a GradScaler.
            self._is_overflow = not pipeline.stepped and pipeline.grad_norm is not None
