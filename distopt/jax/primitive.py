"""A collective as a primitive of JAX's.

Compiled code reaches the core through the XLA handler, and other code through NumPy or, on a GPU,
through PyTorch.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax.extend.core import Primitive
from jax.interpreters import mlir

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLGATHER, ALLTOALL, REDUCESCATTER
from distopt.collectives.arrays import ArrayRequests
from distopt.jax import programs
from distopt.jax.programs import COMMUNICATION
from distopt.traced import dlpack, graph_calls
from distopt.traced.graph_calls import XLA_TARGET, GraphCall

Array = Any
Rows = tuple[int, ...] | None  # of each result, for a collective that does not work in place


def bind(
    call: GraphCall, tensors: Sequence[Array], watched: Sequence[Array] = (), rows: Rows = None
) -> list[Array]:
    """`watched` has the values of a compiled probe's operands."""
    operands = map(jax.numpy.asarray, (*tensors, *watched))
    return list(exchange.bind(*operands, call=call, rows=rows))


def fail(message: str) -> None:
    """Raises when it runs, without communicating. A callback would slow down every launch."""
    if programs.can_compile() or not programs.is_tracing():
        bind(graph_calls.failure(message), [])
    else:
        jax.debug.callback(lambda: graph_calls.failure(message).run(ArrayRequests(), []))


def _count_results(call: GraphCall, operands: Sequence[Any]) -> int:
    is_watching = call.probe and call.probe.is_compiled
    return len(operands) - (len(call.probe.operands()) if call.probe and is_watching else 0)


def _run_now(*operands: Array, call: GraphCall, rows: Rows) -> list[Array]:
    programs.finish()
    count = _count_results(call, operands)
    tensors, watched = operands[:count], operands[count:]
    if rows is not None:
        results = _move_rows(call, list(map(np.asarray, tensors)))
    elif tensors and dlpack.carries(call, "JAX", jax.default_backend() == "gpu"):
        results = dlpack.run(call, tensors, tensors, jax.dlpack.from_dlpack, watched)
    else:
        results = call.run(ArrayRequests(), list(map(np.asarray, tensors)), watched=watched)
    return [
        jax.device_put(result, tensor.sharding if tensor.committed else None)
        for result, tensor in zip(results, tensors, strict=True)
    ]


def _move_rows(call: GraphCall, arrays: list[Any]) -> list[Any]:
    requests, where = ArrayRequests(), call.process_set
    if call.kind == ALLGATHER:
        moving = requests.allgather(arrays, call.name, where)
    elif call.kind == REDUCESCATTER:
        how = (call.op, call.prescale, call.postscale)
        moving = requests.reducescatter(arrays, call.name, *how, where)
    else:
        moving = requests.alltoall(arrays[0], None, call.name, where)
    moving.request.context, moving.request.labels = call.context, call.labels
    return [result for result, _ in moving.run()]


def _infer(*operands: Any, call: GraphCall, rows: Rows) -> tuple[Any, set[Any]]:
    results = operands[: _count_results(call, operands)]
    if rows is not None:
        pairs = zip(rows, results, strict=True)
        results = tuple(core.ShapedArray((n, *each.shape[1:]), each.dtype) for n, each in pairs)
    return results, {COMMUNICATION}


def _lower(ctx: Any, *tensors: Any, call: GraphCall, rows: Rows) -> Any:
    if not programs.can_compile() or tuple(ctx.module_context.platforms) != ("cpu",):
        raise DistoptError(
            "distopt's collectives can be compiled for the CPU only. Call them, and the "
            "optimizer's update, outside jax.jit; in Keras, pass jit_compile=False to compile()."
        )
    if getattr(ctx.module_context.axis_context, "num_devices", None) != 1:
        raise DistoptError(
            "distopt's collectives cannot run in a program that spans several devices, or under "
            "pmap or shard_map. Start a rank for each device."
        )
    programs.may_be_running.set()
    count, token = len(ctx.avals_out), core.abstract_token
    encoded = [call.encode(), *([call.probe.encode(is_traced=True)] if call.probe else ())]
    if call.kind == ALLTOALL:
        splits = np.full(call.size, ctx.avals_in[0].shape[0] // call.size, np.int64)
        encoded.append(splits.view(np.uint8))
    forms = [core.ShapedArray(each.shape, each.dtype) for each in encoded]
    with_token = ctx.replace(
        avals_in=[*ctx.avals_in[:count], token, *forms, *ctx.avals_in[count:]],
        avals_out=[*ctx.avals_out, token],
    )
    in_place = {i: i for i in range(count) if rows is None}
    rule = jax.ffi.ffi_lowering(XLA_TARGET, has_side_effect=True, operand_output_aliases=in_place)
    described = (ctx.tokens_in.get(COMMUNICATION), *map(mlir.ir_constant, encoded))
    operands = (*tensors[:count], *described, *tensors[count:])
    *results, token_out = rule(with_token, *operands)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({COMMUNICATION: token_out})))
    return results


exchange = Primitive(XLA_TARGET)
exchange.multiple_results = True
exchange.def_impl(_run_now)
exchange.def_effectful_abstract_eval(_infer)
mlir.register_lowering(exchange, _lower)

jax.ffi.register_ffi_target(XLA_TARGET, _core.xla_handler(), platform="cpu")
