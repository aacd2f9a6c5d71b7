"""FusedAdamSWA on one GPU

The peers are those of the suite on the CPU. The memory's bandwidth is that of a plain copy.
"""

from collections.abc import Iterator

from benchmarks.gpus import DEVICE, timed, use_own_gpu
from benchmarks.measure import interleave
from benchmarks.rows import Row
from benchmarks.suites.fused_adam_swa import DEEP, PEER, bandwidth, contenders

GPUS = True
RANKS = 1

# Far more than a GPU's cache holds.
_LARGE = [(4096, 4096), (4096,)] * (16 if DEVICE == "cuda" else 1)


def run() -> Iterator[Row]:
    where = use_own_gpu()
    for name, shapes in (("large tensors", _LARGE), ("400 small tensors", DEEP)):
        calls = contenders(shapes, DEVICE)
        timings = interleave({peer: timed(call) for peer, call in calls.items()}, seconds=5)
        yield timings.compare(case := f"{name}, on {where}", PEER, target=1.0)
        if shapes is _LARGE:
            yield bandwidth(timings, case, shapes, target=0.8)
