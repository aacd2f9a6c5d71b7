"""The lossy methods, as routines of a step. The optimizer's state holds their memory."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distopt.jax.branches import when
from distopt.jax.primitive import Array, bind
from distopt.jax.trees import Tree
from distopt.jax.windows import wide, widened
from distopt.traced import graph_calls
from distopt.traced.routines import Routine
from distopt.training import memory
from distopt.training.active import Table
from distopt.training.diloco import TRAINED, UPDATES, OuterLoop
from distopt.training.lossy import LossyReducer
from distopt.training.memory import ITEMS

Held = dict[str, Array]  # a memory
Work = Callable[[list[Table]], None]

_FORMAT = "format"


class _Lender:
    """Lends the state's arrays to a method's `Memory` for as long as a routine runs."""

    def __init__(self, lent: memory.Memory) -> None:
        self._memory, self._routines = lent, dict[Any, Routine]()
        lent.is_lent = True

    def create(self, weights: Sequence[Array]) -> Held:
        blank = self._blank(weights) | {_FORMAT: np.array(memory.FORMAT, np.int32)}
        return {name: jnp.array(array) for name, array in blank.items()}

    def check(self, held: Held | None, weights: Sequence[Array]) -> None:
        wanted = {name: array.shape for name, array in self._blank(weights).items()}
        if {name: each.shape for name, each in (held or {}).items()} != wanted | {_FORMAT: ()}:
            raise TypeError(
                "state was made for another compression or local_steps, or for other params. To "
                "go on from it, use init(params)._replace(inner_state=state.inner_state)."
            )

    def _blank(self, weights: Sequence[Array]) -> memory.Arrays:
        if odd := [each for each in weights if not jnp.issubdtype(widened(each), jnp.floating)]:
            raise TypeError(f"The lossy methods need real params, not {jnp.result_type(odd[0])}.")
        forms = (jax.ShapeDtypeStruct(jnp.shape(each), widened(each)) for each in weights)
        return self._blank_for(dict(enumerate(forms)))

    def _blank_for(self, forms: Mapping[int, Any]) -> memory.Arrays:
        raise NotImplementedError

    def _run(self, work: Work, held: Held, tensors: Sequence[Array]) -> tuple[Held, list[Array]]:
        names = tuple(held)
        if (work, names) not in self._routines:
            self._routines[work, names] = Routine(functools.partial(self._lend, work, names))
        results = bind(graph_calls.routine(self._routines[work, names]), [*held.values(), *tensors])
        return dict(zip(names, results, strict=False)), results[len(names) :]

    def _lend(self, work: Work, names: tuple[str, ...], arrays: list[Table]) -> None:
        lent = dict(zip(names, arrays, strict=False))
        self._memory.arrays = memory.check_saved(int(lent.pop(_FORMAT)), lent)
        try:
            work(arrays[len(names) :])
        finally:
            self._memory.load({})


class ErrorFeedback(_Lender):
    def __init__(self, reducer: LossyReducer) -> None:
        super().__init__(reducer.memory)
        self._reducer = reducer

    def reduce(
        self, held: Held, own: Mapping[int, Array], scale: Array, counts: Array
    ) -> tuple[Held, list[Array]]:
        """The ranks' means, which carry `scale` as `own` does. Only if it `counts` is it kept."""
        sent = [each.astype("float32") for each in (scale, counts, *own.values())]
        held, results = self._run(self._reduce, held, [jnp.array(list(own), "int32"), *sent])
        return held, results[3:]

    def _blank_for(self, forms: Mapping[int, Any]) -> memory.Arrays:
        return self._reducer.blank_memory({position: f.shape for position, f in forms.items()})

    def _reduce(self, arrays: list[Table]) -> None:
        positions, scale, counts, *gradients = arrays
        own = dict(zip(positions.tolist(), gradients, strict=True))
        self._reducer.reduce_once(own, float(scale), bool(counts))


class OuterSteps(_Lender):
    def __init__(self, loop: OuterLoop) -> None:
        super().__init__(loop.memory)
        self._loop = loop

    def follow(self, held: Held, params: Tree, updates: Tree, items: Array) -> tuple[Held, Tree]:
        """Counts an update, even a skipped one, and adds an outer step to it if one is due."""
        weights, structure = jax.tree.flatten(params)
        changes = structure.flatten_up_to(updates)

        def anchor(held: Held) -> Held:
            return self._run(self._anchor, held, [wide(each) for each in weights])[0]

        def step(both: tuple[Held, list[Array]]) -> tuple[Held, list[Array]]:
            pairs = list(zip(weights, both[1], strict=True))
            moved = [wide(weight) + (0 if u is None else u) for weight, u in pairs]
            sent = [each.astype(widened(w)) for each, w in zip(moved, weights, strict=True)]
            held, targets = self._run(self._step, both[0], sent)
            return held, [
                u if u is None else (target - wide(weight)).astype(u.dtype)
                for (weight, u), target in zip(pairs, targets, strict=True)
            ]

        held = when(held[UPDATES] == 0, anchor, held)
        counts = {name: held[name] for name in (_FORMAT, UPDATES, ITEMS, TRAINED)}
        trained = jnp.array([u is not None and jnp.any(u != 0) for u in changes], "float32")
        counts, (is_due, _) = self._run(
            self._count, counts, [jnp.asarray(items, "float32"), trained]
        )
        held, changes = when(is_due > 0, step, (held | counts, changes))
        return held, structure.unflatten(changes)

    def _blank_for(self, forms: Mapping[int, Any]) -> memory.Arrays:
        return self._loop.blank_memory(forms)

    def _anchor(self, weights: list[Table]) -> None:
        self._loop.anchor(dict(enumerate(weights)))

    def _count(self, arrays: list[Table]) -> None:
        arrays[0][...] = self._loop.count(float(arrays[0]), arrays[1])

    def _step(self, weights: list[Table]) -> None:
        self._loop.step(dict(enumerate(weights)))
