"""A 32 MiB allreduce on 2 hosts with 2 ranks each, joined at 1 Gbit/s."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.distributed
from mpi4py import MPI

import distopt
from benchmarks.measure import Contender, interleave
from benchmarks.process_group import process_group
from benchmarks.rows import Row, format_seconds, seconds_on_link
from hosts.namespaces import bytes_sent

HOSTS = (2, 2)
_BYTES = 32 << 20
_ROUNDS = 5


def _times_the_tensor(call: Callable[[], object]) -> float:
    """What the busier host sends in one call."""
    world = MPI.COMM_WORLD
    world.Barrier()
    before = bytes_sent()
    world.Barrier()
    call()
    world.Barrier()
    most: int = world.allreduce(bytes_sent() - before, MPI.MAX)
    return most / _BYTES


def run() -> Iterator[Row]:
    distopt.init()
    array = np.full(_BYTES // 4, 0, np.float32)
    ours = partial(distopt.allreduce, array, op=distopt.Sum)
    with process_group():
        calls = {
            "distopt": ours,
            "bfloat16": partial(ours, compression=distopt.Compression.bf16),
            "MPI": partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, array),
            "Gloo": partial(torch.distributed.all_reduce, torch.from_numpy(array)),
        }
        contenders = {name: Contender(call, pinned=False) for name, call in calls.items()}
        timings = interleave(contenders, 0, _ROUNDS)
        sent = {name: _times_the_tensor(call) for name, call in calls.items()}

    on_link, own = seconds_on_link(_BYTES), statistics.median(timings.best("distopt"))
    times = map(format_seconds, (own, on_link))
    yield Row("time", "the tensor once, at link speed", *times, on_link / own, target=0.85)
    for peer in ("MPI", "Gloo"):
        yield timings.compare("time", peer)
    row = timings.compare("time with bfloat16", "distopt", 1.8, ours="bfloat16")
    row.peer = "no compression"
    yield row
    for peer, theirs in [("the tensor once", 1), *((name, sent[name]) for name in ("MPI", "Gloo"))]:
        sizes = (f"{figure * _BYTES / 2**20:.1f} MiB" for figure in (sent["distopt"], theirs))
        target = 1 / 1.1 if peer not in sent else None
        yield Row("sent by a host", peer, *sizes, theirs / sent["distopt"], target=target)
