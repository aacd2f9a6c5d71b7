"""FusedAdamSWA, in one process

The peer is the fastest that torch offers for the same work: fused Adam on float32 gradients that
are already there, a foreach average, and a foreach copy to bfloat16. FusedAdamSWA reads bfloat16
gradients. GB/s counts each byte that is read or written once.
"""

import os
import statistics
from collections.abc import Callable, Iterator

import torch

from benchmarks.measure import Contender, Timings, interleave
from benchmarks.rows import Row
from distopt.torch.fused import FusedAdamSWA

RANKS = 1

_DECAY = 0.999
_WIDE = [(2048, 2048), (2048,)] * 4
DEEP = [(64, 64), (64,), (64,), (64,)] * 100
PEER = "fused Adam + average + copy"
# Read and written: the master, two moments and the average. The gradient is read, the copy written.
_BYTES_PER_PARAMETER = 2 * 4 * 4 + 2 + 2


def run() -> Iterator[Row]:
    cores = len(os.sched_getaffinity(os.getppid()))
    for threads in sorted({1, cores}):
        torch.set_num_threads(threads)
        yield from _large(f"16.8 M parameters, {threads} thread{'s' * (threads > 1)}", threads == 1)
    torch.set_num_threads(1)
    timings = interleave({"distopt": _ours(DEEP, "cpu"), PEER: _torch(DEEP, "cpu")}, seconds=2)
    yield timings.compare("400 small tensors, 1 thread", PEER)


def _large(case: str, pinned: bool) -> Iterator[Row]:
    calls = contenders(_WIDE, "cpu")
    timings = interleave({name: Contender(call, pinned) for name, call in calls.items()}, seconds=5)
    yield timings.compare(case, PEER, target=1.5)
    yield bandwidth(timings, case, _WIDE)


def contenders(shapes: list[tuple[int, ...]], device: str) -> dict[str, Callable[[], object]]:
    source, target = torch.ones(2, _bytes_moved(shapes) // 8, device=device)
    ours, theirs = _ours(shapes, device), _torch(shapes, device)
    return {"distopt": ours, PEER: theirs, "copy": lambda: target.copy_(source)}


def bandwidth(
    timings: Timings, case: str, shapes: list[tuple[int, ...]], target: float | None = None
) -> Row:
    row = timings.compare(case, "copy", target)
    row.peer = "a plain copy of as many bytes"
    row.ours, row.theirs = (
        f"{_bytes_moved(shapes) / statistics.median(timings.best(name)) / 1e9:.1f} GB/s"
        for name in ("distopt", "copy")
    )
    return row


def _bytes_moved(shapes: list[tuple[int, ...]]) -> int:
    return _BYTES_PER_PARAMETER * sum(torch.Size(shape).numel() for shape in shapes)


def _weights(shapes: list[tuple[int, ...]], device: str) -> tuple[list[torch.Tensor], ...]:
    masters = [torch.randn(shape, device=device) for shape in shapes]
    return masters, [p.bfloat16() for p in masters], [p.clone() for p in masters]


def _ours(shapes: list[tuple[int, ...]], device: str) -> Callable[[], object]:
    masters, computes, averages = _weights(shapes, device)
    for compute in computes:
        compute.grad = torch.randn_like(compute)
    optimizer = FusedAdamSWA(masters, computes, averages, _DECAY)
    return lambda: optimizer.step(grad_clip_scale=0.5)


def _torch(shapes: list[tuple[int, ...]], device: str) -> Callable[[], object]:
    masters, computes, averages = _weights(shapes, device)
    for master in masters:
        master.grad = torch.randn_like(master)
    optimizer = torch.optim.Adam(masters, fused=True)

    def step() -> None:
        optimizer.step()
        torch._foreach_lerp_(averages, masters, 1 - _DECAY)
        torch._foreach_copy_(computes, masters)

    return step
