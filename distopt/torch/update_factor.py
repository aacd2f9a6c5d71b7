"""Lets an optimizer apply the last factor on the gradients in its own pass over them.

That saves a pass over memory. With float32 master weights it also keeps the small values that a
float16 gradient would lose if it were unscaled first. After the step, `p.grad` is the same either
way.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW

from distopt.base.attributes import replaced
from distopt.torch.clipping import WholeGradients
from distopt.torch.optimizer_tensors import compute_params_of


def wants_scaled_gradients(optimizer: Any) -> bool:
    return hasattr(optimizer, "_gradient_factor") and any(
        compute.dtype is torch.float16 for compute in compute_params_of(optimizer)
    )


@contextlib.contextmanager
def factor_applied(optimizer: Any, plain_class: type, gradients: WholeGradients) -> Iterator[None]:
    """The optimizer's step goes inside."""
    if gradients.factor == 1:
        yield
    elif hasattr(optimizer, "_gradient_factor"):
        with replaced(optimizer, "_gradient_factor", gradients.factor):
            yield
    elif _divides_by_grad_scale(optimizer, plain_class) and gradients.are_dense_float32():
        optimizer.grad_scale = torch.tensor(gradients.divisor, dtype=torch.float32, device="cpu")
        try:
            yield
            gradients.factor = 1.0
        finally:
            del optimizer.grad_scale
    else:
        gradients.settle()
        yield


def _divides_by_grad_scale(optimizer: Any, plain_class: type) -> bool:
    """torch's fused kernels do, and store the result. A hook would see the gradients too early."""
    return (
        plain_class in (Adam, AdamW, SGD)
        and all(group.get("fused") for group in optimizer.param_groups)
        and not optimizer._optimizer_step_pre_hooks
        and not hasattr(optimizer, "grad_scale")
    )
