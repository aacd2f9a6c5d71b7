"""An allreduce on ZeroMQ, between 2 hosts with 1 rank each, on a link with no limit."""

from collections.abc import Iterator

from benchmarks.rows import Row
from benchmarks.suites._networks import compare

HOSTS = (1, 1)
LINKS = (None,)


def run() -> Iterator[Row]:
    return compare(target=0.8)
