"""The collectives that Keras needs, on PyTorch's tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

import distopt.torch
from distopt import graph_calls
from distopt.collectives.arguments import ALLREDUCE, ReduceOp, Sum
from distopt.torch.tensors import requests


def can_compile() -> bool:
    """`torch.compile` leaves a collective between two graphs."""
    return True


@torch.compiler.disable  # type: ignore[untyped-decorator]
def allreduce(
    tensors: Sequence[Tensor],
    name: str,
    op: ReduceOp,
    prescale: float = 1.0,
    postscale: float = 1.0,
    *,
    labels: Sequence[str] = (),
    context: str = "",
) -> list[Tensor]:
    call = graph_calls.reduction(ALLREDUCE, name, op, prescale, postscale, labels, context)
    return call.run(requests, list(tensors))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def broadcast(
    tensors: Sequence[Tensor],
    root_rank: int,
    name: str,
    *,
    labels: Sequence[str] = (),
    context: str = "",
) -> list[Tensor]:
    return graph_calls.broadcast(root_rank, name, labels, context).run(requests, list(tensors))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def sum_over_ranks(tensor: Tensor, name: str) -> Tensor:
    # Keras infers shapes by running layers on the meta device.
    return tensor if tensor.is_meta else distopt.torch.allreduce(tensor, name=name, op=Sum)
