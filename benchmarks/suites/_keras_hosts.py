"""A step of fit between two hosts, with as much computation as traffic."""

import os
import timeit
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
from mpi4py import MPI

import distopt.keras as dist
from benchmarks.measure import interleave, pin
from benchmarks.rows import Row, seconds_on_link
from benchmarks.suites._keras_steps import NO_EXCHANGE, SECONDS, create

_SHAPE, _TRIAL_SAMPLES = "middling", 256

StepOf = Callable[[Any, str, int], Callable[[], object]]


def against_the_limit(family: str, step_of: StepOf, overlaps: bool) -> Iterator[Row]:
    def step(samples: int, overlap: str | None = None) -> Callable[[], object]:
        with mock.patch.dict(os.environ, DISTOPT_OVERLAP=overlap or "auto"):
            model = create(keras, _SHAPE, dist.DistributedOptimizer if overlap else lambda own: own)
            return step_of(model, _SHAPE, samples)

    on_link, trial = seconds_on_link(4 * create(keras, _SHAPE).count_params()), step(_TRIAL_SAMPLES)
    pin(True)
    taken = MPI.COMM_WORLD.allreduce(min(timeit.repeat(trial, number=1, repeat=5)), MPI.MAX)
    samples = round(_TRIAL_SAMPLES * on_link / taken)
    steps = {"distopt": step(samples, "auto"), NO_EXCHANGE: step(samples)}
    if overlaps:
        steps["no overlap"] = step(samples, "off")
    timings = interleave(steps, SECONDS)
    case = f"{family}, {timings.add_limit(NO_EXCHANGE, on_link)}"
    yield timings.compare(case, "the limit", 0.85)
    yield timings.compare(case, "no overlap" if overlaps else NO_EXCHANGE)
