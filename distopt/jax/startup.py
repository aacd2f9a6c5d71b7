"""`init`."""

from typing import Any

from distopt.traced.jax_threads import fit_jax_to_cores
from distopt.world import lifecycle


def init(comm: Any = None, process_sets: Any = None) -> None:
    """`distopt.init`, which also shares a host's cores among its ranks.

    Call it before JAX's first operation.
    """
    lifecycle.init(comm, process_sets)
    fit_jax_to_cores()
