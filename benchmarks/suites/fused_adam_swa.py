"""FusedAdamSWA, in one process

The peer is the fastest that torch offers for the same work: fused Adam on float32 gradients that
are already there, a foreach average, and a foreach copy to bfloat16. FusedAdamSWA reads bfloat16
gradients. GB/s counts each byte that is read or written once.
"""

import os
import statistics
from collections.abc import Callable, Iterator

import torch

from benchmarks.measure import Contender, interleave
from benchmarks.rows import Row
from distopt.torch.fused import FusedAdamSWA

RANKS = 1

_DECAY = 0.999
_WIDE = [(2048, 2048), (2048,)] * 4
_DEEP = [(64, 64), (64,), (64,), (64,)] * 100
_PEER = "fused Adam + average + copy"
# Read and written: the master, two moments and the average. The gradient is read, the copy written.
_BYTES_PER_PARAMETER = 2 * 4 * 4 + 2 + 2


def run() -> Iterator[Row]:
    cores = len(os.sched_getaffinity(os.getppid()))
    for threads in sorted({1, cores}):
        torch.set_num_threads(threads)
        yield from _large(f"16.8 M parameters, {threads} thread{'s' * (threads > 1)}", threads == 1)
    torch.set_num_threads(1)
    timings = interleave({"distopt": _ours(_DEEP), _PEER: _torch(_DEEP)}, seconds=2)
    yield timings.compare("400 small tensors, 1 thread", _PEER)


def _large(case: str, pinned: bool) -> Iterator[Row]:
    moved = _BYTES_PER_PARAMETER * sum(torch.Size(shape).numel() for shape in _WIDE)
    source, target = torch.ones(2, moved // 8)
    calls = {"distopt": _ours(_WIDE), _PEER: _torch(_WIDE), "copy": lambda: target.copy_(source)}
    timings = interleave({name: Contender(call, pinned) for name, call in calls.items()}, seconds=5)
    yield timings.compare(case, _PEER, target=1.5)
    row = timings.compare(case, "copy")
    row.peer = "a plain copy of as many bytes"
    row.ours, row.theirs = (
        f"{moved / statistics.median(timings.best(name)) / 1e9:.1f} GB/s"
        for name in ("distopt", "copy")
    )
    yield row


def _weights(shapes: list[tuple[int, ...]]) -> tuple[list[torch.Tensor], ...]:
    masters = [torch.randn(shape) for shape in shapes]
    return masters, [p.bfloat16() for p in masters], [p.clone() for p in masters]


def _ours(shapes: list[tuple[int, ...]]) -> Callable[[], object]:
    masters, computes, averages = _weights(shapes)
    for compute in computes:
        compute.grad = torch.randn_like(compute)
    optimizer = FusedAdamSWA(masters, computes, averages, _DECAY)
    return lambda: optimizer.step(grad_clip_scale=0.5)


def _torch(shapes: list[tuple[int, ...]]) -> Callable[[], object]:
    masters, computes, averages = _weights(shapes)
    for master in masters:
        master.grad = torch.randn_like(master)
    optimizer = torch.optim.Adam(masters, fused=True)

    def step() -> None:
        optimizer.step()
        torch._foreach_lerp_(averages, masters, 1 - _DECAY)
        torch._foreach_copy_(computes, masters)

    return step
