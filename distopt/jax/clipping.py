"""What a `Clip` works on in JAX."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from distopt.jax.primitive import Array
from distopt.jax.windows import wide, widened
from distopt.training import clipping


class Gradients(clipping.Gradients):
    def __init__(self, values: Sequence[Array], weights: Sequence[Array]) -> None:
        self.values, self._weights = list(values), weights
        self.first_norm: Array = None

    def norm(self, norm_type: float = 2.0) -> Array:
        sizes = list(map(_sizes, self.values))
        if norm_type == math.inf:
            norm = jnp.max(jnp.stack([jnp.max(each, initial=0) for each in sizes]))
        else:
            power = 2 if norm_type == 2 else norm_type  # an integer makes it a product
            norm = sum(jnp.sum(each**power) for each in sizes) ** (1 / norm_type)
        self.first_norm = norm if self.first_norm is None else self.first_norm
        return norm

    def scale(self, factor: Array | float) -> None:
        self.scale_units([factor] * len(self.values))

    def clamp(self, limit: float) -> None:
        self.map(lambda values: jnp.clip(values, -limit, limit))

    def unit_norms(self) -> list[tuple[Array, Array]]:
        pairs = zip(self._weights, self.values, strict=True)
        return [(_unit_norms(weight), _unit_norms(gradient)) for weight, gradient in pairs]

    def scale_units(self, factors: Sequence[Array]) -> None:
        pairs = zip(self.values, factors, strict=True)
        self.values = [(v.astype(widened(v)) * factor).astype(v.dtype) for v, factor in pairs]

    def map(self, function: Callable[[Array], Array]) -> None:
        self.values = [function(each).astype(each.dtype) for each in self.values]

    def maximum(self, values: Array, least: Array | float) -> Array:
        return jnp.maximum(values, least)

    def where(self, condition: Array, values: Array, otherwise: float) -> Array:
        return jnp.where(condition, values, otherwise)


def _sizes(values: Array) -> Array:
    return jnp.abs(wide(values))


def _unit_norms(values: Array) -> Array:
    return jnp.sum(_sizes(values) ** 2, tuple(range(jnp.ndim(values) - 1)) or None) ** 0.5
