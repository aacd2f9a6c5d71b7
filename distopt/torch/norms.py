"""Norms of gradients, in float32 or better."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from distopt import _core
from distopt.torch.memory import export, readable


def precise_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """float32, unless some tensor has more precision."""
    dtypes = {tensor.dtype for tensor in tensors}
    return functools.reduce(torch.promote_types, dtypes, torch.float32).to_real()


def tensor_norms(tensors: Sequence[Tensor], norm_type: float) -> Tensor:
    """Each tensor's norm, as float64, on the first one's device."""
    if not all(tensor.is_cpu for tensor in tensors):
        return torch.stack([_on_device(t, norm_type).to(tensors[0].device) for t in tensors])
    # Unlike torch's, the core's sums have the same bits for any number of threads.
    threads = torch.get_num_threads()
    try:
        sums = _core.norms(export(tensors), norm_type, threads)
    except _core.NeedsCopy:
        sums = _core.norms(export([readable(t, True) for t in tensors]), norm_type, threads)
    if norm_type != math.inf:
        sums = [_root(total, t, norm_type) for total, t in zip(sums, tensors, strict=True)]
    return torch.tensor(sums, dtype=torch.float64, device="cpu")


def combine(norms: Tensor, norm_type: float) -> Tensor:
    """The norm of a whole, from those of its parts."""
    if not len(norms):
        return norms.new_zeros(())
    largest = norms.max()
    if norm_type == math.inf:
        return largest
    # Relative to the largest, no power overflows.
    unit = torch.where((largest > 0) & largest.isfinite(), largest, 1)
    total: Tensor = torch.linalg.vector_norm(norms / unit, norm_type) * unit
    return total


def unit_shape(tensor: Tensor) -> tuple[int, ...]:
    """The shape in which one value for each output unit broadcasts over the tensor."""
    return (len(tensor), *[1] * (tensor.dim() - 1)) if tensor.dim() >= 2 else ()


def row_norms(tensor: Tensor) -> Tensor:
    """The 2-norms of a tensor's output units, as a vector."""
    if tensor.dim() < 2 or len(tensor) == 1:
        return tensor_norms([tensor], 2.0).to(precise_dtype([tensor]))
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(tensor.flatten(1).contiguous(), dim=1, dtype=dtype)
    return norms


def _root(total: float, tensor: Tensor, norm_type: float) -> float:
    """Starts again, relative to the largest element, if the powers have left float64's range."""
    if total == math.inf or (norm_type > 2 and total < 1e-290):
        [largest] = tensor_norms([tensor], math.inf).tolist()
        if 0 < largest < math.inf:
            relative = readable(tensor.abs().double() / largest, True)
            [total] = _core.norms(export([relative]), norm_type, 1)
            return float(largest * total ** (1 / norm_type))
    return float(total ** (1 / norm_type))


def _on_device(tensor: Tensor, norm_type: float) -> Tensor:
    if tensor.numel() == 0:
        return tensor.new_zeros((), dtype=torch.float64)
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(tensor, norm_type, dtype=dtype)
    return norm.double()
