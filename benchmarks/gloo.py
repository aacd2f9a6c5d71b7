"""Starts torch.distributed's Gloo backend over the ranks of the job."""

import contextlib
import os
import socket
from collections.abc import Iterator

import torch.distributed
from mpi4py import MPI


@contextlib.contextmanager
def gloo() -> Iterator[None]:
    world = MPI.COMM_WORLD
    names = world.allgather(socket.gethostname())
    if len(set(names)) == 1:
        os.environ["GLOO_SOCKET_IFNAME"], names[0] = "lo", "127.0.0.1"
    store = torch.distributed.TCPStore(names[0], 0, is_master=True) if world.rank == 0 else None
    port = world.bcast(store and store.port)
    store = store or torch.distributed.TCPStore(names[0], port)
    torch.distributed.init_process_group(
        "gloo", store=store, rank=world.rank, world_size=world.size
    )
    yield
    torch.distributed.destroy_process_group()
    world.Barrier()
