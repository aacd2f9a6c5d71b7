"""Sums sparse tensors without making them dense."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distopt.collectives.arguments import Average, ReduceOp, Sum, check_op
from distopt.collectives.blocking import without_counts
from distopt.collectives.calls import Call, synchronize
from distopt.torch.compiling import untraced
from distopt.torch.tensors import requests
from distopt.world.process_sets import ProcessSet, global_process_set, group_of


@untraced
def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: ReduceOp, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Starts the `Sum` or `Average` of all ranks' sparse COO tensors.

    Returns a function, not a handle: call it to wait for the result, which is sparse and coalesced.
    Every rank receives every rank's entries, so a well-filled tensor is better sent dense.

    >>> gradient = sparse_allreduce_async(embedding.weight.grad, "embedding", Average)()
    """
    handle = sparse_allreduce(tensor, name, op, process_set).submit()
    return functools.cache(lambda: synchronize(handle))


def sparse_allreduce(
    tensor: Tensor, name: str | None, op: ReduceOp, process_set: ProcessSet
) -> Call[Tensor]:
    if not isinstance(tensor, Tensor) or not tensor.is_sparse:
        given = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(
            f"tensor must be a sparse COO tensor, not {given}. Convert it with to_sparse(), or "
            "use allreduce_async."
        )
    if (op := check_op(op)) not in (Sum, Average):
        raise ValueError(f"op must be Sum or Average for a sparse tensor, not {op.name}.")
    if op is Average and tensor.dtype is torch.bool:
        raise ValueError("op=Average is not defined for bool tensors; convert them to numbers.")
    own = tensor.detach().coalesce()
    call: Call[Any] = requests.allgather([own.indices().T, own.values()], name, process_set)
    call.request.context = f"a sparse {op.name} of the shape {tuple(own.shape)}"
    call.request.over_active = True  # a rank in join() has no entries
    divisor = group_of(process_set).place.size if op is Average else 1
    gathered = call.finish

    def finish() -> Tensor:
        indices, values = without_counts(gathered())
        return _combine(indices.T, values, own.shape, divisor)

    call.finish = finish
    return call


def _combine(indices: Tensor, values: Tensor, shape: torch.Size, divisor: int) -> Tensor:
    """As in a dense allreduce, 16-bit floats are added in float32, and integers are truncated."""
    is_whole = not (values.is_floating_point() or values.is_complex())
    wide = torch.int64 if is_whole else torch.promote_types(values.dtype, torch.float32)
    total = torch.sparse_coo_tensor(indices, values.to(wide), shape, check_invariants=False)
    total = total.coalesce()
    total.values().div_(divisor, rounding_mode="trunc" if is_whole else None)
    return total.to(values.dtype)
