"""An update in JAX, where variables change only inside a `keras.StatelessScope` once traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
from keras.src.backend.common.stateless_scope import get_stateless_scope

from distopt.jax import programs
from distopt.jax.branches import when
from distopt.keras.collectives import jax as collectives
from distopt.keras.frameworks.base import (
    Action,
    Framework,
    Moment,
    Tensor,
    Truth,
    Variable,
    nothing,
)


class Jax(Framework):
    collectives = collectives
    is_functional = True
    abs = staticmethod(jnp.abs)
    any = staticmethod(jnp.any)
    stack = staticmethod(jnp.stack)
    where = staticmethod(jnp.where)  # type: ignore[assignment]
    is_tracing = staticmethod(programs.is_tracing)
    needs_buffer = staticmethod(programs.is_worth_a_buffer)  # type: ignore[assignment]
    forget_failure = staticmethod(programs.forget_failure)

    def cell(self, name: str, shape: Sequence[int], dtype: str, fill: float = 0) -> Variable:
        return keras.Variable(jnp.full(shape, fill, dtype), dtype=dtype, trainable=False, name=name)

    def read(self, variable: Variable) -> Tensor:
        return variable.value

    def tensor(self, value: Any, dtype: str) -> Tensor:
        return jnp.asarray(value, dtype)

    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor:
        return jnp.zeros(shape, dtype)

    def sum(self, values: Tensor, axes: Sequence[int] | None = None) -> Tensor:
        return jnp.sum(values, axes)

    def max(self, values: Tensor) -> Tensor:
        return jnp.max(values)

    def maximum(self, values: Tensor, least: Any) -> Tensor:
        return jnp.maximum(values, least)

    def clamp(self, values: Tensor, limit: float) -> Tensor:
        return jnp.clip(values, -limit, limit)

    def is_finite(self, values: Tensor) -> Tensor:
        return jnp.isfinite(values).all()

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        vector = jnp.concatenate([jnp.ravel(tensor) for tensor in tensors])
        return vector.astype(jnp.promote_types(vector.dtype, "float32"))

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, jax.core.Tracer)

    def cond(self, truth: Truth, yes: Action, no: Action, state: Callable[[], list[Any]]) -> None:
        if not self.is_traced(truth):
            return super().cond(truth, yes, no, state)
        variables = state()
        branches = (functools.partial(_after, action, variables) for action in (yes, no))
        results = jax.lax.cond(truth, *branches, [variable.value for variable in variables])
        for variable, result in zip(variables, results, strict=True):
            variable.assign(result)

    def seldom(self, truth: Truth, action: Action, state: Sequence[Variable]) -> None:
        if not self.is_traced(truth):
            return super().seldom(truth, action, state)
        results = when(truth, functools.partial(_after, action, state), [v.value for v in state])
        for variable, result in zip(state, results, strict=True):
            variable.assign(result)

    def fail_if(self, truth: Truth, message: str) -> None:
        if self.is_traced(truth):
            jax.lax.cond(truth, lambda: collectives.fail(message), nothing)
        else:
            super().fail_if(truth, message)

    def moment(self, weights: Sequence[Variable], gradients: Sequence[Tensor]) -> Moment:
        is_traced = any(map(self.is_traced, [*gradients, *map(self.read, weights)]))
        return Moment.UNKNOWN if is_traced else Moment.AFTER_BACKWARD

    def holds_value(self, variable: Variable) -> bool:
        """`fit` takes the values out while it runs, and a compiled step may have consumed them."""
        return variable._value is not None and not variable._value.is_deleted()

    def obstacle(self) -> str | None:
        if keras.distribution.distribution() is not None:
            return "a keras.distribution is active, and distopt takes its place. Remove it"
        return None


def _after(action: Action, variables: Sequence[Variable], values: list[Tensor]) -> list[Tensor]:
    """What the action makes of these values. It can read whatever else the present scope has."""
    scope = keras.StatelessScope(list(zip(variables, values, strict=True)))
    if outer := get_stateless_scope():
        scope.state_mapping = outer.state_mapping | scope.state_mapping
    with scope:
        action()
        return [variable.value for variable in variables]


FRAMEWORK = Jax()
