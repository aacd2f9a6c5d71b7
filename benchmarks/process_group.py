"""Starts a process group of torch.distributed over the ranks of the job."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import torch.distributed
from mpi4py import MPI


@contextlib.contextmanager
def process_group(backend: str = "gloo") -> Iterator[None]:
    """The test hosts share their files. Only between them does it leave the loopback device."""
    world = MPI.COMM_WORLD
    if len(set(world.allgather(MPI.Get_processor_name()))) == 1:
        os.environ[f"{backend.upper()}_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{world.bcast(folder)}/store"
        torch.distributed.init_process_group(backend, store, world_size=world.size, rank=world.rank)
        yield
        torch.distributed.destroy_process_group()
        world.Barrier()
