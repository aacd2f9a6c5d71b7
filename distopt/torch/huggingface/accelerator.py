"""`Accelerator`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer

import distopt.torch as dist
from distopt.base.attributes import replaced
from distopt.base.errors import DistoptError
from distopt.torch.gradients.lossy import attach_grad_scaler
from distopt.torch.gradients.weighting import has_collective, nodes_of
from distopt.torch.huggingface import loaders
from distopt.torch.huggingface.job import check_job
from distopt.torch.huggingface.optimizer import PreparedOptimizer
from distopt.torch.optimizer_tensors import compute_params_of, is_optimizer

_READS_AHEAD = (
    "The loop has taken several batches before this backward pass, and the last of the epoch "
    "differs between ranks, so it is not known which batch the loss belongs to. Take one batch at "
    "a time inside accumulate(), and count tokens with backward(loss, weight=tokens), or give the "
    "loader drop_last=True."
)
_RUNS_OUT = (
    "With even_batches=False this rank has fewer batches than rank 0, and so would miss its last "
    "pass. Give the loader a number of batches that the ranks divide, or use even_batches=True."
)
_ANY_SIZES = (
    "The loader's batches differ in size, so a sum of their mean losses would count some samples "
    "more than others. Accumulate inside accelerator.accumulate(), or give backward() a weight."
)
_FILLER_COUNTS = (
    "The epoch's last batches are fewer than the ranks, so this one repeats another's with no "
    "weight. But the loss depends on all ranks' batches, as with SyncBatchNorm or allgather, where "
    "the repeated samples would count. Give the loader drop_last=True."
)
_NEEDS_WEIGHTS = (
    "An optimizer with a loss_scale takes the mean of its passes, where accelerate takes their "
    "sum. Accumulate inside accelerator.accumulate(), or call backward(mean_loss, weight=items)."
)


class Pass(NamedTuple):
    """What a loss is multiplied by, and how many items it then stands for."""

    factor: float
    weight: float | Tensor | None = None


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """accelerate's `Accelerator`, with its arguments, over the ranks of any launcher.

    `prepare()` wraps an optimizer that is not wrapped yet, and puts no DDP around the model. An
    update is that of one process on the whole batch, also at the end of an epoch.

    >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    >>> with accelerator.accumulate(model):
    ...     accelerator.backward(mean_loss, weight=tokens)
    ...     optimizer.step()
    """

    scaler: Any
    _window: float | None = None  # inside accumulate(), in full batches on each rank
    _models_to_come: list[nn.Module] | None = None  # inside prepare(), which takes any order
    _trained_on: loaders.Loader | None = None
    _was_last = True  # whether the latest pass ended its update
    # A Trainer accumulates by itself.
    _trainers_steps: int | None = None
    _trainers_pass: Pass | None = None
    _ends_with_filler = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_job(self)

    # Preparing

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """All ranks call this."""
        new = [each for each in args if isinstance(each, nn.Module) and each not in self._models]
        with replaced(self, "_models_to_come", [*self._models, *new]):
            prepared = super().prepare(*args, device_placement=device_placement)
        if new and self._optimizers and not any(map(is_optimizer, args)):
            self._wrapped[0].attach(*new)  # such as a teacher, which no wrapping would cover
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Places and compiles the model, and gives it mixed precision."""
        return super().prepare_model(model, device_placement, evaluation_mode=True)  # so, no DDP

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        """Wraps it with the prepared models, unless it is wrapped. All ranks call this."""
        if not isinstance(optimizer, PreparedOptimizer):
            wrapped = self._wrap(optimizer)
            if wrapped._distopt.unscale.scale is not None:
                self._give_up_scaler()
            attach_grad_scaler(wrapped, self.scaler)
            places = self.device_placement if device_placement is None else device_placement
            optimizer = PreparedOptimizer(wrapped, places, self.scaler)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        """Divides its batches among the ranks, with no sample counted twice."""
        prepare = functools.partial(super().prepare_data_loader, device_placement=device_placement)
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return prepare(data_loader)
        divided = loaders.divide(data_loader, self.dataloader_config, prepare)
        self._dataloaders[-1] = divided
        return divided

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """The rest of an epoch, whose batches count as they would have."""
        rest = super().skip_first_batches(dataloader, num_batches)
        if isinstance(dataloader, loaders.Loader):
            rest = loaders.as_loader(rest)
            rest.has_any_sizes, rest.has_fillers = dataloader.has_any_sizes, dataloader.has_fillers
        return rest

    def _wrap(self, optimizer: Any) -> dist.DistributedOptimizer:
        if isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, dist.DistributedOptimizer):
            models = list(dict.fromkeys(self._models_to_come or self._models))
            model = nn.ModuleList(models) if len(models) > 1 else next(iter(models), None)
            return dist.DistributedOptimizer(optimizer, model)
        if optimizer._distopt.options.rule.process_set is not dist.global_process_set:
            raise ValueError(
                "The data is divided among all ranks. Drop the optimizer's process_set."
            )
        steps = self._trainers_steps or self.gradient_accumulation_steps
        if optimizer.backward_passes_per_step not in (1, steps):
            raise ValueError(
                f"The optimizer has backward_passes_per_step={optimizer.backward_passes_per_step}, "
                f"but gradient_accumulation_steps is {steps}. Set only the latter."
            )
        optimizer.backward_passes_per_step = 1  # the others are made inside no_sync()
        return optimizer

    def _give_up_scaler(self) -> None:
        self.scaler = None
        for each in self._optimizers:
            each.scaler = None

    @property
    def _wrapped(self) -> list[dist.DistributedOptimizer]:
        return [each.optimizer for each in self._optimizers]

    # Training

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module | None = None) -> Iterator[None]:
        """Backward passes inside never communicate."""
        with contextlib.ExitStack() as stack:
            for optimizer in self._wrapped:
                stack.enter_context(optimizer.no_sync())
            yield

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """One pass of a window. A window that an epoch's end cuts short is still a mean."""
        steps = self.gradient_accumulation_steps
        earlier = self.step % steps
        with super().accumulate(*models):
            mean = loaders.share_of(self.gradient_state.active_dataloader).mean
            window = earlier + mean if self.sync_gradients else steps * mean
            if self.sync_gradients and earlier and window != steps:
                for optimizer in self._wrapped:
                    optimizer._distopt.window.rescale(steps / window)
            with replaced(self, "_window", window):
                yield

    def backward(self, loss: Tensor, weight: float | Tensor | None = None, **kwargs: Any) -> None:
        """Backpropagates the mean loss of the batch that a prepared loader has just given.

        `weight` is the number of items in that mean, such as tokens, if they are not its samples.
        """
        if not (optimizers := self._wrapped):
            if self.use_distributed:
                raise DistoptError(
                    "No optimizer is prepared, so nothing would exchange these gradients. Pass it "
                    "to accelerator.prepare(), and use the one that is returned."
                )
            return super().backward(loss, **kwargs)  # type: ignore[no-any-return]
        loaders.check_order(self.gradient_state.active_dataloader)
        scaling = [each for each in optimizers if each._distopt.unscale.scale is not None]
        is_last = self.sync_gradients and optimizers[0]._distopt.window.counts_passes
        factor, weight = self._trainers_pass or self._weigh(weight, bool(scaling), is_last)
        if self._is_filler(is_last) and has_collective(loss):
            raise DistoptError(_FILLER_COUNTS)
        loss = loss if factor == 1 else loss * factor
        loss = self.scaler.scale(loss) if self.scaler else loss
        with contextlib.nullcontext() if is_last else self.no_sync():
            if weight is None:
                loss.backward(**kwargs)
            else:
                reached = _reached_by(loss, optimizers)
                # The largest is the one that all passes and ranks are likeliest to reach.
                candidates = [each for each in scaling if each in reached] or scaling or reached
                first = max(candidates, key=lambda each: len(each._distopt.parameters.held))
                first.backward(loss, weight, **kwargs)
                source = first._distopt.window.source
                optimizers = [each for each in optimizers if each._distopt.window.source == source]
        for optimizer in optimizers if is_last else ():
            # The script may clip next. A sharded step is faster if nothing has looked.
            if self.scaler if optimizer._distopt.options.shard else weight is not None:
                optimizer.synchronize()

    def _is_filler(self, is_last: bool) -> bool:
        if self._trainers_steps:
            return is_last and self._ends_with_filler
        return not loaders.share_of(self.gradient_state.active_dataloader).own

    def _weigh(self, weight: float | Tensor | None, is_scaled: bool, is_last: bool) -> Pass:
        if self._trainers_steps:  # a training_step of the subclass's own has weighed the loss
            return Pass(0.0 if self._is_filler(is_last) else 1.0, weight)
        active = self.gradient_state.active_dataloader
        if isinstance(active, loaders.Loader):
            self._trained_on = active
        reads_ahead = False
        if (loader := self._trained_on) is not None:
            reads_ahead, loader.unused = loader.unused > (loader is active), 0
            if reads_ahead and loader.share != loaders.FULL and self.use_distributed:
                raise DistoptError(_READS_AHEAD)
            if not (loader.share.own or loader.has_fillers):
                raise DistoptError(_RUNS_OUT)
        share, steps = loaders.share_of(active), self.gradient_accumulation_steps
        is_one_pass = steps == 1 and is_last and self._was_last and not reads_ahead
        self._was_last = is_last
        if weight is None and loader is not None and loader is active and loader.has_any_sizes:
            differ = loaders.have_sizes_differed(loader)
            if differ and self._window is None and not is_one_pass:
                raise DistoptError(_ANY_SIZES)
            weight = loader.samples if differ or self._window is not None else None
        if weight is not None:
            return Pass(1.0, weight if share.own else 0.0)
        if not is_scaled:
            return Pass(share.own / (self._window or steps * share.mean))
        if self._window is None and (steps > 1 or not is_last):
            raise DistoptError(_NEEDS_WEIGHTS)
        return Pass(1.0, share.own)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
        """Clips the gradient of the whole batch, and returns its norm."""
        return super().clip_grad_norm_(self._made_whole(parameters), *args, **kwargs)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        """Clips the gradient of the whole batch."""
        super().clip_grad_value_(self._made_whole(parameters), clip_value)

    def _made_whole(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        ids = set(map(id, params))
        for optimizer in self._wrapped if self.sync_gradients else ():
            is_sharded = optimizer._distopt.options.shard
            if is_sharded and not ids.isdisjoint(map(id, compute_params_of(optimizer))):
                optimizer.synchronize()
        return params

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """One rank writes the optimizers' state, which must stand for all."""
        for optimizer in self._wrapped:
            optimizer.merge()
        return super().save_state(*args, **kwargs)

    # Metrics

    def gather(self, tensor: Any) -> Any:
        """Joins the ranks' tensors, which may differ in their number of rows."""
        if not self.use_distributed:
            return tensor
        return recursively_apply(_gather_rows, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """`gather`, without what a rank has computed only to keep in step."""
        if not loaders.share_of(self.gradient_state.active_dataloader).own:
            try:
                none = recursively_apply(_no_rows, input_data, error_on_other_type=True)
            except TypeError:
                use_gather_object = True
            input_data = [] if use_gather_object else none
        return super().gather_for_metrics(input_data, use_gather_object)


def _reached_by(loss: Tensor, optimizers: list[Any]) -> list[Any]:
    """Each of several may have a loss of its own, whose weight must not count for the others."""
    if len(optimizers) == 1:
        return optimizers
    leaves = {id(getattr(node, "variable", None)) for node in nodes_of(loss)}
    found = [o for o in optimizers if not leaves.isdisjoint(map(id, compute_params_of(o)))]
    return found or optimizers


def _gather_rows(tensor: Tensor) -> Tensor:
    gathered: Tensor = dist.allgather(torch.atleast_1d(tensor.detach()), name="accelerate's gather")
    return gathered


def _no_rows(tensor: Tensor) -> Tensor:
    return tensor[:0] if tensor.dim() else tensor.new_empty(0)
