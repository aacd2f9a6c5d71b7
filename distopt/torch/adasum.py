"""The step under `op=Adasum` (Maleki et al., 2021).

Each rank updates by its own gradients and its own optimizer state. What that has changed in a
parameter is combined over the ranks, tensor by tensor, and added to where the parameter was.
"""

import dataclasses
import functools
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from distopt.base.identity import distinct
from distopt.torch.compiling import untraced
from distopt.torch.gradients.allreduce import Allreduce, Flags
from distopt.torch.gradients.parameters import label_of
from distopt.torch.gradients.rule import Rule, Terms
from distopt.torch.memory import as_real
from distopt.torch.optimizer_tensors import has_other_weights, params_of
from distopt.torch.update import Evaluate, StepCall, Update, step_without_hooks


def check_combinable(optimizer: Optimizer) -> None:
    if has_other_weights(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} also writes copies or averages of the weights, which "
            "op=Adasum would leave different on each rank. Use op=Average, or a plain optimizer."
        )


class AdasumUpdate(Update):
    def step(self, call: StepCall, evaluate: Evaluate) -> Any:
        if not self._rule.is_alone:
            # Hooks see the step as a whole, and never this rank's own update.
            whole = Optimizer.profile_hook_step(functools.partial(self._combined, call.plain_step))
            call = call._replace(plain_step=functools.partial(whole, call.optimizer))
        return super().step(call, evaluate)

    @functools.cached_property
    def _rule(self) -> Rule:
        return dataclasses.replace(self._window.rule, is_local=False)

    @untraced
    def _combined(self, plain_step: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """If this raises, the parameters are as they were."""
        local = set(map(id, self._window.parameters.local))
        params = distinct(p for p in params_of(optimizer) if id(p) not in local)
        weights = [as_real(param.detach()) for param in params]
        changes = [
            weight.clone() if param.requires_grad or param.grad is not None else None
            for param, weight in zip(params, weights, strict=True)
        ]
        try:
            result = step_without_hooks(optimizer, plain_step, *args, **kwargs)
        finally:
            # An optimizer may give a parameter new memory.
            weights = [as_real(param.detach()) for param in params]
            for weight, start in zip(weights, changes, strict=True):
                if start is not None:
                    change = weight - start
                    weight.copy_(start)
                    weight.grad = start.copy_(change)
        self._combine(params, weights, changes)
        for weight in weights:
            if weight.grad is not None:
                weight.add_(weight.grad)
        return result

    def _combine(
        self, params: list[Tensor], weights: list[Tensor], changes: list[Tensor | None]
    ) -> None:
        """The changes travel as the gradients of `weights`."""
        names = self._window.parameters.names
        labels = [label_of(param, position, names) for position, param in enumerate(params)]
        purpose = self._exchange.purpose()
        Allreduce(self._rule, weights, labels, changes, True, purpose, Terms(), Flags()).run()
