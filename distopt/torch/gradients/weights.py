"""The passes of `optimizer.backward(loss, weight)`.

A pass over n items adds n * multiplier * gradient, where the multiplier is the loss scale over a
unit. The unit is a power of two near the largest weight, which keeps a pass as far from overflow in
float16 as the mean loss is, and changes no other bit. The exchange divides by the multiplier and by
the total weight.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distopt.collectives.arguments import check_real

_LIGHTEST, _HEAVIEST = 1e-12, 1e15


@dataclass(frozen=True)
class Weighting:
    source: int  # the number of the optimizer whose `backward` made the passes
    multiplier: float
    scale: float | None  # the loss scale in the multiplier


class Unit:
    """It only grows. A rank may raise it alone, and the others follow at the next exchange."""

    def __init__(self) -> None:
        self.wanted = self.agreed = 0.0

    def for_pass(self, loss: Tensor, weight: float, is_alone: bool) -> float:
        if weight > self.wanted:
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


def is_worth_running(loss: Tensor, weight: float) -> bool:
    """A mean over no items is NaN, and so may its gradient be, even when multiplied by zero.

    Such a pass runs only where other ranks could be waiting in a collective of its graph.
    """
    if weight:
        return True
    modules = {function.__module__.split(".")[0] for function in _custom_functions(loss)}
    return "distopt" in modules or (bool(modules) and bool(loss.isfinite()))


def _custom_functions(loss: Tensor) -> Iterator[type]:
    """The graph's operations that are written in Python, which are those that may communicate."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            yield node._forward_cls
        waiting.extend(following for following, _ in node.next_functions)
