"""The normalisation on a GPU: two of torch's fused kernels in each direction."""

from typing import Any

import torch
from torch import Tensor

from distopt.torch.batch_norm import plain
from distopt.torch.batch_norm.moments import Layer, Moments, combine, sum_over_ranks
from distopt.torch.compiling import untraced


@untraced
def normalize(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, layer: Layer
) -> tuple[Tensor, Moments]:
    """The kernels take 16-bit values with float32 weights, and round only their result."""
    dtype, channels = torch.promote_types(input.dtype, torch.float32), input.shape[1]
    weight = input.new_ones(channels, dtype=dtype) if weight is None else weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    arguments = _dense(input), weight, bias, layer
    output, *moments = _Normalize.apply(*arguments)  # type: ignore[no-untyped-call]
    return output, Moments(*moments)


class _Normalize(torch.autograd.Function):
    """The kernels refuse an empty batch, whose rank still takes part in the collectives."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, layer: Layer
    ) -> tuple[Tensor, ...]:
        mean = variance = zeros = torch.zeros_like(weight)
        if input.numel():
            # Only running statistics tell the CPU's kernel that the results are to be in float32.
            unused = zeros.repeat(2, 1)
            mean, variance = torch.batch_norm_update_stats(input, unused[0], unused[1], 0.0)
        moments, _ = combine(input, mean, zeros, variance, layer)
        mean, variance = moments.mean.to(weight.dtype), moments.variance.to(weight.dtype)
        ctx.save_for_backward(input, weight, bias, mean, variance, moments.values)
        ctx.mark_non_differentiable(*moments)
        ctx.set_materialize_grads(False)
        ctx.layer, eps = layer, layer.eps
        if not input.numel():
            return input.clone(), *moments
        output, *_ = torch.native_batch_norm(input, weight, bias, mean, variance, False, 0.0, eps)
        return output, *moments

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        input, weight, bias, mean, variance, count = ctx.saved_tensors
        upstream = torch.zeros_like(input) if upstream is None else _dense(upstream)
        if torch.is_grad_enabled():  # create_graph=True, and the kernels have no derivative
            output, _moments = plain.normalize(input, weight, bias, ctx.layer)
            needs = ctx.needs_input_grad
            wanted = [
                each for each, need in zip((input, weight, bias), needs, strict=False) if need
            ]
            found = iter(torch.autograd.grad(output, wanted, upstream, create_graph=True))
            return tuple(next(found) if need else None for need in needs)

        inverse_std = torch.rsqrt(variance + ctx.layer.eps)
        if input.numel():
            _none, for_weight, for_bias = torch.ops.aten.native_batch_norm_backward(
                upstream, input, weight, None, None, mean, inverse_std, True, 0, (False, True, True)
            )
        else:
            for_weight, for_bias = torch.zeros_like(weight), torch.zeros_like(weight)
        for_input = None
        if ctx.needs_input_grad[0]:
            own = torch.stack([for_bias, for_weight / inverse_std])
            means = (sum_over_ranks(own, "gradients", ctx.layer) / count).to(own.dtype)
            for_input = upstream
            if input.numel():
                one = mean.new_ones(1, dtype=torch.int32)  # by which the kernel divides the means
                for_input = torch.batch_norm_backward_elemt(
                    upstream, input, mean, inverse_std, weight, means[0], means[1], one
                )
        return for_input, for_weight, None if bias is None else for_bias, None


def _dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.movedim(1, -1).is_contiguous() else tensor.contiguous()
