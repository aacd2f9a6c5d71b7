"""Norms of gradients, in float32 or better."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from distopt import _core
from distopt.torch import launches
from distopt.torch.memory import export, flatten, is_on_host, readable


def precise_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """float32, unless some tensor has more precision."""
    dtypes = {tensor.dtype for tensor in tensors}
    return functools.reduce(torch.promote_types, dtypes, torch.float32).to_real()


def total_norm(tensors: Sequence[Tensor], norm_type: float) -> Tensor:
    """As of one vector, in float64, on the first one's device."""
    measure = _on_host if all(map(is_on_host, tensors)) else _on_devices
    return combine(measure(tensors, norm_type), norm_type)


def _on_host(tensors: Sequence[Tensor], norm_type: float) -> Tensor:
    """Unlike torch's, the core's sums have the same bits for any number of threads."""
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


def unit_length(tensor: Tensor) -> int:
    return math.prod(tensor.shape[tensor.dim() >= 2 :])


def unit_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The 2-norms of each tensor's output units, as a vector."""
    results: dict[int, Tensor] = {}
    for positions in launches.batches(tensors, unit_length):
        first, batch = tensors[positions[0]], [tensors[i] for i in positions]
        units = [len(tensor) if tensor.dim() >= 2 else 1 for tensor in batch]
        if units == [1]:
            norms = total_norm(batch, 2.0).to(precise_dtype(batch)).reshape(1)
        else:
            rows = flatten(batch, first.device).view(sum(units), unit_length(first))
            norms = torch.linalg.vector_norm(rows, dim=1, dtype=_wide(first))
        results.update(zip(positions, norms.split(units), strict=True))
    return [results[position] for position in range(len(tensors))]


def _root(total: float, tensor: Tensor, norm_type: float) -> float:
    """Starts again, relative to the largest element, if the powers have left float64's range."""
    if total == math.inf or (norm_type > 2 and total < 1e-290):
        [largest] = _on_host([tensor], math.inf).tolist()
        if 0 < largest < math.inf:
            relative = readable(tensor.abs().double() / largest, True)
            [total] = _core.norms(export([relative]), norm_type, 1)
            return float(largest * total ** (1 / norm_type))
    return float(total ** (1 / norm_type))


def _on_devices(tensors: Sequence[Tensor], norm_type: float) -> Tensor:
    """Norms of parts that make up the whole."""
    found = [tensors[0].new_zeros(1, dtype=torch.float64)]
    for alike in launches.alike(tensor for tensor in tensors if tensor.numel()):
        device, dtype = alike[0].device, _wide(alike[0])
        if norm_type in (1, 2, math.inf):  # the only ones that have a foreach kernel
            norms = list(torch._foreach_norm(alike, norm_type, dtype=dtype))
        else:
            flats = (
                flatten([alike[i] for i in batch], device) for batch in launches.batches(alike)
            )
            norms = [torch.linalg.vector_norm(flat, norm_type, dtype=dtype) for flat in flats]
        found.append(torch.stack(norms).to(found[0]))
    return torch.cat(found)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
