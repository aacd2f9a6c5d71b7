"""The replica's check of an Optax optimizer: its parameters and its state."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distopt.jax import collectives, programs, trees
from distopt.jax.primitive import Array
from distopt.jax.trees import Tree
from distopt.traced import checks
from distopt.traced.checks import Check, Item, Probe, View
from distopt.training.active import Table
from distopt.training.replica import SMALL_MODEL_BYTES
from distopt.world import lifecycle
from distopt.world.process_sets import ProcessSet
from distopt.world.queries import local_size, size

_CAUSES = (
    "Likely causes: parameters that were initialised or loaded on each rank by itself; "
    "hyper-parameters, or extra arguments of update, that differ between ranks; a rank that was in "
    "join()."
)
_REMEDY = (
    "To go on, call broadcast_parameters((params, opt_state)) on all ranks, and use its results. "
    "Give parameters that are meant to differ a plain optimizer."
)


class _Values:
    """JAX has no variables, so the probe is always given their values."""

    def peek(self, variable: Any) -> Any:
        raise NotImplementedError

    def to_array(self, tensor: Array) -> Table:
        return np.asarray(tensor)


@dataclass(eq=False)
class _Probe(Probe):
    can_repair: bool = True
    ask_for_repairs: Callable[[], None] = lambda: None

    def look(self, views: Sequence[View]) -> bool:
        if not super().look(views):
            return False
        if all(self.check.ranks.gather_objects(self.can_repair, "who can repair").values()):
            return True
        self.ask_for_repairs()
        return False


class Replica:
    """A compiled step that can repair rounding has to store its updates, at a tenth of its time.

    So on one host, where ranks seldom round differently, it is compiled that way once they do.
    """

    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = process_set
        self._has_seen_rounding = False
        self._check = Check(process_set, _Values(), "")
        self._check.causes, self._check.remedy = _CAUSES, _REMEDY

    def can_repair(self) -> bool:
        may_be_mixed = lifecycle.seat() is not None or local_size() < size()
        return self._has_seen_rounding or may_be_mixed or not programs.is_tracing()

    def probe(self, params: Tree, state: Tree, gradients: int) -> tuple[Probe, list[Array]]:
        """And the values that it watches. The probe outlives a trace, so it must not hold them."""
        weights = _numbers_in(params, "the parameter")
        slots = _numbers_in(state, "the optimizer's")
        listed = [
            (Item(("weight", i), label, object(), True), values)
            for i, (label, values) in enumerate(weights)
        ]
        for i, (label, values) in enumerate(slots):
            slot = Item(("state", i), label, object(), True)
            listed.append((slot if values.shape else checks.setting(label, object(), True), values))
        nbytes = sum(math.prod(values.shape) * values.dtype.itemsize for _, values in weights)
        items = [item for item, _ in listed]
        hashed = [item.variable for item in items if item.is_setting or nbytes <= SMALL_MODEL_BYTES]
        probe = _Probe(self._check, {}, hashed, lambda: items, gradients, is_compiled=True)
        probe.can_repair, probe.ask_for_repairs = self.can_repair(), self._ask_for_repairs
        probe.watch([item.variable for item in items])
        by_variable = {item.variable: values for item, values in listed}
        return probe, [by_variable[variable] for variable in probe.operands()]

    def repair(self, params: Tree, updates: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Returns the updates that lead to the first rank's next parameters, and its state."""
        changes, structure = jax.tree.flatten(updates, is_leaf=lambda leaf: leaf is None)
        pairs = list(zip(structure.flatten_up_to(params), changes, strict=True))
        own = [u if u is None else (p + u).astype(jnp.result_type(p)) for p, u in pairs]
        where = self._process_set
        wanted, state = collectives.broadcast(
            (own, state), where.ranks[0], name="repair", process_set=where
        )
        changes = [
            u if u is None else target.astype(u.dtype) - jnp.asarray(p, u.dtype)
            for (p, u), target in zip(pairs, wanted, strict=True)
        ]
        return structure.unflatten(changes), state

    def _ask_for_repairs(self) -> None:
        self._check.make_due()
        if not self._has_seen_rounding:
            self._has_seen_rounding = True
            jax.clear_caches()


def _numbers_in(tree: Tree, what: str) -> list[tuple[str, Array]]:
    return [
        (f"{what} {path!r}" if path else what, trees.numbers_of(leaf))
        for path, leaf in trees.labelled(tree)
        if isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float)
    ]
