"""A PyTorch training step on 2 hosts with 1 rank each, joined at 1 Gbit/s."""

import functools
import os
from collections.abc import Iterator
from unittest import mock

from torch import Tensor

import distopt.torch as dist
from benchmarks import torch_models as models
from benchmarks.measure import Contender, interleave
from benchmarks.process_group import process_group
from benchmarks.rows import Row, seconds_on_link
from benchmarks.suites._links import Build, balanced_batch, bytes_of, ddp_variants, stack, wrapped

HOSTS = (1, 1)
# glibc keeps freed memory, or page faults would fall on whichever contender has its turn.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "1073741824", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
_SHAPES = ((8, 512), (16, 384))  # layers and width
_SECONDS = 20


def _contenders(build: Build, inputs: Tensor) -> dict[str, Contender]:
    with mock.patch.dict(os.environ, DISTOPT_OVERLAP="off"):
        in_turn = wrapped(build(), inputs)
    return {
        "distopt": Contender(wrapped(build(), inputs)),
        "sharded": Contender(wrapped(build(), inputs, shard=True)),
        "no overlap": Contender(in_turn),
        "no exchange": Contender(models.unwrapped_step(build(), inputs)),
        **ddp_variants("DDP", build, inputs),
    }


def run() -> Iterator[Row]:
    dist.init()
    with process_group():
        for layers, width in _SHAPES:
            build = functools.partial(stack, layers, width)
            on_link = seconds_on_link(bytes_of(build()))
            inputs = balanced_batch(build(), width, on_link)
            timings = interleave(_contenders(build, inputs), _SECONDS)
            case = f"{layers} layers of width {width}, {timings.add_limit('no exchange', on_link)}"
            yield timings.compare(case, "the limit", 0.85)
            yield timings.compare(case, "DDP", 1.15)
            yield timings.compare(case, "no overlap", 1.25)
            yield timings.compare(f"{case}, sharded", "distopt", 1.0, ours="sharded")
