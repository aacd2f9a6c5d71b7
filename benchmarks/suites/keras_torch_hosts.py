"""A step of fit in Keras 3 on PyTorch, on 2 hosts with 1 rank each, joined at 1 Gbit/s."""

from collections.abc import Iterator

import distopt.keras as dist
from benchmarks.rows import Row
from benchmarks.suites._keras_hosts import against_the_limit
from benchmarks.suites.keras_torch import step_of

HOSTS = (1, 1)
ENVIRONMENT = {"KERAS_BACKEND": "torch"}


def run() -> Iterator[Row]:
    dist.init()
    yield from against_the_limit("PyTorch", step_of, overlaps=False)
