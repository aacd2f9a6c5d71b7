"""The collectives that Keras needs, on PyTorch's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import distopt.torch
from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Sum
from distopt.torch.tensors import requests
from distopt.traced import graph_calls
from distopt.traced.routines import Routine
from distopt.world.process_sets import ProcessSet


def can_compile() -> bool:
    """`torch.compile` leaves a collective between two graphs."""
    return True


@torch.compiler.disable  # type: ignore[untyped-decorator]
def allreduce(tensors: Sequence[Tensor], *how: Any, **details: Any) -> list[Tensor]:
    call = graph_calls.reduction(ALLREDUCE, *how, **details)
    return call.run(requests, list(tensors))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def broadcast(tensors: Sequence[Tensor], *how: Any, **details: Any) -> list[Tensor]:
    call = graph_calls.broadcast(*how, **details)
    return call.run(requests, list(tensors))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_routine(routine: Routine, tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = [each.to("cpu", copy=True).contiguous() for each in tensors]
    routine.rewrite([each.numpy() for each in copies])
    return [copy.to(each.device) for copy, each in zip(copies, tensors, strict=True)]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def sum_over_ranks(tensor: Tensor, name: str, ranks: ProcessSet) -> Tensor:
    # Keras infers shapes by running layers on the meta device.
    if tensor.is_meta:
        return tensor
    return distopt.torch.allreduce(tensor, name=name, op=Sum, process_set=ranks)
