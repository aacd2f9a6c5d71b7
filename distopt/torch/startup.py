"""Fits PyTorch to the cores that a rank has."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch

from distopt.base.log import logger
from distopt.world import lifecycle
from distopt.world.mpi.communicator import Comm
from distopt.world.process_sets import ProcessSet
from distopt.world.topology import Place

_fitted_to: Place | None = None


def init(
    comm: Comm | Sequence[int] | None = None, process_sets: Sequence[ProcessSet] | str | None = None
) -> None:
    """`distopt.init`, which also shares a host's cores among its ranks.

    PyTorch would give every rank a thread for every core. To choose the number yourself, set
    `OMP_NUM_THREADS`, or call `torch.set_num_threads` after this.
    """
    global _fitted_to
    lifecycle.init(comm, process_sets)
    place = lifecycle.current_place()
    if place is _fitted_to or lifecycle.is_worker():
        return
    _fitted_to = place
    threads, cores = torch.get_num_threads(), max(1, int(place.cores))
    if place.size == 1 or threads <= cores:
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
