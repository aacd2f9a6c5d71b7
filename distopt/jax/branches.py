"""Branches that Python takes if their condition is known, as it is outside `jit`, and else XLA."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from distopt.jax import primitive
from distopt.jax.trees import Tree

Truth = Any


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def when(truth: Truth, change: Callable[[Tree], Tree], values: Tree) -> Tree:
    """XLA leaves a loop's state in place, where it would copy that of a branch not taken."""
    if not is_traced(truth):
        return change(values) if truth else values
    once = lambda state: (False, change(state[1]))  # noqa: E731
    return jax.lax.while_loop(lambda state: state[0], once, (truth, values))[1]


def choose(truth: Truth, chosen: Tree, otherwise: Tree) -> Tree:
    """Unlike a branch, this is fused with what computes the values."""
    if truth is True:
        return chosen
    return jax.tree.map(lambda new, old: jnp.where(truth, new, old), chosen, otherwise)


def fail_if(truth: Truth, message: str) -> None:
    when(truth, lambda _: primitive.fail(message), None)
