"""Batch normalisation by the statistics of all ranks' batches."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from distopt.collectives.arguments import Sum
from distopt.torch.autograd import Differentiable
from distopt.torch.compiling import untraced
from distopt.torch.tensors import requests
from distopt.world.process_sets import ProcessSet, global_process_set, is_member

Model = TypeVar("Model", bound=nn.Module)

_allreduce = untraced(Differentiable(requests).allreduce)
_CONVERTIBLE = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class SyncBatchNorm(_BatchNorm):
    """`BatchNorm1d`, `2d` or `3d` over the batches of all ranks, which may differ in size.

    In training, every rank of `process_set` runs the forward and the backward pass, if need be on
    an empty batch, or is in `join()`. In evaluation, and outside the set, it never communicates.

    >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), SyncBatchNorm(16), nn.ReLU())
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        process_set: ProcessSet = global_process_set,
        **options: Any,
    ) -> None:
        """`options` are the further ones of PyTorch's layers, such as `device` and `dtype`."""
        super().__init__(num_features, eps, momentum, affine, track_running_stats, **options)
        self.process_set = _check_process_set(process_set)

    @staticmethod
    def convert_sync_batchnorm(
        module: Model, process_set: ProcessSet = global_process_set
    ) -> Model:
        """Turns every batch normalisation in `module` into this class, and returns `module`.

        The layers stay the same objects, so their parameters, hooks and optimizers carry on.
        """
        _check_process_set(process_set)
        layers = {name: each for name, each in module.named_modules() if _is_batch_norm(each)}
        for name, layer in layers.items():
            if type(layer) not in _CONVERTIBLE and not isinstance(layer, SyncBatchNorm):
                raise TypeError(
                    f"{name or 'module'} is a {type(layer).__name__}, whose own behaviour would be "
                    "lost. Run a lazy layer once first; derive any other from SyncBatchNorm."
                )
        for layer in layers.values():
            if type(layer) in _CONVERTIBLE:
                layer.__class__ = SyncBatchNorm
            vars(layer)["process_set"] = process_set
        return module

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self._has_partners()):
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        axes = [0, *range(2, input.dim())]
        own_count = input.numel() // self.num_features

        def spread(by_channel: Tensor) -> Tensor:
            return by_channel.to(values.dtype).view(-1, *[1] * (input.dim() - 2))

        # Two passes: squares about a rough mean do not cancel. The result does not depend on that
        # mean, so no gradient goes through it. Sums suit join(), where a rank adds zeros.
        sums = values.detach().sum(axes)
        count, sums = self._sum("mean", torch.full_like(sums, own_count, dtype=torch.float64), sums)
        if own_count <= 1 and count[0] == 1:
            raise ValueError(
                "Training needs more than 1 value per channel over all ranks, but they have 1; "
                f"this rank's input has the shape {tuple(input.shape)}."
            )
        divisor = count.clamp(min=1)
        centre = (sums / divisor).to(values.dtype)
        centred = values - spread(centre)
        moments = self._sum("moments", centred.sum(axes), (centred * centred).sum(axes))
        offset, mean_square = moments / divisor
        variance = (mean_square - offset * offset).clamp(min=0)
        self._track(centre + offset, variance, count)

        scale = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale = scale * self.weight
        shift = -offset * scale if self.bias is None else self.bias - offset * scale
        return torch.addcmul(spread(shift), centred, spread(scale)).to(input.dtype)

    def _has_partners(self) -> bool:
        return is_member(self.process_set) and self.process_set.size() != 1

    def _sum(self, what: str, *rows: Tensor) -> Tensor:
        own = torch.stack([row.double() for row in rows])
        total: Tensor = _allreduce(
            own, name=f"SyncBatchNorm.{what}", op=Sum, process_set=self.process_set
        )
        return total

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor, count: Tensor) -> None:
        if not self.track_running_stats or self.running_mean is None or self.running_var is None:
            return
        weight: float | Tensor = self.momentum or 0.0
        if self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            if self.momentum is None:
                weight = 1 / self.num_batches_tracked.double()
        weight = weight * (count > 0).double()  # no branch, which would wait for a GPU
        unbiased = variance * count / (count - 1)
        for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
            running.copy_(running.double().lerp(new, weight))

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"input must have the shape (batch, {self.num_features}, ...), "
                f"not {tuple(input.shape)}."
            )
        if not input.is_floating_point():
            raise TypeError(f"input must hold floating-point numbers, not {input.dtype}.")


def _is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) or getattr(module, "cls_to_become", None) in _CONVERTIBLE


def _check_process_set(process_set: object) -> ProcessSet:
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {type(process_set).__name__}.")
    return process_set
