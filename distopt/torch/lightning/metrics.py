"""Makes metrics, and the decisions that depend on them, cover all ranks.

Lightning and torchmetrics ask `torch.distributed` whether there are other ranks. It knows of none,
so they would use each rank's share of the data without a word.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

import numpy as np
import torch
import torchmetrics.metric
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.trainer.connectors.logger_connector import result
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat

import distopt.torch as dist
from distopt.base.attributes import replaced


@contextlib.contextmanager
def metrics_over_all_ranks(module: nn.Module) -> Iterator[None]:
    """The class is patched, as metrics also live in callbacks and dicts, or are made mid-run."""
    plain_sync, sync_states = Metric.sync, Metric._sync_dist

    @functools.wraps(plain_sync)
    def sync(
        metric: Metric,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable[[], bool] | None = None,
    ) -> None:
        asks = distributed_available or metric.distributed_available_fn
        has_own_group = (process_group or metric.process_group) is not None
        is_ours = asks is torchmetrics.metric.jit_distributed_available and not has_own_group
        if is_ours and should_sync:
            name = names_of_metrics(module).get(id(metric), type(metric).__name__)
            dist_sync_fn = dist_sync_fn or functools.partial(_gather, f"the state of {name}")
            distributed_available = dist.is_initialized
        plain_sync(metric, dist_sync_fn, process_group, should_sync, distributed_available)

    def sync_lists_whole(metric: Metric, dist_sync_fn: Any, process_group: Any = None) -> None:
        """torchmetrics gathers most lists entry by entry, of which ranks have unequal numbers."""
        lists = {}
        if getattr(dist_sync_fn, "func", None) is _gather:
            lists = _gather_lists(dist_sync_fn.args[0], metric)
        others = {key: each for key, each in metric._reductions.items() if key not in lists}
        with replaced(metric, "_reductions", others):
            sync_states(metric, dist_sync_fn, process_group)
        for key, entries in lists.items():
            reduction: Any = metric._reductions[key]
            setattr(metric, key, reduction(entries) if reduction and entries else entries)

    # The last turns on Lightning's warning of an epoch's value that lacks sync_dist=True.
    with (
        replaced(Metric, "sync", sync),
        replaced(Metric, "_sync_dist", sync_lists_whole),
        replaced(result, "_distributed_is_initialized", dist.is_initialized),
    ):
        yield


def names_of_metrics(module: nn.Module) -> dict[int, str]:
    """By their `id`, since a Metric's `==` builds another Metric."""
    return {id(each): name for name, each in module.named_modules() if isinstance(each, Metric)}


def cache_results(module: nn.Module) -> None:
    """For the end of a run, after which `compute()` may be called on one rank and cannot gather.

    A metric returns its cached result until its next update.
    """
    own = dict(_outermost_metrics(module, "module"))
    by_rank = dist.allgather_object(
        {name: any(map(_lacks_result, metric.modules())) for name, metric in own.items()},
        "the metrics at the end of a run",
    )
    for name in by_rank[0]:
        if all(name in each for each in by_rank) and any(each[name] for each in by_rank):
            parts = [part for part in own[name].modules() if isinstance(part, Metric)]
            for part in parts:
                part._computed = None  # so that every rank gathers
            try:
                own[name].compute()
            except dist.DistoptError:
                raise
            except Exception:  # the script never asked, and gets this error if it does
                for part in parts:
                    part.unsync(should_unsync=part._is_synced)


def _outermost_metrics(
    module: nn.Module, path: str
) -> Iterator[tuple[str, Metric | MetricCollection]]:
    for name, child in module.named_children():
        if isinstance(child, Metric | MetricCollection):
            yield f"{path}.{name}", child
        else:
            yield from _outermost_metrics(child, f"{path}.{name}")


def _lacks_result(part: nn.Module) -> bool:
    return isinstance(part, Metric) and part.update_called and part._computed is None


def agreeing_on_the_metric(scheduler: Any) -> contextlib.AbstractContextManager[None]:
    """Gives a plateau scheduler the ranks' mean, so that their rates cannot drift apart."""
    # Not the instance's `step`, which would end up in its state_dict().
    return replaced(scheduler, "__class__", _agreeing_class(scheduler.__class__))


@functools.cache
def _agreeing_class(plain_class: Any) -> type:
    def step(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        """Schedulers differ in where they take the metric."""
        args, kwargs = apply_to_collection((args, kwargs), (Real, Tensor, np.ndarray), _agreed)
        return plain_class.step(scheduler, *args, **kwargs)

    return type(plain_class.__name__, (plain_class,), {"step": step})


def _agreed(number: Any) -> Any:
    own = torch.as_tensor(number, dtype=torch.float64).detach().cpu()
    by_rank = dist.allgather(own.unsqueeze(0), name="a plateau scheduler's metric")
    return number if (by_rank == own).all() else by_rank.mean(0)


def _by_rank(name: str, own: Any, device: torch.device | str) -> list[Any]:
    """As objects, since the ranks' states can differ in any dimension, and in dtype if empty."""
    # Copies, since the pickle of a view holds all of its base.
    sent = apply_to_collection(own, Tensor, lambda each: each.detach().to("cpu", copy=True))
    gathered: list[Any] = move_data_to_device(dist.allgather_object(sent, name), device)
    gathered[dist.rank()] = own  # keeps its graph
    return gathered


def _gather(name: str, tensor: Tensor, group: Any = None) -> list[Tensor]:
    return _by_rank(name, tensor, tensor.device)


def _gather_lists(name: str, metric: Metric) -> dict[str, list[Any]]:
    """The ranks' entries take turns, as their samples do."""
    own = {
        key: state
        for key, reduction in metric._reductions.items()
        if isinstance(state := getattr(metric, key), list) and reduction is not dim_zero_cat
    }
    if not own:
        return {}
    by_rank = _by_rank(name, own, "cpu" if metric.compute_on_cpu else metric.device)
    turns = {key: itertools.zip_longest(*(each[key] for each in by_rank)) for key in own}
    return {key: [each for turn in turns[key] for each in turn if each is not None] for key in own}
