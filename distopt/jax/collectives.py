"""The public collectives. Each takes a pytree, and works under JAX's transformations too."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from distopt import _core
from distopt.base.kinds import ALLGATHER, ALLREDUCE, ALLTOALL, REDUCESCATTER
from distopt.collectives.arguments import Average, ReduceOp, check_name
from distopt.collectives.compression import Compressor, NoCompression
from distopt.jax import programs, trees, windows
from distopt.jax import transformations as _transformations  # noqa: F401  (which adds the rules)
from distopt.jax.primitive import Array, bind
from distopt.jax.trees import Tree
from distopt.traced import graph_calls
from distopt.traced.graph_calls import GraphCall
from distopt.training.batches.plan import share
from distopt.world import generations
from distopt.world.process_sets import ProcessSet, global_process_set

# Compiled calls run in the background, and so must not match by their order with NumPy's.
_UNNAMED = "unnamed, in JAX"


def allreduce(
    tree: Tree,
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = NoCompression,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Combines all ranks' pytrees element by element, in one collective.

    >>> allreduce({"loss": 1.0, "correct": 3}, op=Sum)  # on 2 ranks
    {'correct': Array(6, dtype=int32), 'loss': Array(2., dtype=float32)}
    """
    how = (op, prescale_factor, postscale_factor)
    call = graph_calls.reduction(ALLREDUCE, name, *how, process_set=process_set)
    return on_leaves(tree, call, lambda call, sent: call.compressed(compression, sent, bind))


def broadcast(
    tree: Tree,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Returns the pytree of `root_rank`. All ranks pass one with those shapes and dtypes."""
    return on_leaves(tree, graph_calls.broadcast(root_rank, name, process_set), bind)


def allgather(
    tree: Tree, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tree:
    """Joins all ranks' leaves along the first dimension. A 0-d leaf counts as one row.

    They may differ in that dimension only outside JAX's transformations, which need fixed shapes.
    """

    def gather(call: GraphCall, sent: list[Array]) -> list[Array]:
        call = _with_equal_rows(call, sent) if programs.is_tracing() else call
        return bind(call, sent, rows=tuple(len(each) * call.size for each in sent))

    call = graph_calls.move(ALLGATHER, name, process_set=process_set)
    return on_leaves(jax.tree.map(jnp.atleast_1d, tree), call, gather)


def reducescatter(
    tree: Tree,
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """This rank's share of the rows of an `allreduce`. The lowest ranks get those left over."""

    def scatter(call: GraphCall, sent: list[Array]) -> list[Array]:
        own = tuple(len(share(rows, call.size, call.rank)) for rows in _rows_of(sent))
        return bind(call, sent, rows=own)

    how = (op, prescale_factor, postscale_factor)
    call = graph_calls.reduction(REDUCESCATTER, name, *how, process_set=process_set)
    return on_leaves(tree, call, scatter)


def alltoall(
    tree: Tree, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tree:
    """Divides each leaf's rows evenly among the ranks, and joins what arrives, in rank order.

    All ranks pass the same shapes. `distopt.alltoall` takes `splits`, for NumPy's arrays.
    """

    def deal(call: GraphCall, sent: list[Array]) -> list[Array]:
        if uneven := [rows for rows in _rows_of(sent) if rows % call.size]:
            raise ValueError(f"{uneven[0]} rows do not divide evenly among {call.size} ranks.")
        call = dataclasses.replace(_with_equal_rows(call, sent), labels=())
        return [bind(call, [each], rows=(len(each),))[0] for each in sent]

    return on_leaves(tree, graph_calls.move(ALLTOALL, name, process_set=process_set), deal)


def broadcast_parameters(
    params: Tree, root_rank: int = 0, process_set: ProcessSet = global_process_set
) -> Tree:
    """Returns parameters, an optimizer's state, or any pytree of them, as `root_rank` has them.

    Flax NNX's models and optimizers change in place. Each rank keeps the passes that it has
    accumulated, the keys of NNX's random streams, and leaves that are not arrays.

    >>> params, opt_state = broadcast_parameters((params, opt_state))
    """
    leaves = windows.shared(trees.read(params)).items()
    values = {path: leaf for path, leaf in leaves if isinstance(leaf, jax.Array | np.ndarray)}
    with generations.left_to_the_state():
        values = broadcast(values, root_rank, name="parameters", process_set=process_set)
    return trees.write(params, values)


def describe(tree: Tree) -> dict[str, Any]:
    """The fields of a `GraphCall` by which errors name leaves, and pytrees must match."""
    paths = tuple(check_name(path) for path, _ in trees.labelled(tree))
    if not any(paths):
        return {}
    return {"labels": paths, "context": f"leaves whose paths hash to {_core.fingerprint(paths):x}"}


def on_leaves(
    tree: Tree, call: GraphCall, run: Callable[[GraphCall, list[Array]], list[Array]]
) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    if call.kind in (ALLREDUCE, REDUCESCATTER) and any(map(trees.is_key, leaves)):
        raise TypeError("Random keys cannot be reduced. Leave them out of the pytree.")
    call = dataclasses.replace(call, name=call.name or _UNNAMED, **describe(tree))
    results = run(call, list(map(trees.numbers_of, leaves))) if leaves else []
    return structure.unflatten(map(trees.like, leaves, results))


def _rows_of(tensors: list[Array]) -> list[int]:
    if not all(each.shape for each in tensors):
        raise ValueError("The ranks divide the first dimension, which a 0-d leaf lacks. Add one.")
    return list(map(len, tensors))


def _with_equal_rows(call: GraphCall, tensors: list[Array]) -> GraphCall:
    fixed = f"{_rows_of(tensors)} rows, which JAX needs to be the same on all ranks"
    return dataclasses.replace(call, context=", ".join(filter(None, (fixed, call.context))))
