"""The layer: its arguments, its running statistics, and the conversion of a model."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from distopt.base.errors import MismatchError
from distopt.torch.batch_norm import fused, plain
from distopt.torch.batch_norm.moments import Moments, paths
from distopt.world.process_sets import ProcessSet, check_process_set, global_process_set, is_member

Model = TypeVar("Model", bound=nn.Module)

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
        self.process_set = check_process_set(process_set)

    @staticmethod
    def convert_sync_batchnorm(
        module: Model, process_set: ProcessSet = global_process_set
    ) -> Model:
        """Turns every batch normalisation in `module` into this class, and returns `module`.

        The layers stay the same objects, so their parameters, hooks and optimizers carry on.
        """
        check_process_set(process_set)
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
        normalize = fused.normalize if _has_kernels(input) else plain.normalize
        output, moments = normalize(input, self.weight, self.bias, self)
        self._track(moments)
        return output

    def _has_partners(self) -> bool:
        return is_member(self.process_set) and self.process_set.size() != 1

    @torch.no_grad()
    def _track(self, moments: Moments) -> None:
        if not self.track_running_stats or self.running_mean is None or self.running_var is None:
            return
        count, mean, variance = moments
        weight: float | Tensor = self.momentum or 0.0
        if self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            if self.momentum is None:
                weight = 1 / self.num_batches_tracked.double()
        weight = weight * count.clamp(max=1)  # no branch, which would wait for a GPU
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


def refuse_unsynchronized(layer: nn.Module | None) -> None:
    """For a job of several ranks."""
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if isinstance(layer, nn.SyncBatchNorm) and not has_group:
        raise MismatchError(
            "The model has a torch.nn.SyncBatchNorm, which sees only its own rank's batch without "
            "torch.distributed. Call distopt.torch.SyncBatchNorm.convert_sync_batchnorm(model) "
            "first, or pass sync_batchnorm=True to Lightning's Trainer."
        )


def name_layers(model: nn.Module) -> None:
    """A layer keeps its first path, since only some ranks may wrap it again."""
    for path, layer in model.named_modules():
        if isinstance(layer, SyncBatchNorm):
            paths.setdefault(layer, path.replace("_orig_mod.", ""))


def _has_kernels(input: Tensor) -> bool:
    return input.is_cuda


def _is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) or getattr(module, "cls_to_become", None) in _CONVERTIBLE
