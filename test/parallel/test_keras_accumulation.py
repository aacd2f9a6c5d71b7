"""Custom loops: accumulation, loss scaling and clipping, alone and together."""

import importlib
import math
from contextlib import nullcontext

import numpy as np
import pytest

import distopt.keras as dist
from keras_kits import (
    KERAS3,
    Twins,
    arrays,
    assert_close,
    assert_in_step,
    by_rank,
    collectives_in,
    families,
    kit_of,
    mean,
    noise,
    times,
)

pytestmark = pytest.mark.ranks(2)


def poisoned(gradients, rank=1):
    if dist.rank() == rank:
        gradients[1][0] = np.inf
    return gradients


def clipped(gradients, limit):
    norm = math.sqrt(sum(float((gradient**2).sum()) for gradient in gradients))
    return times(gradients, min(1, limit / norm))


@families()
def test_accumulation_equals_the_large_batch_and_nothing_moves_between_updates(family):
    kit = kit_of(family)

    def create():
        schedule = kit.keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
        return kit.adam(learning_rate=schedule, **({} if family == "legacy" else {"use_ema": True}))

    for mode in kit.modes("graph", "xla"):
        twins = Twins(kit, create, mode, accumulate=3)
        twins.update(by_rank(0), by_rank(1), by_rank(2))
        plain_state = kit.state(twins.optimizer)[: len(kit.state(twins.plain))]
        for micro_batch in (3, 4):
            twins.step(by_rank(micro_batch)[dist.rank()])
            assert not twins.optimizer.stepped
            twins.check()
            assert_close(plain_state, kit.state(twins.plain))
        twins.step(by_rank(5)[dist.rank()])
        twins.plain_step(mean([*by_rank(3), *by_rank(4), *by_rank(5)]))
        assert twins.optimizer.stepped
        twins.check()


@families("torch", "tf_keras", "legacy")
def test_accumulation_is_exact_for_every_built_in_optimizer(family):
    kit = kit_of(family)
    base = kit.optimizers.Optimizer
    kinds = {kind for kind in vars(kit.optimizers).values() if isinstance(kind, type)}
    containers = ("Optimizer", "OptimizerV2", "LossScaleOptimizer", "MultiOptimizer")
    kinds = [k for k in kinds if issubclass(k, base) and k.__name__ not in containers]
    assert len(kinds) >= 8
    for kind in sorted(kinds, key=lambda kind: kind.__name__):
        shapes = [(3, 2), (2,)]
        twins = Twins(kit, lambda kind=kind: kind(learning_rate=0.1), shapes=shapes, accumulate=2)
        for update in range(2):
            twins.update(by_rank(update, 0, shapes=shapes), by_rank(update, 1, shapes=shapes))
        twins.check()


@families()
def test_every_kind_of_window_communicates_once(family):
    kit = kit_of(family)
    cases = [({}, {"accumulate": 3}), ({}, {"backward_passes_per_step": 3})]
    if kit.is_keras3:
        cases.append(({"gradient_accumulation_steps": 3}, {}))
    for options, settings in cases:
        optimizer = dist.DistributedOptimizer(kit.adam(**options), broadcast=False, **settings)
        step = kit.stepper(optimizer, kit.variables())
        with collectives_in(kit) as names:
            for micro_batch in range(7):
                step(noise(micro_batch))
        assert names == ["gradients"] * 2


@families()
def test_a_partial_window_is_flushed_with_its_true_weights(family):
    twins = Twins(kit_of(family), mode="graph", accumulate=4)
    passes = [(noise(0), 3), (noise(1), 5), (noise(2), 2)]
    passes[0][0][2] = passes[1][0][2] = passes[2][0][2] = None
    for gradients, count in passes[:2] if dist.rank() == 0 else passes[2:]:
        twins.step(gradients, weight=count)
    twins.optimizer.flush()
    twins.plain_step(mean(*zip(*passes, strict=True)))
    assert twins.optimizer.stepped
    twins.check()
    twins.optimizer.flush()
    assert not twins.optimizer.stepped
    twins.check()


@families()
def test_a_gradient_from_an_early_pass_alone_still_counts(family):
    twins = Twins(kit_of(family), mode="graph", accumulate=2)
    twins.update(by_rank(0), by_rank(1))
    first, last = by_rank(2), by_rank(3)
    first[0][0] = last[0][0] = last[1][0] = None
    first[0][1] = first[1][1] = last[0][1] = last[1][1] = None
    twins.update(first, last)
    twins.check()


@families()
def test_horovods_window_sums_and_counts_passes(family):
    kit = kit_of(family)
    for averages, mode in ((False, "graph"), (True, "eager")):
        settings = {"backward_passes_per_step": 3, "average_aggregated_gradients": averages}
        twins = Twins(kit, lambda: kit.optimizers.SGD(0.1, momentum=0.9), mode, **settings)
        for micro_batch in range(5):
            twins.step(by_rank(micro_batch)[dist.rank()])
        twins.optimizer.flush()
        twins.optimizer.flush()
        for window in ([0, 1, 2], [3, 4]):
            gradients = mean([own for micro_batch in window for own in by_rank(micro_batch)])
            twins.plain_step(times(gradients, 1 if averages else len(window)))
        assert_in_step(twins.variables, twins.expected)
        assert kit.iterations(twins.optimizer) == 5


@families(*KERAS3)
def test_the_window_of_keras_keeps_its_meaning(family):
    kit = kit_of(family)

    def create():
        schedule = kit.optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)
        options = {"use_ema": True, "global_clipnorm": 0.5, "loss_scale_factor": 4.0}
        return kit.adam(learning_rate=schedule, gradient_accumulation_steps=3, **options)

    twins = Twins(kit, create, "graph")
    for micro_batch in range(8):
        twins.update(by_rank(micro_batch))
        twins.check()
    twins.optimizer.flush()
    twins.plain_step(mean([*by_rank(6), *by_rank(7)]))
    twins.check()
    twins.optimizer.flush()
    twins.check()


@families()
def test_an_overflow_in_one_pass_of_one_rank_makes_all_skip(family):
    kit = kit_of(family)
    scale = dist.LossScale(initial=1024, growth_interval=2)
    for mode in kit.modes("eager", "xla"):
        twins = Twins(kit, None, mode, accumulate=2, clip=dist.ClipNorm(0.5), loss_scale=scale)
        optimizer, history = twins.optimizer, []
        for update in range(4):
            first, last = by_rank(update, 0), by_rank(update, 1)
            twins.step(poisoned(first[dist.rank()]) if update == 1 else first[dist.rank()])
            twins.step(last[dist.rank()])
            if update != 1:
                twins.plain_step(clipped(whole := mean([*first, *last]), 0.5))
            twins.check()
            history.append((optimizer.stepped, optimizer.loss_scale))
        assert history == [(True, 1024), (False, 512), (True, 512), (True, 1024)]
        assert optimizer.grad_norm == pytest.approx(math.hypot(*np.hstack([*map(np.ravel, whole)])))


@families()
def test_a_loss_scale_optimizer_works_inside_and_outside_the_wrapper(family):
    kit = kit_of(family)

    def scaling(optimizer):
        return kit.LossScaleOptimizer(optimizer, initial_scale=64.0, dynamic_growth_steps=2)

    inside = dist.DistributedOptimizer(scaling(kit.adam()))
    outside = scaling(dist.DistributedOptimizer(kit.adam()))
    for optimizer, mode in ((inside, "eager"), (outside, "graph")):
        plain, variables, expected = scaling(kit.adam()), kit.variables(), kit.variables()
        step = kit.scaled_stepper(optimizer, variables, mode)
        plain_step = kit.scaled_stepper(plain, expected, "graph" if family == "jax" else "eager")
        for update in range(4):
            gradients = by_rank(update)
            gradients[1][1][0] = np.inf if update == 1 else 1
            step(gradients[dist.rank()])
            plain_step(mean(gradients))
            assert optimizer.stepped == (update != 1)
            assert_in_step(variables, expected)
            scale = plain.dynamic_scale if kit.is_keras3 else plain.loss_scale
            assert float(optimizer.loss_scale) == scale.numpy()
            assert kit.iterations(optimizer) == kit.iterations(plain)


@families(*KERAS3)
def test_an_overflow_drops_the_whole_window_of_keras(family):
    kit = kit_of(family)
    inner = dist.DistributedOptimizer(kit.adam(gradient_accumulation_steps=2))
    optimizer, variables, expected = kit.LossScaleOptimizer(inner), kit.variables(), kit.variables()
    step = kit.scaled_stepper(optimizer, variables, "graph")
    step(poisoned(noise(0)))
    for micro_batch in range(3):
        step(by_rank(micro_batch)[dist.rank()])
    kit.stepper(kit.adam(), expected)(mean([*by_rank(1), *by_rank(2)]))
    assert_in_step(variables, expected)
    assert (kit.iterations(optimizer), inner.loss_scale) == (1, 2**14)


@families()
def test_a_loss_that_is_nan_for_good_is_an_error(family):
    kit = kit_of(family)
    for mode in kit.modes("eager", "graph", "xla"):
        twins = Twins(kit, None, mode, loss_scale=dist.LossScale(initial=2))
        twins.step(poisoned(noise(0)))
        with pytest.raises(Exception, match="even at the minimum loss scale"):
            twins.step(poisoned(noise(0)))
        assert_in_step(twins.variables, twins.expected, 0)


@families()
def test_clips_follow_their_formulas(family):
    kit = kit_of(family)
    shapes = [(), (3,), (5, 3), (3, 2, 4), (2, 2, 3, 4), (2, 2, 2, 3, 4)]
    gradients = mean(by_rank(0, shapes=shapes))
    flat = np.hstack([*map(np.ravel, gradients)])

    def adaptive(gradient, weight):
        axes = tuple(range(weight.ndim - 1)) or None
        limit = 0.6 * np.maximum(np.sqrt((weight**2).sum(axes)), 1e-3)
        return gradient * np.minimum(1, limit / np.sqrt((gradient**2).sum(axes)))

    class Normalize(dist.Clip):
        def apply(self, gradients):
            gradients.map(lambda values: values * values)
            gradients.scale(1 / gradients.norm(1))

    weights = arrays(kit.variables(shapes=shapes))
    cases = [
        (dist.ClipValue(0.3), [np.clip(gradient, -0.3, 0.3) for gradient in gradients]),
        (dist.ClipNorm(0.5, 3), times(gradients, 0.5 / np.linalg.norm(flat, 3))),
        (dist.ClipNorm(0.5, math.inf), times(gradients, 0.5 / np.abs(flat).max())),
        (dist.ClipNorm(1e6), gradients),
        (dist.ClipAdaptive(0.6), list(map(adaptive, gradients, weights))),
        (Normalize(), [gradient**2 / (flat**2).sum() for gradient in gradients]),
    ]
    for clip, expected in cases:
        twins = Twins(kit, lambda: kit.optimizers.SGD(1.0), "graph", shapes, clip=clip)
        twins.step(by_rank(0, shapes=shapes)[dist.rank()])
        twins.plain_step(times(expected, 1))
        twins.check()


@families()
def test_16_bit_variables_accumulate_in_float32(family):
    kit = kit_of(family)
    for dtype in ("float16", "bfloat16"):
        variable = kit.variable(np.zeros(1, np.float32), dtype, "v")
        optimizer = dist.DistributedOptimizer(kit.optimizers.SGD(1.0), accumulate=4)
        step = kit.stepper(optimizer, [variable])
        for gradient in (4096, 1, 1, -4096):
            step([np.float32([gradient])])
        assert float(variable.numpy()[0]) == -0.5


@families("torch", "jax")
def test_a_stateless_window_is_closed_and_flushed(family):
    kit = kit_of(family)
    twins = Twins(kit, accumulate=2)
    optimizer = twins.optimizer
    optimizer.build(twins.variables)
    groups = (twins.variables, optimizer.variables)
    weights, state = ([variable.value for variable in group] for group in groups)
    with importlib.import_module("torch").no_grad() if family == "torch" else nullcontext():
        for micro_batch in range(3):
            gradients = kit.tensors(by_rank(micro_batch)[dist.rank()])
            weights, state = optimizer.stateless_apply(state, gradients, weights)
        results = optimizer.stateless_flush(state, weights)
    for group, values in zip(groups, results, strict=True):
        for variable, value in zip(group, values, strict=True):
            variable.assign(value)
    twins.plain_step(mean(by_rank(0) + by_rank(1)))
    twins.plain_step(mean(by_rank(2)))
    twins.check()
