"""The normalisation in plain operations, which autograd can differentiate any number of times."""

import torch
from torch import Tensor

from distopt.torch.batch_norm.moments import Layer, Moments, combine


def normalize(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, layer: Layer
) -> tuple[Tensor, Moments]:
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    axes, count = [0, *range(2, input.dim())], max(input.numel() // input.shape[1], 1)

    def spread(by_channel: Tensor) -> Tensor:
        return by_channel.to(values.dtype).view(-1, *[1] * (input.dim() - 2))

    # Squares about a rough mean do not cancel. The result does not depend on that mean, so no
    # gradient goes through it.
    centre = values.detach().sum(axes) / count
    centred = values - spread(centre)
    offset = centred.sum(axes).double() / count
    variance = ((centred * centred).sum(axes).double() / count - offset * offset).clamp(min=0)
    moments, from_centre = combine(input, centre, offset, variance, layer)

    scale = torch.rsqrt(moments.variance + layer.eps)
    if weight is not None:
        scale = scale * weight
    shift = -from_centre * scale if bias is None else bias - from_centre * scale
    return torch.addcmul(spread(shift), centred, spread(scale)).to(input.dtype), moments
