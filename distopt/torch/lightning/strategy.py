"""`DistoptStrategy`."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, ParallelStrategy, Strategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

import distopt.torch as dist
from distopt.base.attributes import replaced
from distopt.collectives.calls import require_same
from distopt.torch.batch_norm.layer import refuse_unsynchronized
from distopt.torch.gradients.lossy import attach_grad_scaler
from distopt.torch.lightning import collectives, metrics
from distopt.torch.lightning.devices import fit_devices
from distopt.torch.lightning.environment import Environment
from distopt.torch.lightning.hooks import before_callbacks
from distopt.torch.lightning.layers import synchronized_batch_norms
from distopt.torch.lightning.loaders import check_same_updates, without_padding
from distopt.torch.lightning.logs import logs_by_key
from distopt.torch.optimizer_tensors import params_of
from distopt.torch.options import check_options
from distopt.torch.replica.local import BUFFERS, Local
from distopt.torch.replica.modules import Root, Slot, broadcast_slots
from distopt.torch.state import broadcast_tensors

T = TypeVar("T")

_SET_BY_LIGHTNING = {
    "named_parameters": "the names come from the LightningModule",
    "backward_passes_per_step": "use Trainer(accumulate_grad_batches=...)",
    "process_set": "a Trainer runs on all ranks",
}
_UNEVEN_EVALUATION = (
    "Ranks can have different numbers of samples and batches in evaluation, where each sample "
    "counts once. To make them equal by repeating samples, use "
    "DistoptStrategy(pad_evaluation=True)."
)


# Lightning lets only a few strategies train a compiled module, and asks with isinstance().
@DDPStrategy.register
class DistoptStrategy(ParallelStrategy):
    """Makes a Lightning `Trainer` data-parallel over the launcher's ranks.

    With no launcher and several `devices`, the script is started again for each.

    >>> Trainer(strategy=DistoptStrategy(), accumulate_grad_batches=4).fit(model, loader)

    Args:
        weight_key: The entry of `training_step`'s dict that says how many items its loss is a mean
            over. Each item then counts once, whatever the sizes of batches and windows.
        broadcast_buffers: Gives every rank the buffers of rank 0 after updates.
        pad_evaluation: Repeats samples in validation and testing until all ranks have equally
            many, as DDP does.
        **options: For `DistributedOptimizer`, such as `compression`, `clip` and `loss_scale`.
    """

    strategy_name = "distopt"
    is_distributed = True  # makes Lightning add its distributed sampler

    def __init__(
        self,
        *,
        weight_key: str | None = None,
        broadcast_buffers: bool = True,
        pad_evaluation: bool = False,
        **options: Any,
    ) -> None:
        _check_options(options)
        if not isinstance(weight_key, str | None):
            raise TypeError(f"weight_key must be a string or None, not {weight_key!r}.")
        dist.init()
        self._environment = Environment()
        super().__init__(cluster_environment=self._environment)
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]
        self._local = Local(options.pop("local", ()))
        self._options = options
        self._weight_key = weight_key
        self._broadcasts_buffers = broadcast_buffers
        self._pads_evaluation = pad_evaluation
        self._scales_loss = options.get("loss_scale") is not None
        self._weight: Any = None
        self._buffers_differ = False
        self._is_running = False
        self._where = ""  # in the names of collectives, so that a step's never meets an epoch's
        self._during_run = contextlib.ExitStack()
        self._during_validation = contextlib.ExitStack()
        self._between_runs = contextlib.ExitStack()

    # Where the ranks run

    @property
    def parallel_devices(self) -> list[torch.device] | None:
        return self._parallel_devices

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device] | None) -> None:
        self._parallel_devices = fit_devices(devices, self.accelerator) if devices else None

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        return self.parallel_devices[self.local_rank]

    @property
    def num_nodes(self) -> int:
        return self._environment.place.cross_size

    @num_nodes.setter
    def num_nodes(self, count: int) -> None:
        if count not in (1, self.num_nodes) and self._environment.place.homogeneous:
            raise ValueError(
                f"The Trainer has num_nodes={count}, but the ranks run on {self.num_nodes}. Leave "
                "num_nodes out: the launcher decides it."
            )

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def process_dataloader(self, dataloader: object) -> object:
        trainer = self._module.trainer
        is_evaluating = trainer.evaluating or trainer.sanity_checking
        if is_evaluating and not self._pads_evaluation:
            return without_padding(dataloader)
        return dataloader

    # The start and end of a run

    def setup_environment(self) -> None:
        super().setup_environment()
        reset_seed()
        self._during_run.enter_context(replaced(self, "_is_running", True))
        if self.world_size > 1:
            self._during_run.enter_context(metrics.metrics_over_all_ranks(self._module))
            trainer = self._module.trainer
            self._during_run.enter_context(logs_by_key(trainer, self._explaining_mismatches))
            self._during_run.enter_context(before_callbacks(trainer, self._before_callbacks))

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit":
            self._check_training()
            self._between_runs.close()
            if self._layer_sync is not None:
                self._during_run.enter_context(synchronized_batch_norms(self._module))
            for layer in self._module.modules() if self.world_size > 1 else ():
                if layer.training:  # the optimizer's check leaves the buffers to the strategy
                    refuse_unsynchronized(layer)
            if getattr(trainer, "_val_check_time_interval", None) is not None:
                self._during_run.enter_context(self._validating_by_one_clock(trainer))
            if self._scales_loss and isinstance(self.precision_plugin, MixedPrecision):
                self.precision_plugin.scaler = None
        self._shared_slots()  # notes which buffers are local, before a move replaces them
        super().setup(trainer)
        # Wrapping has covered the parameters that optimizers hold.
        wrapped = self._wrapped if trainer.state.fn == "fit" else []
        covered = {id(param) for optimizer in wrapped for param in params_of(optimizer)}
        if self._options.get("broadcast", True) and self.world_size > 1:
            slots = self._shared_slots(covered)
            _broadcast("model", [slot for slot in slots if slot.is_saved])
            broadcast_slots([s for s in slots if not s.is_saved], 0, dist.global_process_set)

    def model_to_device(self) -> None:
        self._module.to(self.root_device)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for config in self.lr_scheduler_configs:
            if config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau):
                self._during_run.enter_context(metrics.agreeing_on_the_metric(config.scheduler))

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        """Wraps here, because callbacks also assign optimizers in mid-run."""
        for optimizer in map(_unwrap, optimizers):
            if isinstance(optimizer, dist.DistributedOptimizer):
                _check_wrapped_with(optimizer, self._options)
            elif optimizer.param_groups:  # it has none where configure_optimizers returns None
                # The buffers follow `broadcast_buffers`, by `merge()` if there are local steps.
                are_merged = self._options.get("local_steps") and self._broadcasts_buffers
                local = [*self._local.names, *self._local.tensors(), *[BUFFERS] * (not are_merged)]
                dist.DistributedOptimizer(optimizer, self._module, local=local, **self._options)
                attach_grad_scaler(optimizer, getattr(self.precision_plugin, "scaler", None))
        Strategy.optimizers.fset(self, optimizers)  # type: ignore[attr-defined]

    def teardown(self) -> None:
        self._during_validation.close()
        self._during_run.close()
        # The Trainer keeps its optimizers, but a later backward pass is one rank's own affair.
        self._between_runs.close()
        self._between_runs.enter_context(self.block_backward_sync())
        super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        stacks = "_during_run", "_during_validation", "_between_runs"
        return {**super().__getstate__(), **{name: contextlib.ExitStack() for name in stacks}}

    # Training

    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        output = super().training_step(*args, **kwargs)
        if self._weight_key is not None and output is not None:
            if not isinstance(output, Mapping) or self._weight_key not in output:
                raise ValueError(
                    f"With weight_key={self._weight_key!r}, training_step must return "
                    f"{{'loss': loss, {self._weight_key!r}: the number of items in its mean}}."
                )
            self._weight = output[self._weight_key]
        return output

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        if self._weight_key is None and not self._scales_loss:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        if optimizer is None:
            raise ValueError(
                "manual_backward() does not know whose loss scale to apply. With loss_scale=, "
                "call optimizer.backward(loss) instead."
            )
        # Lightning has divided by the window's length, but the optimizer takes the mean itself.
        loss = closure_loss * self._module.trainer.accumulate_grad_batches
        loss = self.precision_plugin.pre_backward(loss, self._module)
        _unwrap(optimizer).backward(loss, weight=self._weight)
        return self.precision_plugin.post_backward(loss, self._module)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self._wrapped:
                stack.enter_context(optimizer.no_sync())
            yield

    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        model: LightningModule | torch.nn.Module | None = None,
        **kwargs: Any,
    ) -> Any:
        def run_and_reduce() -> Any:
            loss = closure()
            # Lightning unscales and clips next, and the last pass may have left the exchange open.
            if isinstance(optimizer, dist.DistributedOptimizer) and self._needs_whole_gradients():
                optimizer.synchronize()
            return loss

        self._buffers_differ = not self._options.get("local_steps")
        return super().optimizer_step(optimizer, run_and_reduce, model, **kwargs)

    def on_train_start(self) -> None:
        check_same_updates(self._module.trainer)

    def _before_callbacks(self, hook: str) -> None:
        """The script's hooks, which may average or save the model, find it equal on all ranks."""
        is_validating = hook == "on_validation_start" and self._module.trainer.state.fn == "fit"
        if is_validating or hook == "on_train_end":
            self._merge()
            self._share_buffers()
        elif hook == "on_train_batch_end" and self._buffers_differ:
            self._share_buffers()
        if is_validating:  # a backward pass there, as for a saliency map, is one rank's own affair
            self._during_validation.enter_context(self.block_backward_sync())

    def on_train_end(self) -> None:
        self._merge()  # again, since a callback may have put a rank's own average into the model
        self._share_buffers()
        self._end_run()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._is_running and not self._is_alone():
            self._merge()
        return super().lightning_module_state_dict()

    def _merge(self) -> None:
        for optimizer in self._wrapped:
            optimizer.merge()

    # Evaluation

    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        with self._inside("validation_step"):
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        with self._inside("test_step"):
            return super().test_step(*args, **kwargs)

    def on_validation_end(self) -> None:
        self._during_validation.close()
        if self._module.trainer.state.fn != "fit":
            self._end_run()

    def on_test_end(self) -> None:
        self._end_run()

    def on_predict_end(self) -> None:
        self._end_run()

    def _end_run(self) -> None:
        if self.world_size > 1:
            metrics.cache_results(self._module)

    # Collectives

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        collectives.check_group(group)
        if not isinstance(tensor, Tensor):
            return tensor
        with self._explaining_mismatches():
            return collectives.reduce(tensor, reduce_op, f"Lightning's reduce{self._where}")

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        collectives.check_group(group)
        with self._explaining_mismatches():
            return collectives.stack(tensor, sync_grads, f"Lightning's all_gather{self._where}")

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._is_alone() else super().reduce_boolean_decision(decision, all)

    def broadcast(self, obj: T, src: int = 0) -> T:
        if self._is_alone():
            return obj
        received: T = dist.broadcast_object(obj, src, "Lightning's broadcast")
        return received

    def barrier(self, name: str | None = None) -> None:
        if not self._is_alone():
            require_same("Lightning's barrier", "", dist.global_process_set)

    def _is_alone(self) -> bool:
        """In `on_exception`, where rank 0 must be able to save whatever has become of the rest."""
        return self._is_running and self._module.trainer.interrupted

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _wrapped(self) -> list[dist.DistributedOptimizer]:
        optimizers = map(_unwrap, self.optimizers)
        return [each for each in optimizers if isinstance(each, dist.DistributedOptimizer)]

    def _needs_whole_gradients(self) -> bool:
        """A sharded step is faster if nothing looks at the gradients before it."""
        if not self._options.get("shard"):
            return True
        module, hook = self._module, "on_before_optimizer_step"
        return bool(
            module.trainer.gradient_clip_val
            or getattr(self.precision_plugin, "scaler", None)
            or is_overridden("configure_gradient_clipping", module)
            or any(is_overridden(hook, each) for each in (module, *module.trainer.callbacks))  # type: ignore[attr-defined]
        )

    def _check_training(self) -> None:
        if self._weight_key is not None and not self._module.automatic_optimization:
            raise ValueError(
                "weight_key is for automatic optimization. In manual optimization, call "
                "optimizer.backward(loss, weight=n)."
            )
        calls_optimizer = self._weight_key is not None or self._scales_loss
        if calls_optimizer and is_overridden("backward", self._module):
            raise ValueError(
                "With weight_key or loss_scale the optimizer runs the backward pass, so the "
                "LightningModule's own backward() would be ignored. Remove the one or the other."
            )

    def _share_buffers(self) -> None:
        """Those that are not saved are mostly caches, whose shapes can differ between ranks."""
        self._buffers_differ = False
        if self._broadcasts_buffers and self.world_size > 1:
            _broadcast("buffers", [s for s in self._shared_slots() if s.is_buffer and s.is_saved])

    def _shared_slots(self, covered: Iterable[int] = ()) -> list[Slot]:
        root, apart = Root("model", "", weakref.ref(self._module)), self._local.tensors()
        return self._local.leave_out(root.slots(set(covered), set(map(id, apart))))

    def _validating_by_one_clock(self, trainer: Trainer) -> contextlib.AbstractContextManager[None]:
        loop = trainer.fit_loop.epoch_loop
        is_due_here = loop._should_check_val_fx

        def is_due(fetcher: Any) -> bool:
            """Ranks meet only after updates, since their windows can differ in length."""
            return not loop._should_accumulate() and self.broadcast(is_due_here(fetcher))

        return replaced(loop, "_should_check_val_fx", is_due)

    @contextlib.contextmanager
    def _inside(self, step: str) -> Iterator[None]:
        with replaced(self, "_where", f" in {step}"), self.block_backward_sync():
            yield

    @contextlib.contextmanager
    def _explaining_mismatches(self) -> Iterator[None]:
        try:
            yield
        except dist.MismatchError as error:
            module = self.lightning_module
            if self._pads_evaluation or module is None or module.trainer.training:
                raise
            raise dist.MismatchError(f"{error}\n{_UNEVEN_EVALUATION}") from None


def _check_options(options: Mapping[str, Any]) -> None:
    known = set(inspect.signature(dist.DistributedOptimizer.__new__).parameters)
    known -= {"cls", "optimizer", *_SET_BY_LIGHTNING}
    for name in options:
        if name in _SET_BY_LIGHTNING:
            raise TypeError(f"DistoptStrategy does not take {name}: {_SET_BY_LIGHTNING[name]}.")
        if name not in known:
            raise TypeError(
                f"DistoptStrategy has no option {name!r}. Besides weight_key, broadcast_buffers "
                f"and pad_evaluation, it takes the optimizer's {', '.join(sorted(known))}."
            )


def _check_wrapped_with(optimizer: dist.DistributedOptimizer, options: Mapping[str, Any]) -> None:
    present = optimizer._distopt.options.as_arguments()
    given = {name: options[name] for name in options if name in present and name != "groups"}
    wanted = check_options(**present | given).as_arguments()
    for name in given:
        if wanted[name] != present[name]:
            raise ValueError(
                f"DistoptStrategy has {name}={given[name]!r}, but the optimizer is wrapped "
                f"already, with {name}={present[name]!r}. Return a new, plain optimizer from "
                "configure_optimizers."
            )


def _broadcast(name: str, slots: Iterable[Slot]) -> None:
    tensors = ((slot.path, slot.read()) for slot in slots)
    dense = {path: t for path, t in tensors if t is not None and t.layout is torch.strided}
    if dense:
        broadcast_tensors(list(dense.values()), list(dense), 0, name, dist.global_process_set)


def _unwrap(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
