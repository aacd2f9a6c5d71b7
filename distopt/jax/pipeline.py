"""An Optax optimizer's updates: accumulate, exchange once, unscale, clip, apply."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Average
from distopt.collectives.compression import Compressor, NoCompression
from distopt.jax import collectives, programs
from distopt.jax.branches import Truth, choose, fail_if, is_traced, when
from distopt.jax.clipping import Gradients
from distopt.jax.lossy import ErrorFeedback, OuterSteps
from distopt.jax.primitive import Array, bind
from distopt.jax.replica import Replica
from distopt.jax.state import DistributedState, scale_was_read
from distopt.jax.trees import Tree
from distopt.jax.windows import Window, weighed, widened
from distopt.traced import graph_calls
from distopt.training.clipping import Clip
from distopt.training.diloco import DiLoCo, OuterLoop
from distopt.training.loss_scale import ScalePolicy
from distopt.training.reducers import lossy_reducer_for
from distopt.world import lifecycle
from distopt.world.process_sets import ProcessSet, group_of, inner_set

_VALID_WEIGHT = "weight must be zero or more, and finite"
_ONE_PASS = "value_fn would see only the last pass of a window. Make one pass for each update."


class _Pass(NamedTuple):
    """The arguments of `update`."""

    gradients: Tree
    params: Tree
    weight: Array
    may_be_empty: bool
    extra_args: dict[str, Any]


class Pipeline:
    def __init__(
        self,
        inner: Any,
        accumulate: int,
        clip: Clip,
        policy: ScalePolicy,
        compression: Compressor,
        local_steps: DiLoCo | None,
        process_set: ProcessSet,
    ) -> None:
        self._inner, self._accumulate, self._clip, self._policy = inner, accumulate, clip, policy
        self._outer_steps = OuterSteps(OuterLoop(local_steps, compression)) if local_steps else None
        if local_steps:  # the compression is that of the outer steps
            process_set, compression = inner_set, NoCompression
        reducer = lossy_reducer_for(compression, process_set)
        self._compression = compression
        self._feedback = ErrorFeedback(reducer) if reducer else None
        self._process_set, self._replica = process_set, Replica(process_set)

    def init(self, params: Tree) -> DistributedState:
        # With fewer ranks an elastic job may need a window, and the state must keep its structure.
        has_window = self._accumulate > 1 or lifecycle.seat() is not None
        weights = _trained(params)
        large = () if has_window else filter(programs.is_worth_a_buffer, weights)
        lossy = self._feedback or self._outer_steps
        return DistributedState(
            self._inner.init(params),
            windows_closed=jnp.zeros((), "int32"),
            stepped=jnp.zeros((), bool),
            grad_norm=jnp.zeros((), "float32"),
            scale_value=jnp.asarray(self._policy.initial, "float32"),
            scale_streak=jnp.zeros((), "int32"),
            distopt_memory=lossy.create(self._remembered(params)) if lossy else None,
            distopt_window=Window.create(weights)._asdict() if has_window else None,
            distopt_buffers=tuple(map(jnp.zeros_like, large)),
        )

    def update(
        self,
        updates: Tree,
        state: DistributedState,
        params: Tree = None,
        *,
        weight: Any = None,
        flush: Truth = False,
        **extra_args: Any,
    ) -> tuple[Tree, DistributedState]:
        self._check(state, params, flush, extra_args)
        may_be_empty = is_traced(weight) or (weight := _check_weight(weight)) == 0
        if is_traced(weight):
            _check_scalar("weight", weight)
            fail_if(~((weight >= 0) & (weight < math.inf)), f"{_VALID_WEIGHT}.")
        gradients = jax.tree.map(jnp.asarray, updates)
        _check_shapes(jax.tree.leaves(gradients), _trained(params))
        given = _Pass(gradients, params, jnp.asarray(weight, float), may_be_empty, extra_args)
        if state.distopt_window is None:
            return self._close(given, state)

        value = extra_args.get("value", 0)
        window = Window(**state.distopt_window).add(jax.tree.leaves(gradients), value, given.weight)
        if "value_fn" in extra_args:  # in an elastic job, whose windows grow
            fail_if(window.passes > 1, _ONE_PASS)
        state = state._replace(distopt_window=window._asdict(), stepped=jnp.zeros((), bool))
        # An update may give the state wider dtypes than it began with.
        forms, state_forms = jax.eval_shape(lambda: self._close(given, state))
        zeros = jax.tree.map(lambda form: jnp.zeros(form.shape, form.dtype), forms)
        state = jax.tree.map(_as_form, state, state_forms)
        is_full = window.is_full(self._accumulate) | jnp.asarray(flush, bool)
        updates, state = when(is_full, lambda both: self._close(given, both[1]), (zeros, state))
        return updates, state

    def _check(self, state: Any, params: Tree, flush: Truth, extra_args: dict[str, Any]) -> None:
        is_ours = isinstance(state, DistributedState)
        if not is_ours or (self._accumulate > 1 and state.distopt_window is None):
            raise TypeError(
                "state must come from this optimizer's init. To go on from another's, use "
                f"init(params)._replace(inner_state=state{'.inner_state' * is_ours})."
            )
        if params is None:
            raise ValueError(
                "update needs the params, to check that all ranks train one model. Call "
                "update(grads, state, params)."
            )
        if lossy := self._feedback or self._outer_steps:
            lossy.check(state.distopt_memory, self._remembered(params))
        _check_scalar("flush", flush)
        if "value_fn" in extra_args and self._accumulate > 1:
            raise ValueError(_ONE_PASS)
        if self._policy.skips_overflows and not scale_was_read.is_set():
            raise DistoptError(
                "The gradients are about to be divided by the loss scale, but the loss was not "
                "multiplied by it. Differentiate loss * opt_state.loss_scale."
            )

    def _remembered(self, params: Tree) -> list[Array]:
        return list(jax.tree.leaves(params)) if self._outer_steps else _trained(params)

    def _close(self, given: _Pass, state: DistributedState) -> tuple[Tree, DistributedState]:
        window = Window(**state.distopt_window) if state.distopt_window else None
        policy = self._policy
        own, structure = jax.tree.flatten(given.gradients)
        if window:
            sent = [*window.sums, window.value, window.weight]
        else:
            sent = [*own, jnp.asarray(given.extra_args.get("value", 0), float), given.weight]
        if self._compression is NoCompression or self._is_alone():
            (*totals, value, weight), needs_repair = self._exchange(sent, given, state)
            totals = [total / weight for total in totals] if window else totals
        else:  # which would round the weight
            (value, weight), needs_repair = self._exchange(sent[-2:], given, state)
            share = (1 if window else given.weight) / weight
            totals, state = self._compressed(
                [weighed(each, share) for each in sent[:-2]], given, state, weight
            )

        if state.distopt_buffers and programs.is_tracing() and not self._is_alone():
            state = state._replace(distopt_buffers=_filled(state.distopt_buffers, totals))

        is_valid = weight > 0 if window or given.may_be_empty else True
        value = value / weight if window else value
        if policy.skips_overflows:
            totals = [total.astype(widened(total)) / state.scale_value for total in totals]
        gradients = [total.astype(each.dtype) for total, each in zip(totals, own, strict=True)]
        goes_ahead = is_valid
        if policy.skips_overflows:
            finite = jnp.all(jnp.stack([jnp.isfinite(each).all() for each in gradients]))
            state, goes_ahead = self._advance_scale(state, finite, is_valid), is_valid & finite

        clipped = Gradients(gradients, _trained(given.params))
        self._clip.apply(clipped)
        whole = structure.unflatten(clipped.values)
        extra_args = self._for_whole_batch(given, whole, value, weight)
        updates, inner = self._inner.update(whole, state.inner_state, given.params, **extra_args)
        norm = state.grad_norm if clipped.first_norm is None else clipped.first_norm
        updates, inner, norm = choose(
            goes_ahead,
            (updates, inner, norm),
            (jax.tree.map(jnp.zeros_like, updates), state.inner_state, state.grad_norm),
        )
        repair = lambda both: self._replica.repair(given.params, *both)  # noqa: E731
        updates, inner = when(needs_repair, repair, (updates, inner))
        if self._outer_steps and state.distopt_memory:
            items = jnp.where(goes_ahead, weight, 0)
            held, updates = self._outer_steps.follow(
                state.distopt_memory, given.params, updates, items
            )
            state = state._replace(distopt_memory=held)
        return updates, state._replace(
            inner_state=inner,
            windows_closed=state.windows_closed + 1,
            stepped=jnp.asarray(goes_ahead, bool),
            grad_norm=jnp.asarray(norm, "float32"),
            distopt_window=window.emptied()._asdict() if window else None,
        )

    def _exchange(
        self, sent: list[Array], given: _Pass, state: DistributedState
    ) -> tuple[list[Array], Truth]:
        """The ranks' means of gradients, a loss and a weight; and whether rounding needs repair.

        The sums of a window are weighted already. The core weighs a single pass.
        """
        if self._is_alone():
            return sent, False
        shared = state._replace(
            distopt_memory=None,
            distopt_window=None,
            distopt_buffers=(),
            stepped=None,
            grad_norm=None,
        )
        words = collectives.describe(given.gradients)
        if self._compression is not NoCompression:
            words = {"context": f"{words.get('context', 'one leaf')}, compressed"}
        if self._outer_steps and not lifecycle.is_newcomer():
            group_of(inner_set)  # which must not connect within a program
        probe, watched = self._replica.probe(given.params, shared, len(sent) - 2)
        call = graph_calls.reduction(
            *(ALLREDUCE, "gradients", Average),
            **words,
            process_set=self._process_set,
            over_active=True,
            probe=probe,
        )
        if state.distopt_window is None:
            call = dataclasses.replace(call, weighted_tensors=len(sent) - 1)
            sent = [*sent[:-1], sent[-1].astype("float32")]
        *means, verdict = bind(call, [*sent, jnp.zeros((), "int32")], watched)
        return means, self._replica.can_repair() and verdict > 0

    def _compressed(
        self, shares: list[Array], given: _Pass, state: DistributedState, weight: Array
    ) -> tuple[list[Array], DistributedState]:
        """The ranks' means."""
        if self._feedback and state.distopt_memory:
            own = dict(zip(_positions(given.gradients, given.params), shares, strict=True))
            held, means = self._feedback.reduce(
                state.distopt_memory, own, state.scale_value, weight > 0
            )
            return means, state._replace(distopt_memory=held)
        where = {"process_set": self._process_set, "over_active": True}
        call = graph_calls.reduction(ALLREDUCE, "compressed gradients", Average, **where)
        return call.compressed(self._compression, shares, bind), state

    def _is_alone(self) -> bool:
        """A step that an elastic job has compiled ahead of time must serve any number of ranks."""
        if lifecycle.seat() and programs.is_tracing() and programs.can_compile():
            return False
        return graph_calls.ranks_together(self._process_set) == 1

    def _advance_scale(
        self, state: DistributedState, finite: Truth, is_valid: Truth
    ) -> DistributedState:
        policy, before = self._policy, (state.scale_value, state.scale_streak)
        fail_if(is_valid & ~finite & policy.is_exhausted(*before), policy.explain_exhaustion())
        scale, streak = choose(is_valid, policy.advance(*before, finite, jnp.where), before)
        return state._replace(scale_value=scale, scale_streak=streak)

    def _for_whole_batch(
        self, given: _Pass, gradients: Tree, value: Array, weight: Array
    ) -> dict[str, Any]:
        """The extra arguments, of which Optax's conventions give three a meaning."""
        extra_args = dict(given.extra_args)
        if "value" in extra_args:
            extra_args["value"] = value.astype(jnp.result_type(extra_args["value"], 0.0))
        if "grad" in extra_args:
            extra_args["grad"] = gradients
        if "value_fn" in extra_args and not self._is_alone():
            share = given.weight / weight
            extra_args["value_fn"] = _mean_of(extra_args["value_fn"], share, self._process_set)
        return extra_args


def _check_weight(weight: Any) -> float:
    if weight is None:
        return 1.0
    _check_scalar("weight", weight)
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"{_VALID_WEIGHT}, not {float(weight)}.")
    return float(weight)


def _check_scalar(argument: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
        raise TypeError(f"{argument} must be a number or a scalar array, not {value!r:.80}.")


def _check_shapes(gradients: list[Array], params: list[Array]) -> None:
    if len(gradients) != len(params):  # some have none
        return
    for gradient, param in zip(gradients, params, strict=True):
        if gradient.shape != jnp.shape(param):
            raise ValueError(
                f"The gradients must have the shapes of the params, not {gradient.shape} for "
                f"{jnp.shape(param)}. Allgather those of single examples, for a plain optimizer."
            )


def _trained(params: Tree) -> list[Array]:
    """The leaves that have gradients."""
    return list(jax.tree.leaves(_fast(params)))


def _positions(gradients: Tree, params: Tree) -> Sequence[int]:
    """Of the gradients among the params, since those of a frozen part may be None."""
    structure = jax.tree.structure(_fast(params))
    if len(jax.tree.leaves(gradients)) == structure.num_leaves:
        return range(structure.num_leaves)
    places = {path: i for i, (path, _) in enumerate(jax.tree.leaves_with_path(_fast(params)))}
    return [places[path] for path, _ in jax.tree.leaves_with_path(gradients)]


def _fast(params: Tree) -> Tree:
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def _filled(buffers: tuple[Array, ...], gradients: list[Array]) -> tuple[Array, ...]:
    large = tuple(filter(programs.is_worth_a_buffer, gradients))
    forms = [[(each.shape, each.dtype) for each in arrays] for arrays in (buffers, large)]
    return large if forms[0] == forms[1] else buffers


def _as_form(leaf: Array, form: Any) -> Array:
    return leaf if getattr(leaf, "dtype", None) == form.dtype else jnp.asarray(leaf, form.dtype)


def _mean_of(
    value_fn: Callable[..., Array], share: Array, process_set: ProcessSet
) -> Callable[..., Array]:
    """The loss of the whole batch, whose gradient is that of the whole batch too."""

    @functools.wraps(value_fn)  # Optax reads its signature
    def whole(params: Tree, *args: Any, **kwargs: Any) -> Array:
        fixed = jax.lax.stop_gradient(params)
        own = jax.value_and_grad(value_fn)(fixed, *args, **kwargs)
        shares = jax.tree.map(lambda each: weighed(each, share), own)
        among: dict[str, Any] = {"process_set": process_set, "over_active": True}
        call = graph_calls.reduction(ALLREDUCE, "value_fn", Average, **among)
        value, gradient = collectives.on_leaves(shares, call, bind)
        # Zero, but with that gradient.
        terms = jax.tree.map(lambda g, p, f: jnp.sum(g * (p - f)).real, gradient, params, fixed)
        return value + jnp.asarray(sum(jax.tree.leaves(terms)), value.dtype)

    return whole
