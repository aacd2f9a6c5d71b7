"""The collectives that Keras needs, on JAX's arrays.

A collective is a primitive with an ordered effect, so JAX threads a token through all of them and
prunes none. Compiled code reaches the core through the XLA handler, and other code through NumPy.
"""

import atexit
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core, effects
from jax.extend.core import Primitive
from jax.interpreters import mlir

from distopt import _core, graph_calls
from distopt.collectives.arguments import ALLREDUCE, ReduceOp, Sum
from distopt.collectives.arrays import ArrayRequests
from distopt.errors import DistoptError
from distopt.graph_calls import XLA_TARGET, GraphCall


def can_compile() -> bool:
    """Whether collectives can run inside `jax.jit`."""
    return bool(jax.default_backend() == "cpu")


def allreduce(
    tensors: Sequence[jax.Array],
    name: str,
    op: ReduceOp,
    prescale: float = 1.0,
    postscale: float = 1.0,
    *,
    labels: Sequence[str] = (),
    context: str = "",
) -> list[jax.Array]:
    call = graph_calls.reduction(ALLREDUCE, name, op, prescale, postscale, labels, context)
    return _bind(call, tensors)


def broadcast(
    tensors: Sequence[jax.Array],
    root_rank: int,
    name: str,
    *,
    labels: Sequence[str] = (),
    context: str = "",
) -> list[jax.Array]:
    return _bind(graph_calls.broadcast(root_rank, name, labels, context), tensors)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def sum_over_ranks(tensor: jax.Array, name: str) -> jax.Array:
    return allreduce([tensor], name, Sum)[0]


sum_over_ranks.defvjp(  # type: ignore[attr-defined]
    lambda tensor, name: (sum_over_ranks(tensor, name), None),
    lambda name, _, gradient: (sum_over_ranks(gradient, f"{name}.grad"),),
)


def _bind(call: GraphCall, tensors: Sequence[jax.Array]) -> list[jax.Array]:
    return list(_exchange.bind(*map(jax.numpy.asarray, tensors), call=call))


class _Communication(effects.Effect):  # type: ignore[misc]
    def __str__(self) -> str:
        return "distopt"


_COMMUNICATION = _Communication()


def _run_now(*tensors: jax.Array, call: GraphCall) -> list[jax.Array]:
    jax.effects_barrier()  # compiled code runs in the background, and its collectives come first
    if not can_compile():
        graph_calls.log_staging("JAX")
    results = call.run(ArrayRequests(), [np.asarray(tensor) for tensor in tensors])
    return [
        jax.device_put(result, tensor.sharding if tensor.committed else None)
        for result, tensor in zip(results, tensors, strict=True)
    ]


def _infer(*tensors: Any, call: GraphCall) -> tuple[Any, set[_Communication]]:
    return tensors, {_COMMUNICATION}


def _lower(ctx: Any, *tensors: Any, call: GraphCall) -> Any:
    if not can_compile() or tuple(ctx.module_context.platforms) != ("cpu",):
        raise DistoptError(
            "distopt's collectives can be compiled for the CPU only. Call them outside jax.jit; "
            "in Keras, pass jit_compile=False to compile()."
        )
    encoded = call.encode()
    token = core.abstract_token
    with_token = ctx.replace(
        avals_in=[*ctx.avals_in, token, core.ShapedArray(encoded.shape, encoded.dtype)],
        avals_out=[*ctx.avals_out, token],
    )
    in_place = {i: i for i in range(len(tensors))}
    rule = jax.ffi.ffi_lowering(XLA_TARGET, has_side_effect=True, operand_output_aliases=in_place)
    operands = (*tensors, ctx.tokens_in.get(_COMMUNICATION), mlir.ir_constant(encoded))
    *results, token_out = rule(with_token, *operands)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({_COMMUNICATION: token_out})))
    return results


for _kinds in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    _kinds.add_type(_Communication)

_exchange = Primitive(XLA_TARGET)
_exchange.multiple_results = True
_exchange.def_impl(_run_now)
_exchange.def_effectful_abstract_eval(_infer)
mlir.register_lowering(_exchange, _lower)
jax.ffi.register_ffi_target(XLA_TARGET, _core.xla_handler(), platform="cpu")

# This runs before distopt's own exit handler, which leaves the job.
atexit.register(jax.effects_barrier)
