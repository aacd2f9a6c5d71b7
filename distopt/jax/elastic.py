"""Elastic training for JAX."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distopt.base.errors import DistoptError
from distopt.elastic import HostsUpdatedInterrupt, ObjectState, State, export_weights, run
from distopt.elastic.arrays import KINDS, Form, Kind
from distopt.elastic.parts import Part
from distopt.jax import trees, windows
from distopt.jax.merging import merge
from distopt.jax.primitive import Array
from distopt.jax.trees import Tree
from distopt.training.batches.plan import BatchPlan
from distopt.world.objects import Bytes

__all__ = ["HostsUpdatedInterrupt", "JaxState", "ObjectState", "State", "export_weights", "run"]

_KEY = "key of "  # and the generator's name, in the place of a dtype


class JaxState(ObjectState):
    """An `ObjectState` for pytrees of arrays, and for Flax NNX's models and optimizers.

    Assign each step's results to the state before you commit, and read them from it again. NNX's
    objects are restored in place. With a `BatchSampler` among the values, each optimizer's
    `accumulate` follows that sampler's plan.

    >>> state = JaxState(params, optimizer.init(params), sampler=sampler, checkpoint="run")
    >>> state.params, state.opt_state = step(state.params, state.opt_state, batch)
    >>> state.commit()
    """

    def __init__(self, params: Tree = None, opt_state: Tree = None, **values: Any) -> None:
        named = {"params": params, "opt_state": opt_state}
        values = {name: tree for name, tree in named.items() if tree is not None} | values
        self._trees = {
            name: _TreePart(self, name, value)
            for name, value in values.items()
            if not isinstance(value, jax.Array) and _arrays_in(value)
        }
        super().__init__(**values)

    def _parts(self) -> dict[str, Part]:
        for name, value in self._values().items():
            if name not in self._trees and trees.is_nnx_object(value):
                raise DistoptError(f"{name!r} came after the state was made. Give it to JaxState.")
        return super()._parts() | self._trees

    def _merge(self) -> None:
        bare = [name for name, value in self._values().items() if isinstance(value, jax.Array)]
        for name, tree in merge(
            {name: getattr(self, name) for name in [*self._trees, *bare]}
        ).items():
            setattr(self, name, tree)

    def _settle(self) -> None:
        jax.block_until_ready(list(map(_arrays_in, self._values().values())))
        super()._settle()


class _TreePart(Part):
    """A pytree whose structure is the script's own, so that a commit holds only its leaves."""

    def __init__(self, state: JaxState, name: str, tree: Tree) -> None:
        super().__init__(state)
        self._name, self._paths = name, set(trees.read(tree))
        self._planned = dict.fromkeys(windows.field(self._paths, "planned"), 0)

    def read(self) -> Any:
        return windows.shared(self._leaves())

    def write(self, tree: Any) -> None:
        """A failed step leaves the structure as it was, though not the arrays."""
        own = {path: leaf for path, leaf in self._leaves().items() if path not in tree}
        empty = {
            path: jnp.full(leaf.shape, self._planned.get(path, 0), leaf.dtype)
            for path, leaf in own.items()
        }
        present = getattr(self.target, self._name)
        setattr(self.target, self._name, trees.write(present, tree | empty))

    def outline(self) -> dict[str, str]:
        return {
            f"/{path}": f"{leaf.dtype} {leaf.shape}" if np.ndim(leaf) else "a scalar"
            for path, leaf in self.read().items()
        }

    def restart(self, plan: BatchPlan | None) -> None:
        if plan is None:
            return
        if plan.passes > 1 and len(self._counters()) > len(self._planned):
            passes = plan.passes
            raise DistoptError(f"The plan has {passes} passes. Wrap with accumulate={passes}.")
        self._planned = dict.fromkeys(self._planned, plan.passes)

    def check(self, is_exact: bool) -> None:
        counts = windows.field(self._paths, "passes") if is_exact else []
        if counts and any(map(self._leaves().get, counts)):
            raise DistoptError(
                "commit() was called between the passes of an update, whose gradients a recovery "
                "would lose. Give the last pass flush=True, and commit after it."
            )

    def progress(self) -> object:
        return list(map(int, self._counters())) or None

    def _counters(self) -> list[Array]:
        """One for each distributed optimizer."""
        return [
            leaf for path, leaf in self._leaves().items() if "windows_closed" in path.split("/")
        ]

    def _leaves(self) -> dict[str, Any]:
        leaves = trees.read(getattr(self.target, self._name))
        if odd := self._paths ^ leaves.keys():
            raise DistoptError(
                f"The state's {self._name!r} has gained or lost the leaf {min(odd)!r}. A pytree "
                "must keep the structure that it had when the state was made."
            )
        return leaves


class _Arrays(Kind):
    """They never change, but a step consumes those that it is donated. Copies stay on devices."""

    name = "jax"

    def owns(self, value: Any) -> bool:
        return isinstance(value, jax.Array)

    def identity(self, array: Array) -> Hashable:
        return id(array)

    def form(self, array: Array) -> Form:
        dtype = f"{_KEY}{jax.random.key_impl(array)}" if trees.is_key(array) else array.dtype.name
        return Form(self.name, dtype, array.shape)

    def copy(self, arrays: Sequence[Array], spares: Sequence[Any]) -> list[Array]:
        return list(jax.device_put(list(arrays), may_alias=False))

    def to_bytes(self, array: Array) -> Bytes:
        return KINDS["numpy"].to_bytes(np.array(trees.numbers_of(array)))  # writable

    def from_bytes(self, data: Bytes, form: Form) -> Array:
        if not form.dtype.startswith(_KEY):
            return jnp.array(data.view(jnp.dtype(form.dtype)).reshape(form.shape))
        numbers = jnp.array(data.view("uint32").reshape(*form.shape, -1))
        return jax.random.wrap_key_data(numbers, impl=form.dtype.removeprefix(_KEY))


def _arrays_in(value: Any) -> list[Array]:
    return [leaf for leaf in trees.leaves(value) if isinstance(leaf, jax.Array)]


KINDS["jax"] = _Arrays()
