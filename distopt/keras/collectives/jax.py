"""The collectives that Keras needs, on JAX's arrays.

A collective is a primitive with an ordered effect, so JAX threads a token through all of them and
prunes none. Compiled code reaches the core through the XLA handler, and other code through NumPy
or, on a GPU, through PyTorch.
"""

import atexit
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import core, dispatch, effects
from jax.extend.core import Primitive
from jax.interpreters import mlir

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLREDUCE
from distopt.collectives import joining
from distopt.collectives.arguments import Sum
from distopt.collectives.arrays import ArrayRequests
from distopt.traced import dlpack, graph_calls
from distopt.traced.graph_calls import XLA_TARGET, GraphCall
from distopt.world import generations, lifecycle
from distopt.world.process_sets import ProcessSet, global_process_set

Result = TypeVar("Result")


def can_compile() -> bool:
    """Whether collectives can run inside `jax.jit`."""
    return bool(jax.default_backend() == "cpu")


def allreduce(tensors: Sequence[jax.Array], *how: Any, **details: Any) -> list[jax.Array]:
    call = graph_calls.reduction(ALLREDUCE, *how, **details)
    return _bind(call, tensors)


def broadcast(tensors: Sequence[jax.Array], *how: Any, **details: Any) -> list[jax.Array]:
    call = graph_calls.broadcast(*how, **details)
    return _bind(call, tensors)


def fail(message: str) -> None:
    """Raises when it runs, without communicating. A callback would slow down every launch."""
    _bind(graph_calls.failure(message), [])


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def sum_over_ranks(
    tensor: jax.Array, name: str, ranks: ProcessSet = global_process_set
) -> jax.Array:
    return allreduce([tensor], name, Sum, process_set=ranks)[0]


sum_over_ranks.defvjp(
    lambda tensor, name, ranks: (sum_over_ranks(tensor, name, ranks), None),
    lambda name, ranks, _, gradient: (sum_over_ranks(gradient, f"{name}.grad", ranks),),
)


def as_one_step(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, traced so that JAX does not see the effect of its collectives.

    JAX launches a program that has effects from Python, at a cost for each argument that can exceed
    the whole step. So this threads the token itself: through `function`, which must be pure apart
    from collectives, and on to the next such step of the same trace.
    """
    traced = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, core.Tracer)]
    if not traced or _tracing.in_step or _tracing.has_shown_effect:
        return function(*arguments)
    _tracing.in_step = True
    try:
        closed, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    finally:
        _tracing.in_step = False
    if set(closed.effects) == {_COMMUNICATION}:
        trace, token = _tracing.last_step
        if trace != (current := core.get_opaque_trace_state(None)):
            token = jax.lax.create_token()
        # Also the arguments that are not read: JAX would drop them, and not reuse their memory.
        token, *leaves = _step.bind(token, *closed.consts, *traced, body=_Body(closed.jaxpr))
        _tracing.last_step = (current, token)
    else:
        leaves = core.eval_jaxpr(closed.jaxpr, closed.consts)
    result: Result = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
    return result


def _bind(call: GraphCall, tensors: Sequence[jax.Array]) -> list[jax.Array]:
    operands = list(map(jax.numpy.asarray, tensors))
    operands += [variable.value for variable in _watched_by(call)]
    results = _exchange.bind(*operands, call=call)
    if not _tracing.in_step and any(isinstance(result, core.Tracer) for result in results):
        _tracing.has_shown_effect = True
    return list(results)


def _watched_by(call: GraphCall) -> list[Any]:
    """The variables whose values follow the tensors, and have no results."""
    return call.probe.operands() if call.probe and call.probe.is_compiled else []


def is_tracing() -> bool:
    return not core.trace_state_clean()


def forget_failure() -> None:
    """A failed program leaves its error in the token, where it would fail all later ones."""
    dispatch.runtime_tokens.clear()


@generations.on_start
def _trace_anew() -> None:
    forget_failure()
    jax.clear_caches()


class _Communication(effects.Effect):  # type: ignore[misc]
    def __str__(self) -> str:
        return "distopt"


class _Tracing(threading.local):
    in_step = False
    last_step: tuple[Any, Any] = (None, None)  # its trace and its token
    # Then steps must show theirs too, or they would not be ordered with those collectives.
    has_shown_effect = False


class _Body:
    """A jaxpr that JAX does not look into."""

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr


_COMMUNICATION = _Communication()
_tracing = _Tracing()


def _finish_compiled_code() -> None:
    """Programs run in the background, on the CPU in the order in which they were launched."""
    if _tracing.last_step[0] is not None:
        jax.numpy.negative(np.zeros(())).block_until_ready()
    jax.effects_barrier()


def _finish_for_good() -> None:
    """At exit, before JAX frees its backends and before distopt's own handler leaves the job."""
    _finish_compiled_code()
    _tracing.last_step = (None, None)


def _run_now(*tensors: jax.Array, call: GraphCall) -> list[jax.Array]:
    _finish_compiled_code()
    if watched := _watched_by(call):  # a jaxpr that is evaluated, rather than compiled
        *results, answer = tensors[: -len(watched)]
        return [*_run_now(*results, call=dataclasses.replace(call, probe=None)), answer]
    if tensors and dlpack.carries(call, "JAX", jax.default_backend() == "gpu"):
        results = dlpack.run(call, tensors, tensors, jax.dlpack.from_dlpack)
    else:
        results = call.run(ArrayRequests(), [np.asarray(tensor) for tensor in tensors])
    return [
        jax.device_put(result, tensor.sharding if tensor.committed else None)
        for result, tensor in zip(results, tensors, strict=True)
    ]


def _infer(*tensors: Any, call: GraphCall) -> tuple[Any, set[_Communication]]:
    return tensors[: len(tensors) - len(_watched_by(call))], {_COMMUNICATION}


def _lower(ctx: Any, *tensors: Any, call: GraphCall) -> Any:
    if not can_compile() or tuple(ctx.module_context.platforms) != ("cpu",):
        raise DistoptError(
            "distopt's collectives can be compiled for the CPU only. Call them outside jax.jit; "
            "in Keras, pass jit_compile=False to compile()."
        )
    count, token = len(ctx.avals_out), core.abstract_token
    encoded = [call.encode(), *([call.probe.encode(is_traced=True)] if call.probe else ())]
    forms = [core.ShapedArray(each.shape, each.dtype) for each in encoded]
    with_token = ctx.replace(
        avals_in=[*ctx.avals_in[:count], token, *forms, *ctx.avals_in[count:]],
        avals_out=[*ctx.avals_out, token],
    )
    in_place = {i: i for i in range(count)}
    rule = jax.ffi.ffi_lowering(XLA_TARGET, has_side_effect=True, operand_output_aliases=in_place)
    described = (ctx.tokens_in.get(_COMMUNICATION), *map(mlir.ir_constant, encoded))
    operands = (*tensors[:count], *described, *tensors[count:])
    *results, token_out = rule(with_token, *operands)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({_COMMUNICATION: token_out})))
    return results


def _infer_step(token: Any, *_: Any, body: _Body) -> list[Any]:
    return [token, *(result.aval for result in body.jaxpr.outvars)]


def _lower_step(ctx: Any, token: Any, *operands: Any, body: _Body) -> list[Any]:
    operands = operands[: len(body.jaxpr.constvars)]
    inner = ctx.replace(
        avals_in=ctx.avals_in[1 : 1 + len(operands)],
        avals_out=ctx.avals_out[1:],
        tokens_in=mlir.TokenSet({_COMMUNICATION: token}),
    )
    results = mlir.lower_fun(lambda *values: core.eval_jaxpr(body.jaxpr, values))(inner, *operands)
    return [inner.tokens_out.get(_COMMUNICATION), *results]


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

_step = Primitive("distopt_step")
_step.multiple_results = True
_step.def_abstract_eval(_infer_step)
mlir.register_lowering(_step, _lower_step)

jax.ffi.register_ffi_target(XLA_TARGET, _core.xla_handler(), platform="cpu")

joining.before_join(_finish_compiled_code)
lifecycle.before_shutdown(_finish_compiled_code)
atexit.register(_finish_for_good)
