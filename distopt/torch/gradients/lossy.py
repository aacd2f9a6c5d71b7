"""The exchange under `Compression.int8` and `Compression.powersgd`."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.torch.gradients.allreduce import Allreduce, Form
from distopt.torch.gradients.window import Window
from distopt.torch.host_arrays import as_arrays
from distopt.torch.memory import axis_order, overlapping
from distopt.training.lossy import LossyReducer


class ErrorFeedback:
    """What an exchange has left out counts only if an update uses its result.

    The script may clear the gradients instead, as a `GradScaler` does after an overflow.
    """

    def __init__(
        self, reducer: LossyReducer, window: Window, list_attached: Callable[[], Iterable[object]]
    ) -> None:
        self.reducer, self._window, self._list_attached = reducer, window, list_attached
        window.hooks.announce_passes()

    def adapt(self, allreduce: Allreduce, kept_scale: float) -> Allreduce:
        window, scaler = self._window, self.grad_scaler()
        if not window.holds_reduced:
            self.reducer.memory.drop_drafts()
        held = {id(param): position for position, param in enumerate(window.parameters.held)}
        return LossyAllreduce(
            **vars(allreduce),
            reducer=self.reducer,
            keys=[held[id(param)] for param in allreduce.params],
            scale=kept_scale * (scaler.get_scale() if scaler else 1.0),
        )

    def check_grad_scaler(self) -> None:
        """Once one has been seen to step the optimizer."""
        if not self.grad_scaler():
            raise DistoptError(
                f"{self._window.rule.compression!r} carries a part of each gradient over to the "
                "next update, so it must know the GradScaler's scale. Call "
                "optimizer.attach(scaler), or use loss_scale='dynamic'. No parameter was changed."
            )

    def grad_scaler(self) -> GradScaler | None:
        return next((each for each in self._list_attached() if isinstance(each, GradScaler)), None)


@dataclasses.dataclass(kw_only=True)
class LossyAllreduce(Allreduce):
    """A request without data first finds the ranks' total weight. Sparse gradients stay exact."""

    reducer: LossyReducer
    keys: list[int]  # by which the reducer knows each parameter
    scale: float  # that the results are to carry

    def try_directly(self, plan: str = "") -> bool:
        if self.rule.is_alone:
            return super().try_directly(plan)
        present = {i: each for i, each in enumerate(self.gradients) if each is not None}
        is_direct = (
            self.are_plain
            and all(_is_fit(each) and axis_order(each) is not None for each in present.values())
            and not any(overlapping(self.gradients))
        )
        which = f"gradients {_core.fingerprint(list(present)):x}" if is_direct else "copies"
        request = self._request([], False)
        request.context, request.tentative = f"{self.purpose}{plan}, with {which}", True
        self.rule.group.engine.run(request)
        if request.declined or not is_direct:
            return False
        self.read_sums(request)
        self._reduce_lossily(present)
        return True

    def _reduce(self, dense: dict[int, Tensor], forms: dict[int, Form]) -> dict[int, Tensor]:
        lossy = {
            i: each.clone(memory_format=torch.contiguous_format)
            for i, each in dense.items()
            if not forms[i].sparse_dims and _is_fit(each)
        }
        exact = super()._reduce({i: each for i, each in dense.items() if i not in lossy}, forms)
        self._reduce_lossily(lossy)
        return exact | lossy

    def _reduce_lossily(self, gradients: dict[int, Tensor]) -> None:
        if self.total_weight:
            factor = self.active_ranks / (self.total_weight * (self.terms.multiplier or 1))
            by_key = {self.keys[position]: each for position, each in gradients.items()}
            with as_arrays(by_key, keeps_float64=False) as arrays:
                self.reducer.reduce(arrays, factor, self.scale)


def attach_grad_scaler(optimizer: Any, scaler: GradScaler | None) -> None:
    """For a library that makes the scaler by itself. All ranks call this."""
    feedback = optimizer._distopt.exchange.feedback
    if scaler and feedback and not feedback.grad_scaler():
        optimizer.attach(scaler)


def _is_fit(gradient: Tensor) -> bool:
    return gradient.layout is torch.strided and gradient.is_floating_point()
