"""In-place allreduce of float32.

The MPI library is called through mpi4py, on the same tensor. A copy within one process shows what
the memory allows.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.distributed
from mpi4py import MPI

import distopt
import distopt.torch
from benchmarks.measure import Contender, interleave
from benchmarks.process_group import process_group
from benchmarks.rows import Row

# Bytes, and the ratio to the MPI library that distopt should reach.
_CASES = {
    "1 KiB": (1 << 10, 1.0),
    "64 KiB": (64 << 10, 1.3),
    "1 MiB": (1 << 20, 1.3),
    "16 MiB": (16 << 20, 1.7),
    "64 MiB": (64 << 20, 3.0),
}
_SECONDS_PER_CASE = 3


def run() -> Iterator[Row]:
    distopt.torch.init()
    with process_group():
        for case, (size, target) in _CASES.items():
            yield from _compare(case, size, target)


def _compare(case: str, size: int, target: float) -> Iterator[Row]:
    allreduce = MPI.COMM_WORLD.Allreduce
    # Zeros stay finite however often they are summed. Writing them gives them real pages.
    tensor, array = torch.empty(size // 4).fill_(0), np.full(size // 4, 0, np.float32)
    on_gloo = partial(torch.distributed.all_reduce, tensor)
    timings = interleave(
        {
            "torch": lambda: distopt.torch.allreduce_(tensor, op=distopt.Sum),
            "numpy": lambda: distopt.allreduce_(array, op=distopt.Sum),
            "mpi torch": lambda: allreduce(MPI.IN_PLACE, tensor),
            "mpi numpy": lambda: allreduce(MPI.IN_PLACE, array),
            "Gloo: pinned": on_gloo,
            "Gloo: free": Contender(on_gloo, pinned=False),
            "a local copy": partial(np.copyto, tensor.clone().numpy(), tensor.numpy()),
        },
        _SECONDS_PER_CASE,
    )
    for ours, label in (("torch", "PyTorch"), ("numpy", "NumPy")):
        row = timings.compare(f"{case}, {label}", f"mpi {ours}", target, ours)
        row.peer = "MPI"
        yield row
    for peer in ("Gloo", "a local copy"):
        yield timings.compare(f"{case}, PyTorch", peer, ours="torch")
