"""`self.log(..., sync_dist=True)`, matched between the ranks by key.

Lightning reduces each value without its key, whenever somebody first reads it. Here a step's value
is reduced under its own name, and an epoch's values are gathered with their keys, so that each
covers the ranks that have logged it. So is an epoch's value that a callback or a scheduler
monitors, since a decision must rest on all the data.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _METRICS,
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from torch import Tensor
from torchmetrics import Metric

import distopt.torch as dist
from distopt.base.attributes import replaced
from distopt.torch.lightning import collectives
from distopt.torch.lightning.hooks import before_callbacks
from distopt.torch.lightning.metrics import names_of_metrics

Explainer = Callable[[], contextlib.AbstractContextManager[None]]

# Where in an epoch a rank offers its values. In between lie the ends of the numbered loaders.
_READING, _AFTER_BATCHES, _AT_HOOKS = -2, -1, math.inf
_runs = itertools.count(1)  # a run that failed may have left requests, which no later one must meet


@contextlib.contextmanager
def logs_by_key(trainer: Trainer, explaining: Explainer) -> Iterator[None]:
    """`explaining` is entered around each wait for the other ranks."""

    # Only here can ranks meet between the module's hook and the callbacks that monitor its values.
    def meet(hook: str) -> None:
        if hook.endswith("_epoch_end") and isinstance(trainer._results, _Results):
            trainer._results.gather(_AT_HOOKS)

    run = dist.broadcast_object(next(_runs), name="Lightning's run")
    training = trainer.fit_loop.epoch_loop
    with contextlib.ExitStack() as stack:
        for loop in (training, training.val_loop, trainer.validate_loop, trainer.test_loop):
            results = _Results(loop is training, trainer.lightning_module, run, explaining)
            results.update(loop._results)  # Lightning resets what an interrupted run has left
            stack.callback(loop._results.update, results)
            stack.enter_context(replaced(loop, "_results", results))
        stack.enter_context(replaced(trainer._logger_connector, "__class__", _Connector))
        stack.enter_context(before_callbacks(trainer, meet))
        yield


class _Connector(_LoggerConnector):
    def on_batch_start(self, batch: Any, dataloader_idx: int | None = None) -> None:
        super().on_batch_start(batch, dataloader_idx)
        self._results.start_batch()

    def epoch_end_reached(self) -> None:
        super().epoch_end_reached()
        self._results.end_batches()

    def on_epoch_end(self) -> None:
        self._results.gather(_AT_HOOKS)
        super().on_epoch_end()

    @property
    def _results(self) -> "_Results":
        assert isinstance(self.trainer._results, _Results)
        return self.trainer._results


@dataclasses.dataclass
class _Entry:
    """What one rank has logged under a key in this epoch."""

    meta: _Metadata
    value: float | None  # None for a torchmetrics Metric
    samples: int


@dataclasses.dataclass
class _Offer:
    point: float
    entries: dict[str, _Entry]
    new_keys: set[str]
    metric_names: set[str]


class _Results(_ResultCollection):
    def __init__(
        self, training: bool, module: LightningModule, run: int, explaining: Explainer
    ) -> None:
        super().__init__(training)
        self._module, self._run, self._explaining = module, run, explaining
        self._batch_number = -1
        self._times_logged: collections.Counter[str] = collections.Counter()
        self._reducing: collections.deque[tuple[_ResultMetric, int]] = collections.deque()
        self._of_other_ranks = _ResultCollection(training)

    def __bool__(self) -> bool:
        return bool(len(self) or self._of_other_ranks)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, *args: Any, **options: Any) -> None:
        if options.get("sync_dist"):
            collectives.check_group(options.get("sync_dist_group"))
        super().log(*args, **{**options, "sync_dist_fn": _Sync.no_op})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        super().update_metrics(key, value, batch_size)
        result = self[key]
        if not (result.meta.on_step and result.is_tensor and _is_shared(result)):
            return
        self._times_logged[key] += 1
        name = f"{_title(result.meta)}, batch {self._batch_number} of run {self._run}"
        name += f", call {self._times_logged[key]}" if self._times_logged[key] > 1 else ""
        op = collectives.check_op(result.meta.sync.op)
        handle = dist.allreduce_async(result._forward_cache.detach(), name=name, op=op)
        self._reducing.append((result, handle))

    def metrics(self, on_step: bool) -> _METRICS:
        if self._module.trainer.interrupted:  # the Trainer keeps the values that all ranks had
            return _METRICS(callback={}, log={}, pbar={})
        self._finish_step()
        if on_step:
            return super().metrics(on_step)
        if self._new_keys():
            self.gather(_READING)
        self._of_other_ranks.dataloader_idx = self.dataloader_idx
        metrics: Any = self._of_other_ranks.metrics(on_step)
        for kind, own in super().metrics(on_step).items():
            metrics[kind].update(own)
        return metrics  # type: ignore[no-any-return]

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        super().reset(metrics, fx)
        self._of_other_ranks.reset(metrics, fx)

    def start_batch(self) -> None:
        self._batch_number += 1
        self._times_logged.clear()

    def end_batches(self) -> None:
        self._batch_number = -1
        self.gather(_AFTER_BATCHES if self.dataloader_idx is None else self.dataloader_idx)

    def gather(self, point: float) -> None:
        """Computes the epoch's values over all ranks.

        One rank may read them earlier than the others, as rank 0's progress bar does. So ranks
        exchange offers in rounds, and those that are ahead stay for as many as the others need.
        """
        new_keys, names = self._new_keys(), set(names_of_metrics(self._module).values())
        while True:
            own = _Offer(point, self._entries(), new_keys, names)
            with self._explaining(), _naming(new_keys if point == _READING else set()):
                offers = dist.allgather_object(own, "the epoch's self.log(sync_dist=True)")
            leaving = _ranks_that_go_on(offers)
            for key in sorted({key for rank in leaving for key in _keys_for(rank, offers)}):
                self._compute(key, offers)
            if dist.rank() in leaving:
                return

    def _finish_step(self) -> None:
        while self._reducing:
            result, handle = self._reducing.popleft()
            try:
                with self._explaining():
                    result._forward_cache = dist.synchronize(handle)
            except dist.MismatchError as error:
                raise dist.MismatchError(
                    f"{error}\nA step's value with sync_dist=True must be logged by every rank in "
                    f"that step. If only some have {result.meta.name!r}, log it with "
                    "on_step=False, on_epoch=True, or without sync_dist."
                ) from None

    def _of_the_epoch(self) -> dict[str, _ResultMetric]:
        trainer: Any = self._module.trainer
        deciders = [*trainer.callbacks, *trainer.lr_scheduler_configs]
        monitored = {str(each.monitor) for each in deciders if getattr(each, "monitor", None)}
        return {
            key: result
            for key, result in self.items()
            if result.meta.on_epoch
            and not result.has_reset
            and _is_shared(result, not monitored.isdisjoint(self._forked_name(result, False)))
        }

    def _new_keys(self) -> set[str]:
        return {key for key, result in self._of_the_epoch().items() if result._computed is None}

    def _entries(self) -> dict[str, _Entry]:
        return {
            key: _Entry(
                dataclasses.replace(result.meta, _sync=_Sync()),
                result.value.item() if result.is_tensor else None,
                int(getattr(result, "cumulated_batch_size", 0)),
            )
            for key, result in self._of_the_epoch().items()
        }

    def _compute(self, key: str, offers: list[_Offer]) -> None:
        entries = {
            rank: each.entries[key] for rank, each in enumerate(offers) if key in each.entries
        }
        _check_alike(entries)
        first = next(iter(entries.values()))
        if first.value is None:
            _check_all_have_the_metric(first.meta, entries, offers)
        if dist.rank() in entries:
            result = self[key]
        else:
            result = self._of_other_ranks[key] = _ResultMetric(first.meta, first.value is not None)
            if first.value is None:
                result.value = self._module.get_submodule(str(first.meta.metric_attribute))
        if first.value is None:
            result._computed = result.value.compute()
        else:
            value = _reduce(list(entries.values()))
            result._computed = value.to(self._module.device, result.value.dtype)


def _is_shared(result: _ResultMetric, is_monitored: bool = False) -> bool:
    if result.meta.sync.rank_zero_only:
        return False
    if isinstance(result.value, Metric):
        return result.value.sync_on_compute and result.value.process_group is None
    # The script may have reduced the value itself, which only a sum would count twice.
    return result.meta.sync.should or (is_monitored and not result.meta.is_sum_reduction)


def _ranks_that_go_on(offers: list[_Offer]) -> list[int]:
    """Those that are furthest behind, but for a reader of a key that another has yet to log."""
    point = min(offer.point for offer in offers)
    behind = [rank for rank, offer in enumerate(offers) if offer.point == point]
    if point != _READING:
        return behind
    common = set.intersection(*(set(offers[rank].entries) for rank in behind))
    return [rank for rank in behind if offers[rank].new_keys <= common] or behind


def _keys_for(rank: int, offers: list[_Offer]) -> set[str]:
    """A reader needs its own keys, since the others may be ahead of it."""
    if offers[rank].point == _READING:
        return offers[rank].new_keys
    return set().union(*(offer.new_keys for offer in offers))


def _reduce(entries: list[_Entry]) -> Tensor:
    meta = entries[0].meta
    values = torch.tensor([entry.value for entry in entries], dtype=torch.float64)
    if meta.is_mean_reduction:  # each value is a sum over its samples
        return values.sum() / sum(entry.samples for entry in entries)
    return meta.reduce_fx(values)  # type: ignore[no-any-return]


def _check_alike(entries: dict[int, _Entry]) -> None:
    def form(entry: _Entry) -> str:
        if entry.value is None:
            return f"the Metric {entry.meta.metric_attribute!r}"
        return f"a value with reduce_fx={entry.meta.reduce_fx.__name__}"

    first_rank, first = next(iter(entries.items()))
    for rank, entry in entries.items():
        if form(entry) != form(first):
            raise dist.MismatchError(
                f"Ranks disagree on {_title(first.meta)}: it is {form(first)} on rank "
                f"{first_rank}, and {form(entry)} on rank {rank}. Log it alike on every rank, or "
                "use two keys."
            )


def _check_all_have_the_metric(
    meta: _Metadata, entries: dict[int, _Entry], offers: list[_Offer]
) -> None:
    for rank, offer in enumerate(offers):
        if rank not in entries and meta.metric_attribute not in offer.metric_names:
            raise dist.MismatchError(
                f"Rank {next(iter(entries))} has a Metric for {_title(meta)}, which rank {rank} "
                "neither logs nor holds. Make it an attribute of the LightningModule on every "
                "rank, or give it sync_on_compute=False."
            )


def _title(meta: _Metadata) -> str:
    return f"self.log({meta.name!r}) in {meta.fx}"


@contextlib.contextmanager
def _naming(keys: set[str]) -> Iterator[None]:
    try:
        yield
    except dist.MismatchError as error:
        if not keys:
            raise
        raise dist.MismatchError(
            f"{error}\nThis rank reads the Trainer's metrics, and waits for the other ranks' "
            f"values of {', '.join(sorted(keys))}. Read them on every rank, or in a later hook."
        ) from None
