"""A step of fit in Keras 3 on PyTorch, with Adam and 16 samples a rank."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch

import distopt.keras as dist
from benchmarks.rows import Row
from benchmarks.suites._keras_steps import BATCH, against_no_exchange, batch_for

ENVIRONMENT = {"KERAS_BACKEND": "torch"}


def step_of(model: Any, shape: str, samples: int = BATCH) -> Callable[[], object]:
    model.train_on_batch(*batch_for(shape, samples))
    batches = [tuple(map(torch.from_numpy, batch_for(shape, samples)))]
    return lambda: model.train_function(batches)


def run() -> Iterator[Row]:
    dist.init()
    yield from against_no_exchange(keras, "PyTorch", step_of)
