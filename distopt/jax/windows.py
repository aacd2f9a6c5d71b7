"""The passes between two updates, which each rank keeps for itself."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from distopt.jax.primitive import Array

# Fields of the optimizer's state. Flax NNX turns that into dicts, so only paths tell them.
_WINDOW, _BUFFERS = "distopt_window", "distopt_buffers"


class Window(NamedTuple):
    """The optimizer's state holds it as a dict, since users pickle that."""

    planned: Array  # the passes that an elastic state has put in the place of `accumulate`, or 0
    passes: Array
    weight: Array
    value: Array  # the losses, each times its weight
    sums: tuple[Array, ...]  # the same of the gradients

    @staticmethod
    def create(weights: Sequence[Array]) -> "Window":
        sums = tuple(jnp.zeros_like(each, widened(each)) for each in weights)
        counts = (jnp.zeros((), "int32"), jnp.zeros((), "int32"))
        return Window(*counts, jnp.zeros(()), jnp.zeros(()), sums)

    def add(self, gradients: Sequence[Array], value: Array, weight: Array) -> "Window":
        if [each.shape for each in gradients] != [each.shape for each in self.sums]:
            raise ValueError("The gradients must have the shapes of the params given to init.")
        value, *sums = (
            total + weighed(jnp.asarray(each, total.dtype), weight)
            for total, each in zip((self.value, *self.sums), (value, *gradients), strict=True)
        )
        return Window(self.planned, self.passes + 1, self.weight + weight, value, tuple(sums))

    def is_full(self, accumulate: int) -> Array:
        return self.passes >= jnp.where(self.planned > 0, self.planned, accumulate)

    def emptied(self) -> "Window":
        return Window.create(self.sums)._replace(planned=self.planned)


def widened(values: Array) -> Any:
    """The dtype that sums and norms are kept in."""
    return jnp.promote_types(jnp.result_type(values), "float32")


def weighed(values: Array, weight: Array) -> Array:
    """A weight of 0 also drops a NaN, as a mean over no items is."""
    return jnp.where(weight > 0, values * weight, 0).astype(values.dtype)


def shared(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Of leaves by their paths, all but windows and buffers."""
    own = {_WINDOW, _BUFFERS}
    return {path: leaf for path, leaf in leaves.items() if own.isdisjoint(path.split("/"))}


def field(paths: Iterable[str], name: str) -> list[str]:
    """The paths that lead to that field of a window."""
    return [path for path in paths if f"/{_WINDOW}/{name}/" in f"/{path}/"]


def wide(values: Array) -> Array:
    return jnp.asarray(values, widened(values))
