"""The collectives that Keras needs, on JAX's arrays."""

from collections.abc import Sequence
from typing import Any

import jax

from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Sum
from distopt.jax.primitive import bind, fail
from distopt.jax.programs import can_compile
from distopt.traced import graph_calls
from distopt.traced.routines import Routine
from distopt.world.process_sets import ProcessSet

__all__ = ["allreduce", "broadcast", "can_compile", "fail", "run_routine", "sum_over_ranks"]


def allreduce(tensors: Sequence[jax.Array], *how: Any, **details: Any) -> list[jax.Array]:
    call = graph_calls.reduction(ALLREDUCE, *how, **details)
    watched = call.probe.operands() if call.probe and call.probe.is_compiled else []
    return bind(call, tensors, [variable.value for variable in watched])


def broadcast(tensors: Sequence[jax.Array], *how: Any, **details: Any) -> list[jax.Array]:
    return bind(graph_calls.broadcast(*how, **details), tensors)


def run_routine(routine: Routine, tensors: Sequence[jax.Array]) -> list[jax.Array]:
    return bind(graph_calls.routine(routine), tensors)


def sum_over_ranks(tensor: jax.Array, name: str, ranks: ProcessSet) -> jax.Array:
    return allreduce([tensor], name, Sum, process_set=ranks)[0]
