"""A step of fit in Keras 3 on TensorFlow, on 2 hosts with 1 rank each, joined at 1 Gbit/s."""

from collections.abc import Iterator

import distopt.keras as dist
from benchmarks.rows import Row
from benchmarks.suites._keras_hosts import against_the_limit
from benchmarks.suites._keras_steps import tensorflow_step

HOSTS = (1, 1)
ENVIRONMENT = {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "2"}


def run() -> Iterator[Row]:
    dist.init()
    yield from against_the_limit("TensorFlow", tensorflow_step, overlaps=True)
