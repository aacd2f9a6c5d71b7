"""`Trainer`."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import unwrap_peft_model

import distopt.torch as dist
from distopt.base.attributes import replaced
from distopt.torch.huggingface import loaders
from distopt.torch.huggingface.accelerator import Accelerator, Pass
from distopt.torch.huggingface.job import check_job
from distopt.torch.optimizer_tensors import compute_params_of

_IGNORED = -100  # as a label
_CAUSAL_MODELS = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """transformers' `Trainer`, with its arguments, over the ranks of any launcher.

    It wraps an optimizer that is not wrapped yet. An update is that of one process on the whole
    batch, whatever the numbers of ranks and passes, and also at the end of an epoch.

    >>> Trainer(model, TrainingArguments(), train_dataset=dataset).train()

    For a subclass of the stock one, list both: `class Mine(Trainer, Seq2SeqTrainer)`.
    """

    optimizer: Any
    _counts: collections.deque[float | None]  # the items of the window's next passes, or fillers
    _total: float  # the window's items, on all ranks
    _counted: float  # those that `num_items_in_batch` stands for

    def create_accelerator_and_postprocess(self) -> None:
        """Makes the accelerator distopt's. The stock method takes no class."""
        super().create_accelerator_and_postprocess()
        check_job(self.accelerator)
        self.accelerator.__class__ = Accelerator
        self.accelerator._trainers_steps = self.args.gradient_accumulation_steps
        self.accelerator.even_batches = True  # by fillers, which do not count
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    # Weights

    def count_items(self, inputs: Any) -> float:
        """How many items a batch's loss is a mean over. Override it for a loss of another kind.

        These are its labels other than -100 if it has classes or tokens, and else its samples.
        """
        given = inputs if isinstance(inputs, Mapping) else {}
        labels = given.get("shift_labels", given.get("labels"))
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return loaders.count_samples(inputs)
        name = type(unwrap_peft_model(self.model)).__name__
        if (self._loss_shifts_labels or name in _CAUSAL_MODELS) and "shift_labels" not in given:
            labels = labels[..., 1:]
        return int(labels.ne(_IGNORED).sum())

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | int | None]:
        """A window's batches, and the number of their items on all ranks."""
        batches, real, self._counts = [], [], collections.deque()
        for batch in itertools.islice(epoch_iterator, num_batches):
            is_real = loaders.share_of(self.accelerator.gradient_state.active_dataloader).own > 0
            batches.append(batch if is_real else copy.copy(batch))  # a filler is emptied later
            real += [batch] * is_real
            self._counts.append(self.count_items(batch) if is_real else None)
        self.accelerator._ends_with_filler = len(real) < len(batches)
        # For some models, the count that the stock Trainer divides by is not that of the items.
        with self._counting_alone():
            divisor = self._get_num_items_in_batch(real or batches, device)
        own_divisor = torch.as_tensor(divisor).max().item() if real and divisor is not None else 0
        own = torch.tensor([sum(filter(None, self._counts)), own_divisor], dtype=torch.float64)
        totals = dist.allreduce(own, op=dist.Sum, name="the items of a Trainer's window")
        self._total = totals[0].item()
        if divisor is None:
            return batches, None
        self._counted, whole = (totals if self.args.average_tokens_across_devices else own).tolist()
        return batches, torch.full_like(torch.as_tensor(divisor, device=device), whole)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Tensor | float | None = None
    ) -> Tensor:
        """One pass. Returns its part of the whole batch's loss, times the number of ranks."""
        count = self._counts.popleft()
        with contextlib.ExitStack() as stack:
            if self.loss_is_scaled_for_ga:  # the subclass has weighed the passes by itself
                part = float(count is not None)
                this = Pass(part * self.current_gradient_accumulation_steps, 1.0)
            else:
                # As a batch of its own, its loss is a mean, whether or not it uses the count.
                part, this = count * dist.size() / self._total if count else 0, Pass(1, count or 0)
                stack.enter_context(self._counting_alone())
                stack.enter_context(replaced(self, "current_gradient_accumulation_steps", 1))
                if count and num_items_in_batch is not None:
                    num_items_in_batch = num_items_in_batch * count / self._counted
            stack.enter_context(replaced(self.accelerator, "_trainers_pass", this))
            loss = super().training_step(model, inputs, num_items_in_batch)
        if count is None and isinstance(inputs, MutableMapping):
            # Its tokens and operations are counted next.
            inputs.update({k: v[:0] for k, v in inputs.items() if getattr(v, "shape", ())})
        return loss * part if part else torch.zeros_like(loss)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """A batch's loss is its own mean, as in one process."""
        with self._counting_alone():
            return super().prediction_step(*args, **kwargs)

    def _counting_alone(self) -> contextlib.AbstractContextManager[None]:
        if self.args.world_size == 1:  # where the setting is about DataParallel
            return contextlib.nullcontext()
        return replaced(self.args, "average_tokens_across_devices", False)

    # Clipping

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if self._may_clip_in_step(model):
            return self.optimizer.clip_in_step(self.args.max_grad_norm)
        return super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and self._may_clip_in_step(model):
            return self.optimizer.clip_in_step(math.inf)
        return super()._get_grad_norm(model, grad_norm)

    def _may_clip_in_step(self, model: nn.Module) -> bool:
        """Unless something looks at the clipped gradients first, or the norm covers others too."""
        hooks = {type(each).on_pre_optimizer_step for each in self.callback_handler.callbacks}
        if self.accelerator.scaler or hooks - {TrainerCallback.on_pre_optimizer_step}:
            return False
        held = set(map(id, compute_params_of(self.optimizer.optimizer)))
        return all(id(param) in held for param in model.parameters() if param.requires_grad)

    # Checkpoints

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """With `local_steps`, it merges the ranks before it evaluates or saves, and at its end."""
        output = super().train(*args, **kwargs)
        self.optimizer.merge()
        return output

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self.control.should_evaluate or self.control.should_save:
            self.optimizer.merge()
        return super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.args.should_save and self.optimizer.optimizer._distopt.options.shard:
            self.optimizer.state_dict()  # in which the rank that writes gathers the shards
        super()._save_optimizer_and_scheduler(output_dir)
