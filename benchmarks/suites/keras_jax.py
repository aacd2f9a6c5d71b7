"""A step of fit in Keras 3 on JAX, with Adam and 16 samples a rank."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras

import distopt.keras as dist
from benchmarks.rows import Row
from benchmarks.suites._keras_steps import BATCH, against_no_exchange, batch_for

ENVIRONMENT = {"KERAS_BACKEND": "jax"}


def step_of(model: Any, shape: str, samples: int = BATCH) -> Callable[[], object]:
    model.train_on_batch(*batch_for(shape, samples))
    batches = itertools.repeat(tuple(map(jax.device_put, batch_for(shape, samples))))
    weights = (model.trainable_variables, model.non_trainable_variables)
    groups = (*weights, model.optimizer.variables, model.metrics_variables)
    state = tuple([variable.value for variable in group] for group in groups)

    def step() -> None:
        nonlocal state
        logs, state = model.train_function(state, batches)
        logs["loss"].block_until_ready()

    return step


def run() -> Iterator[Row]:
    dist.init()
    yield from against_no_exchange(keras, "JAX", step_of)
