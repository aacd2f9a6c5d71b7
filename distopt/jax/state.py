"""The state of a `DistributedOptimizer`."""

import threading
from typing import Any, NamedTuple

from distopt.jax.primitive import Array

# A script that never asks for the scale has not multiplied its loss by it.
scale_was_read = threading.Event()


class DistributedState(NamedTuple):
    """A `DistributedOptimizer`'s. All is the same on every rank, but the last three fields."""

    inner_state: Any
    windows_closed: Array
    stepped: Array
    grad_norm: Array  # 0 until a clip has measured it, since a NaN would trip jax_debug_nans
    scale_value: Array
    scale_streak: Array
    distopt_memory: dict[str, Array] | None  # a lossy method's
    distopt_window: dict[str, Any] | None
    distopt_buffers: tuple[Array, ...]  # for large gradients; they are written and never read

    @property
    def loss_scale(self) -> Array:
        """What to multiply the loss by."""
        scale_was_read.set()
        return self.scale_value
