"""What `jvp`, `grad` and `vmap` make of a collective.

A gradient is that of the sum of all ranks' losses with respect to this rank's input, as in the
other adapters. Symbolic zeros travel too, since the ranks may differ in which they have.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLGATHER, ALLREDUCE, BROADCAST, REDUCESCATTER
from distopt.collectives.adasum import adasum_of
from distopt.collectives.arguments import Adasum, Average, Max, Min, Product
from distopt.jax.primitive import Array, Rows, bind, exchange
from distopt.traced.graph_calls import GraphCall
from distopt.training.batches.plan import share


def _adasum(stack: Array, axis: int) -> Array:
    wide = stack.astype(jnp.promote_types(stack.dtype, float))
    return adasum_of(list(jnp.moveaxis(wide, axis, 0)), jnp.sum, jnp.where).astype(stack.dtype)


_NONLINEAR: dict[Any, Any] = {Min: jnp.min, Max: jnp.max, Product: jnp.prod, Adasum: _adasum}


def _push_forward(
    tensors: Sequence[Array], tangents: Sequence[Any], *, call: GraphCall, rows: Rows
) -> tuple[list[Array], list[Any]]:
    _refuse_optimizers(call, "be differentiated")
    results = bind(call, tensors, rows=rows)
    at = [i for i, each in enumerate(results) if jnp.issubdtype(each.dtype, jnp.inexact)]
    sent = [ad.instantiate_zeros(tangents[i]) for i in at]
    labels = tuple(call.labels[i] for i in at) if call.labels else ()
    call = dataclasses.replace(call, name=f"{call.name}.grad", labels=labels)
    if call.op in _NONLINEAR:
        _, moved = jax.jvp(lambda own: _reduce_here(call, own), [[tensors[i] for i in at]], [sent])
    else:
        moved = bind(call, sent, rows=rows and tuple(rows[i] for i in at))
    by_position = dict(zip(at, moved, strict=True))
    zeros = (ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results)
    return results, [by_position.get(i, zero) for i, zero in enumerate(zeros)]


def _reduce_here(call: GraphCall, tensors: list[Array]) -> list[Array]:
    """The same from all ranks' tensors, by operations that JAX can differentiate."""
    gather, rows = call.plain(ALLGATHER, call.name), (call.size,) * len(tensors)
    stacks = bind(gather, [each[None] for each in tensors], rows=rows)
    wholes = [_NONLINEAR[call.op](stack * call.prescale, 0) * call.postscale for stack in stacks]
    if call.kind == ALLREDUCE:
        return wholes
    shares = (share(len(whole), call.size, call.rank) for whole in wholes)
    return [whole[own.start : own.stop] for whole, own in zip(wholes, shares, strict=True)]


def _transpose(cotangents: Sequence[Any], *inputs: Any, call: GraphCall, rows: Rows) -> list[Any]:
    sent = list(map(ad.instantiate_zeros, cotangents))
    forms = [each.aval if ad.is_undefined_primal(each) else each for each in inputs]
    rows = rows and tuple(form.shape[0] for form in forms)
    if call.kind == BROADCAST:
        totals = bind(call.plain(ALLREDUCE, call.name), sent)
        results = [jnp.where(call.rank == call.root, total, 0) for total in totals]
    elif call.kind == ALLGATHER:
        results = bind(call.plain(REDUCESCATTER, call.name), sent, rows=rows)
    elif call.kind == REDUCESCATTER:
        factor = call.prescale * call.postscale / (call.size if call.op is Average else 1)
        results = [
            each * factor for each in bind(call.plain(ALLGATHER, call.name), sent, rows=rows)
        ]
    else:
        results = bind(call, sent, rows=rows)
    pairs = zip(results, inputs, strict=True)
    return [result if ad.is_undefined_primal(each) else None for result, each in pairs]


def _batch(
    tensors: Sequence[Array], axes: Sequence[int | None], *, call: GraphCall, rows: Rows
) -> tuple[list[Array], list[int | None]]:
    """One collective carries the whole batch, as a last axis."""
    _refuse_optimizers(call, "run under vmap")
    if call.op is Adasum:
        raise DistoptError("Adasum takes a tensor as a whole, and so cannot run under vmap. Loop.")
    pairs = list(zip(tensors, axes, strict=True))
    moved = [each if axis is None else jnp.moveaxis(each, axis, -1) for each, axis in pairs]
    last = [None if axis is None else each.ndim - 1 for each, axis in pairs]
    return bind(call, moved, rows=rows), last


def _refuse_optimizers(call: GraphCall, action: str) -> None:
    if call.probe or call.counts_active or call.weighted_tensors is not None:
        raise DistoptError(
            f"A distributed optimizer's update cannot {action}. Transform the loss alone, and "
            "update outside; or give a plain optimizer the gradients from distopt.jax.allreduce."
        )


ad.primitive_jvps[exchange] = _push_forward
ad.primitive_transposes[exchange] = _transpose
batching.primitive_batchers[exchange] = _batch
