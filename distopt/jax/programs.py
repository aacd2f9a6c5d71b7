"""Keeps the collectives of compiled programs in order, and their launches fast.

A collective has an ordered effect, so JAX threads a token through all of them, in branches, loops
and inner programs too, and prunes none. But JAX launches a program that has effects from Python, at
a cost for each argument that can exceed the whole step. So as a whole program is lowered, it gets a
token of its own, and shows no effect. The CPU runs programs in the order of their launches anyway.
"""

import atexit
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import wrapt
from jax._src import core, dispatch, effects, util
from jax._src.interpreters import mlir, pxla
from jax.extend.core import Primitive

from distopt.collectives import joining
from distopt.world import generations, lifecycle

_BUFFERED_ELEMENTS = 1 << 18


class _Communication(effects.Effect):  # type: ignore[misc]
    def __str__(self) -> str:
        return "distopt"


COMMUNICATION = _Communication()
may_be_running = threading.Event()  # some program with a collective has been compiled


def can_compile() -> bool:
    """Whether collectives can run inside `jax.jit`."""
    return bool(jax.default_backend() == "cpu")


def is_tracing() -> bool:
    return not core.trace_state_clean()


def is_worth_a_buffer(weight: Any) -> bool:
    """Whether a step runs faster if its donated state has room for this weight's gradient.

    The exchange needs all gradients at once. XLA would map their memory anew in each step, and pay
    a page fault for every 4 KiB.
    """
    return can_compile() and math.prod(np.shape(weight)) >= _BUFFERED_ELEMENTS


def finish() -> None:
    """Waits for the programs that run in the background."""
    if may_be_running.is_set():
        jax.numpy.negative(np.zeros(())).block_until_ready()
    jax.effects_barrier()


def forget_failure() -> None:
    """A failed program that shows an effect leaves its error in the token, for all later ones."""
    dispatch.runtime_tokens.clear()


@generations.on_leave
def _drain() -> None:
    """Or a step that is still queued would meet those of the next generation."""
    forget_failure()
    finish()


def _finish_for_good() -> None:
    """At exit, before JAX frees its backends and before distopt's own handler leaves the job."""
    finish()
    may_be_running.clear()


def _lower_program(original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    # Without results it would be pruned.
    if args and set(args[0].effects) == {COMMUNICATION} and args[0].out_avals:
        args = (_without_effect(args[0]), *args[1:])
    return original(*args, **kwargs)


@util.weakref_lru_cache  # type: ignore[untyped-decorator]
def _without_effect(program: Any) -> Any:
    """It takes all arguments: JAX would drop those never read, and not reuse their memory."""
    jaxpr, body = program.jaxpr, core.ClosedJaxpr(program.jaxpr, program.consts)
    results = list(map(core.gensym(), program.out_avals))
    call = core.new_jaxpr_eqn(jaxpr.invars, results, _whole, {"body": body}, core.no_effects)
    changes = {"constvars": [], "eqns": [call], "outvars": results, "effects": core.no_effects}
    return core.ClosedJaxpr(jaxpr.replace(**changes, debug_info=jaxpr.debug_info), [])


def _lower_whole(ctx: Any, *operands: Any, body: Any) -> Any:
    inner = ctx.replace(tokens_in=mlir.TokenSet({COMMUNICATION: mlir.create_token()}))
    return mlir.lower_fun(core.jaxpr_as_fun(body))(inner, *operands)


for _kinds in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    _kinds.add_type(_Communication)

_whole = Primitive("distopt_program")
_whole.multiple_results = True
_whole.def_abstract_eval(lambda *_, body: body.out_avals)
mlir.register_lowering(_whole, _lower_whole)

if hasattr(pxla, "lower_sharding_computation"):  # without it, launches are only slower
    wrapt.wrap_function_wrapper(pxla, "lower_sharding_computation", _lower_program)

generations.on_start(jax.clear_caches)
joining.before_join(finish)
lifecycle.before_shutdown(finish)
atexit.register(_finish_for_good)
