"""Fits JAX to the cores that a rank has, whenever it is imported."""

import os

from distopt.world.lifecycle import current_place


def fit_jax_to_cores() -> None:
    """JAX reads the variable at its first operation, and would start a thread for every core."""
    if "NPROC" not in os.environ and (place := current_place()).size > 1:
        os.environ.setdefault("PJRT_NPROC", str(max(1, int(place.cores))))
