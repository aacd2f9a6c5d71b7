"""A PyTorch step on 2 ranks, without the time in the replica's check and with it."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import distopt.torch as dist
from benchmarks import torch_models as models
from benchmarks.measure import pin
from benchmarks.rows import Row, format_seconds
from distopt.torch.replica.check import ReplicaCheck
from distopt.training.replica import SLICES

ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
_ROUNDS = 4  # each of as many steps as there are slices
_WAYS_IN = ("note_pass", "after_exchange", "begin", "before_update")


class _Stopwatch:
    """A difference of 1% between two contenders would drown in the machine's drift."""

    def __init__(self) -> None:
        self.seconds, self._is_running = 0.0, False

    def timing(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:
                return method(*args, **kwargs)
            self._is_running, start = True, time.perf_counter()
            result = method(*args, **kwargs)
            self._is_running = False
            self.seconds += time.perf_counter() - start
            return result

        return timed


def _normalized() -> tuple[nn.Module, Tensor]:
    torch.manual_seed(dist.rank())
    blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(20)]
    return nn.Sequential(*(each for block in blocks for each in block)), torch.randn(16, 32, 16, 16)


def _row(case: str, step: models.Step, stopwatch: _Stopwatch) -> Row:
    for _ in range(3):
        step()
    totals, rests = [], []
    for _ in range(_ROUNDS):
        stopwatch.seconds, start = 0.0, time.perf_counter()
        for _ in range(SLICES):
            step()
        total = time.perf_counter() - start
        # The slower rank's: the other's time in the check is mostly a wait for that one.
        spent = min(dist.allgather_object(stopwatch.seconds))
        totals.append(total / SLICES)
        rests.append((total - spent) / SLICES)
    ratios = [rest / total for rest, total in zip(rests, totals, strict=True)]
    low, ratio, high = statistics.quantiles(ratios, n=4)
    times = (format_seconds(statistics.median(each)) for each in (totals, rests))
    return Row(case, "no check", *times, ratio, (low, high), 0.99)


def run() -> Iterator[Row]:
    dist.init()
    pin(True)
    stopwatch = _Stopwatch()
    with contextlib.ExitStack() as patches:
        for name in _WAYS_IN:
            timed = stopwatch.timing(getattr(ReplicaCheck, name))
            patches.enter_context(mock.patch.object(ReplicaCheck, name, timed))
        for name in (*models.MODELS, "batch normalisation"):
            for shard in (False, True):
                model, inputs = models.build(name) if name in models.MODELS else _normalized()
                optimizer = dist.DistributedOptimizer(models.fused_adamw(model), model, shard=shard)
                step = models.plain_step(model, optimizer, inputs)
                yield _row(name + ", sharded" * shard, step, stopwatch)
