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
from benchmarks.rows import Row

# Bytes, and the ratio to the MPI library that distopt should reach.
_CASES = {
    "1 KiB": (1 << 10, 1 / 3),
    "64 KiB": (64 << 10, 1.3),
    "1 MiB": (1 << 20, 1.3),
    "16 MiB": (16 << 20, 1.7),
    "64 MiB": (64 << 20, 3.0),
}
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo"}
_SECONDS_PER_CASE = 3


def _start_gloo() -> None:
    world = MPI.COMM_WORLD
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True) if world.rank == 0 else None
    port = world.bcast(store and store.port)
    store = store or torch.distributed.TCPStore("127.0.0.1", port)
    torch.distributed.init_process_group(
        "gloo", store=store, rank=world.rank, world_size=world.size
    )


def run() -> Iterator[Row]:
    distopt.torch.init()
    _start_gloo()
    allreduce = MPI.COMM_WORLD.Allreduce
    for case, (size, target) in _CASES.items():
        # Zeros stay finite however often they are summed. Writing them gives them real pages.
        tensor, array = torch.empty(size // 4).fill_(0), np.full(size // 4, 0, np.float32)
        gloo = partial(torch.distributed.all_reduce, tensor)
        timings = interleave(
            {
                "torch": partial(distopt.torch.allreduce_, tensor, op=distopt.Sum),
                "numpy": partial(distopt.allreduce_, array, op=distopt.Sum),
                "mpi torch": partial(allreduce, MPI.IN_PLACE, tensor),
                "mpi numpy": partial(allreduce, MPI.IN_PLACE, array),
                "Gloo: pinned": gloo,
                "Gloo: free": Contender(gloo, pinned=False),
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
    torch.distributed.destroy_process_group()
