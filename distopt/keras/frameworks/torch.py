"""An update in PyTorch, which is always eager: `torch.compile` leaves it between two graphs."""

from collections.abc import Sequence
from typing import Any

import keras
import ml_dtypes
import torch

from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Average
from distopt.keras.collectives import torch as collectives
from distopt.keras.frameworks.base import Framework, Function, Tensor, Variable
from distopt.torch.tensors import requests
from distopt.traced import graph_calls
from distopt.training.active import Table


class _Cell:
    """Not a Keras variable, so it keeps its value from one `stateless_apply` to the next."""

    def __init__(self, name: str, value: Tensor) -> None:
        self.name, self.value, self.dtype, self.shape = name, value, value.dtype, value.shape

    def assign(self, value: Any) -> None:
        self.value = torch.as_tensor(value, dtype=self.dtype, device=self.value.device)


class Torch(Framework):
    collectives = collectives
    abs = staticmethod(torch.abs)
    any = staticmethod(torch.any)
    stack = staticmethod(torch.stack)  # type: ignore[assignment]
    where = staticmethod(torch.where)  # type: ignore[assignment]
    is_differentiating = staticmethod(torch.is_grad_enabled)

    def cell(self, name: str, shape: Sequence[int], dtype: str, fill: float = 0) -> Variable:
        return _Cell(name, self.zeros(shape, dtype).fill_(fill))

    def read(self, variable: Variable) -> Tensor:
        return self.peek(variable).clone()

    def peek(self, variable: Variable) -> Tensor:
        return variable.value.detach()

    def add_to(self, variable: Variable, values: Tensor) -> None:
        variable.value.detach().add_(values)

    def tensor(self, value: Any, dtype: str) -> Tensor:
        if not isinstance(value, torch.Tensor):
            return keras.ops.convert_to_tensor(value, dtype)
        wanted = getattr(torch, dtype)
        return value if value.dtype is wanted else value.to(wanted)

    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor:
        return keras.ops.zeros(tuple(shape), dtype)

    def sum(self, values: Tensor, axes: Sequence[int] | None = None) -> Tensor:
        return values.sum() if axes is None else values.sum(tuple(axes))

    def max(self, values: Tensor) -> Tensor:
        return values.max()

    def maximum(self, values: Tensor, least: Any) -> Tensor:
        return torch.clamp(values, min=least)

    def clamp(self, values: Tensor, limit: float) -> Tensor:
        return values.clamp(-limit, limit)

    def is_finite(self, values: Tensor) -> Tensor:
        return values.isfinite().all()

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        vector = torch.cat([tensor.reshape(-1) for tensor in tensors])
        return vector.to(torch.promote_types(vector.dtype, torch.float32))

    def is_traced(self, value: Any) -> bool:
        return False

    def to_array(self, tensor: Tensor) -> Table:
        is_bfloat16 = tensor.dtype is torch.bfloat16  # which NumPy lacks
        values: Table = (tensor.view(torch.int16) if is_bfloat16 else tensor).numpy(force=True)
        return values.view(ml_dtypes.bfloat16) if is_bfloat16 else values

    def split(self, gradient: Any, dtype: str) -> tuple[Tensor, Tensor | None]:
        values = self.tensor(gradient, dtype)
        if values.is_sparse:
            values = values.to_dense()
        return values.detach() if values.requires_grad else values, None

    def reduce_gradients(
        self, tensors: list[Tensor], variables: Sequence[Variable], *how: Any, **words: Any
    ) -> list[Tensor]:
        """Averages in place what `backward()` has left in `.grad`, as PyTorch's users expect."""
        call = graph_calls.reduction(ALLREDUCE, *how, **words)
        gradients = tensors[: len(variables)]
        if (
            call.op is Average
            and all(g is v._value.grad for g, v in zip(gradients, variables, strict=True))
            and all(gradient.is_contiguous() for gradient in gradients)
            and len({g.untyped_storage().data_ptr() for g in gradients}) == len(gradients)
        ):
            sent = gradients + [tensor.clone() for tensor in tensors[len(variables) :]]
            return call.run(requests, sent, in_place=True)
        return call.run(requests, tensors)

    def untraced(self, function: Function) -> Function:
        disabled: Function = torch.compiler.disable(function)
        return disabled


FRAMEWORK = Torch()
