"""The passes of `optimizer.backward(loss, weight)`.

A pass over n items adds n * multiplier * gradient, where the multiplier is the loss scale over a
unit. The unit is a power of two near the largest weight, which keeps a pass as far from overflow in
float16 as the mean loss is, and changes no other bit. The exchange divides by the multiplier and by
the total weight.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distopt.base.checks import check_real

_LIGHTEST, _HEAVIEST = 1e-12, 1e15
_SLACK = 64  # every change of unit costs a slower exchange

# The optimizer whose `backward` made the passes: its process set's id, and its number there.
Source = tuple[int | None, int]


@dataclass(frozen=True)
class Weighting:
    source: Source
    multiplier: float
    scale: float | None  # the loss scale in the multiplier


class Unit:
    """A rank may change it alone. At the next exchange, all take the largest."""

    def __init__(self) -> None:
        self.wanted = self.agreed = 0.0

    def for_pass(self, loss: Tensor, weight: float, is_alone: bool, may_shrink: bool) -> float:
        is_far_too_large = may_shrink and 0 < weight < self.wanted / _SLACK
        if weight > self.wanted or (is_far_too_large and not any(_custom_functions(loss))):
            self.wanted = 2.0 ** math.ceil(math.log2(weight))
        # A collective in the graph adds up the ranks' gradients, so they must be in one unit.
        if self.wanted != self.agreed and not is_alone and any(_custom_functions(loss)):
            return self.agreed or 1.0
        return self.wanted or 1.0


def check_weight(weight: Any) -> float:
    if isinstance(weight, Tensor) and weight.numel() == 1:
        weight = weight.detach().reshape(())
    number = 1.0 if weight is None else check_real("weight", weight)
    if number != 0 and not _LIGHTEST <= number <= _HEAVIEST:
        raise ValueError(
            f"weight is the number of items that the loss is a mean over. It must be 0, or from "
            f"{_LIGHTEST:g} to {_HEAVIEST:g}, not {number}."
        )
    return number


def check_loss(loss: Any, weight: float) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a torch.Tensor, not {type(loss).__name__}.")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(
            f"loss must be one real number, but has shape {tuple(loss.shape)} and dtype "
            f"{loss.dtype}. Pass its mean, with the number of items as the weight."
        )
    if weight and not loss.requires_grad:
        raise ValueError(
            "loss does not depend on any trained parameter. Compute it outside torch.no_grad(), "
            "or pass weight=0 for a batch with nothing to learn from."
        )


def run_pass(loss: Tensor, factor: float, options: dict[str, Any]) -> None:
    """A mean over no items is NaN, and so may its gradient be, even when multiplied by zero.

    Such a pass runs only where other ranks could be waiting in a collective of its graph.
    """
    with torch.enable_grad(), contextlib.ExitStack() as hooks:
        if not factor:
            if not (any(_custom_functions(loss)) and (has_collective(loss) or loss.isfinite())):
                return
            for node in nodes_of(loss):
                hooks.enter_context(node.register_hook(_without_nans))
        (loss * factor).backward(**options)


def has_collective(loss: Tensor) -> bool:
    return any(each.__module__.startswith("distopt.") for each in _custom_functions(loss))


def _without_nans(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(
        each if each is None or each.is_sparse else each.masked_fill(each.isnan(), 0)
        for each in gradients
    )


def _custom_functions(loss: Tensor) -> Iterator[type]:
    """The graph's operations that are written in Python, which are those that may communicate."""
    for node in nodes_of(loss):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            yield node._forward_cls  # type: ignore[attr-defined]


def nodes_of(loss: Tensor) -> Iterator[Any]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting.extend(following for following, _ in node.next_functions)
