"""The statistics of the whole batch, from one collective."""

import weakref
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from distopt.collectives.arguments import Sum
from distopt.torch.autograd import Differentiable
from distopt.torch.compiling import untraced
from distopt.torch.tensors import requests
from distopt.world.process_sets import ProcessSet

_allreduce = Differentiable(requests).allreduce


class Layer(Protocol):
    eps: float
    process_set: ProcessSet


# A layer's path in its model names its collectives, so that two layers never pool their batches.
# It is kept out of the layer, which one rank may have unpickled while the others built theirs.
paths: weakref.WeakKeyDictionary[Layer, str] = weakref.WeakKeyDictionary()


class Moments(NamedTuple):
    """For each channel, in float64. A rank in `join()` counts no values."""

    values: Tensor  # how many there are
    mean: Tensor
    variance: Tensor


@untraced
def sum_over_ranks(own: Tensor, what: str, layer: Layer) -> Tensor:
    name = f"SyncBatchNorm({paths.get(layer, '')}).{what}"
    total: Tensor = _allreduce(own, name=name, op=Sum, process_set=layer.process_set)
    return total


def combine(
    input: Tensor, centre: Tensor, offset: Tensor, variance: Tensor, layer: Layer
) -> tuple[Moments, Tensor]:
    """This rank's `input` has the mean `centre + offset`. Also returns the whole one less `centre`.

    Means stay in these two parts, so that their differences are exact however large they are.
    """
    own_count, process_set = input.numel() // len(centre), layer.process_set
    table = centre.new_zeros(process_set.size(), 4, len(centre), dtype=torch.float64)
    own_row = table[process_set.rank()]
    own_row[0].fill_(own_count)
    own_row[1:] = torch.stack([centre, offset, variance])
    counts, centres, offsets, variances = sum_over_ranks(table, "moments", layer).unbind(1)
    count = counts.detach().sum(0)
    if own_count <= 1 and count[0] == 1:
        raise ValueError(
            "Training needs more than 1 value per channel over all ranks, but they have 1; "
            f"this rank's input has the shape {tuple(input.shape)}."
        )
    shares = counts.detach() / count.clamp(min=1)
    # All ranks measure from one point, and so get the same bits.
    origin = (shares * centres.detach()).sum(0)
    means = centres.detach() - origin + offsets
    mean = (shares * means).sum(0)
    distances = means - mean
    whole_variance = (shares * variances.addcmul(distances, distances)).sum(0)
    return Moments(count, origin + mean, whole_variance), origin - centre + mean
