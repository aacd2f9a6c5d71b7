"""Fits PyTorch's threads to the cores that a rank has."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import torch

from distopt.log import logger
from distopt.world import lifecycle

if TYPE_CHECKING:
    from mpi4py.MPI import Comm


def init(comm: Comm | None = None) -> None:
    """`distopt.init`, which also shares a host's cores among its ranks.

    PyTorch would give every rank a thread for every core. To choose the number yourself, set
    `OMP_NUM_THREADS`, or call `torch.set_num_threads` after this.
    """
    was_initialized = lifecycle.is_initialized()
    lifecycle.init(comm)
    place = lifecycle.current_place()
    threads, cores = torch.get_num_threads(), max(1, int(place.cores))
    if was_initialized or place.size == 1 or threads <= cores:
        return
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(cores)
    elif place.rank == 0:
        logger.warning(
            "OMP_NUM_THREADS gives each rank %d threads, but there are cores for %d, so they will "
            "slow each other down. Lower or unset it, or give the ranks more cores.",
            threads,
            cores,
        )
