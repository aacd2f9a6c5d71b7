"""The leaves of pytrees by their paths, with the variables of Flax NNX's objects among them."""

import sys
from collections.abc import Mapping
from typing import Any

import jax

from distopt.jax.primitive import Array

Tree = Any


def labelled(tree: Tree) -> list[tuple[str, Any]]:
    pairs = jax.tree.leaves_with_path(tree)
    return [(jax.tree_util.keystr(path, simple=True, separator="/"), leaf) for path, leaf in pairs]


def leaves(tree: Tree) -> list[Any]:
    return list(jax.tree.leaves(_with_states(tree)))


def read(tree: Tree) -> dict[str, Any]:
    pairs = labelled(_with_states(tree))
    if len(by_path := dict(pairs)) < len(pairs):
        raise ValueError("Two leaves of the pytree have one path. Rename the key that has a '/'.")
    return by_path


def write(tree: Tree, values: Mapping[str, Any]) -> Tree:
    """The tree with new leaves at some paths. NNX's objects change in place."""

    def take(old: Any, new: Any) -> Any:
        if not is_nnx_object(old):
            return new
        sys.modules["flax.nnx"].update(old, new)
        return old

    states = _with_states(tree)
    new = jax.tree.structure(states).unflatten(values.get(*pair) for pair in labelled(states))
    return jax.tree.map(take, tree, new, is_leaf=is_nnx_object)


def is_nnx_object(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    # Their base class has had both names.
    return nnx is not None and isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def numbers_of(leaf: Any) -> Array:
    """A random key has a type of its own, which hides them."""
    return jax.random.key_data(leaf) if is_key(leaf) else jax.numpy.asarray(leaf)


def like(leaf: Any, numbers: Array) -> Array:
    if not is_key(leaf):
        return numbers
    return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(leaf))


def _with_states(tree: Tree) -> Tree:
    """The keys of NNX's random streams are left out, so that each rank keeps its own dropout."""

    def state_of(value: Any) -> Any:
        if not is_nnx_object(value):
            return value
        nnx = sys.modules["flax.nnx"]
        return nnx.state(value, nnx.Not(nnx.RngKey))

    return jax.tree.map(state_of, tree, is_leaf=is_nnx_object)
