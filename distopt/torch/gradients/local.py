"""The gradients of local parameters, which are divided like the others but do not travel."""

import weakref

import torch
from torch import Tensor

from distopt.torch.gradients.parameters import Parameters
from distopt.torch.gradients.snapshot import first_nonzero


class LocalGradients:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._divisor: float | None = None  # of the last exchange
        self._is_divided = False
        # By their parameters' `id`, those that the last update used, until a pass or an exchange.
        self._used: dict[int, tuple[weakref.ref[Tensor], int]] | None = None

    def hold_values(self) -> bool:
        gradients = [param.grad for param in self._parameters.local]
        return first_nonzero(gradients, range(len(gradients))) is not None

    def divide(self, divisor: float) -> None:
        if not self._is_divided or self._used is not None:
            scale_gradients(
                [p for p in self._parameters.local if not self._is_used(p)], 1 / divisor
            )
            self._divisor, self._is_divided, self._used = divisor, True, None

    def undo_division(self) -> None:
        """Before a pass adds to them. The next exchange divides the sum."""
        if self._is_divided and self._divisor:
            scale_gradients(self._parameters.local, self._divisor)
        self._is_divided, self._used = False, None

    def redo_division(self) -> None:
        if self._divisor:
            self.divide(self._divisor)

    def end_update(self) -> None:
        """The script may now assign new ones, which no pass announces."""
        if self._is_divided:
            found = ((id(p), p.grad) for p in self._parameters.local if p.grad is not None)
            self._used = {key: (weakref.ref(each), each._version) for key, each in found}

    def clear(self) -> None:
        self._divisor, self._is_divided, self._used = None, False, None

    def _is_used(self, param: Tensor) -> bool:
        known, gradient = (self._used or {}).get(id(param)), param.grad
        if known is None or gradient is None:
            return False
        return known[0]() is gradient and known[1] == gradient._version


def scale_gradients(params: list[Tensor], factor: float) -> None:
    for param in params:
        if param.grad is not None:
            with torch.enable_grad():
                param.grad = param.grad * factor
