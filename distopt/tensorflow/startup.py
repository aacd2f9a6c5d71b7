"""Fits TensorFlow's threads to the cores that a rank has."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from distopt.base.log import logger
from distopt.tensorflow import replica
from distopt.world import lifecycle
from distopt.world.mpi.communicator import Comm


def init(comm: Comm | Sequence[int] | None = None, process_sets: Any = None) -> None:
    """`distopt.init`, which also shares a host's cores among its ranks.

    TensorFlow would give every rank two threads for every core, and cannot change that after its
    first operation. To choose the numbers yourself, use `tf.config.threading`, or set
    `TF_NUM_INTRAOP_THREADS` and `TF_NUM_INTEROP_THREADS`.
    """
    was_initialized = lifecycle.is_initialized()
    lifecycle.init(comm, process_sets)
    place = lifecycle.current_place()
    replica.observe()
    if was_initialized or place.size == 1:
        return
    cores, default = max(1, int(place.cores)), len(os.sched_getaffinity(0))
    config = tf.config.threading
    chosen = config.get_intra_op_parallelism_threads() or _variable("TF_NUM_INTRAOP_THREADS")
    try:
        if not chosen and default > cores:
            config.set_intra_op_parallelism_threads(cores)
        between = config.get_inter_op_parallelism_threads() or _variable("TF_NUM_INTEROP_THREADS")
        if not between and default > cores:
            config.set_inter_op_parallelism_threads(cores)
    except RuntimeError:  # TensorFlow has started
        chosen = chosen or default
    if chosen > cores and place.rank == 0:
        logger.warning(
            "TensorFlow has %d threads on each rank, but there are cores for %d, so they will slow "
            "each other down. Call init() before TensorFlow's first operation and leave the number "
            "to it, or give the ranks more cores.",
            chosen,
            cores,
        )


def _variable(name: str) -> int:
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else 0
