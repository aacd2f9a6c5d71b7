"""An elastic job in JAX, with Optax alone or with Flax NNX, that checks its own result."""

import os

import jax
import numpy as np
import optax

import distopt.jax as dist
from elastic.support import await_ranks, die_once, note_start
from jax_models import X, Y, assert_close, fresh, loss_of, mask_of, one_process, stepper

SAMPLES, BATCH, EPOCHS = 49, 16, 2  # the last batch has one sample


def plain():
    return optax.adam(optax.linear_schedule(0.05, 0.01, 8), eps=1e-3)


def with_optax(optimizer, params, **values):
    state = dist.elastic.JaxState(params, optimizer.init(params), key=jax.random.key(0), **values)
    step = jax.jit(stepper(optimizer), donate_argnums=(0, 1))

    def make_pass(rows, flush):
        state.params, state.opt_state = step(state.params, state.opt_state, mask_of(rows), flush)

    return state, make_pass, lambda: state.params


def with_nnx(transformation, params, **values):
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self):
            self.w, self.b = nnx.Param(params["hidden"]["w"]), nnx.Param(params["hidden"]["b"])
            self.out = nnx.Param(params["out"])

        def tree(self):
            return {"hidden": {"w": self.w[...], "b": self.b[...]}, "out": self.out[...]}

    @nnx.jit
    def step(model, optimizer, mask, flush):
        def scaled(model, scale):
            losses = jax.vmap(loss_of, (None, 0, 0))(model.tree(), X, Y)
            return scale * (losses * mask).sum() / mask.sum()

        gradients = nnx.grad(scaled)(model, optimizer.opt_state.loss_scale[...])
        optimizer.update(model, gradients, weight=mask.sum(), flush=flush)

    model = Model()
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)
    state = dist.elastic.JaxState(model=model, optimizer=optimizer, key=jax.random.key(0), **values)
    return state, lambda rows, flush: step(model, optimizer, mask_of(rows), flush), model.tree


def lose_a_rank(state):
    """The survivor trains alone, with twice the passes, until a newcomer is there."""
    if state.step == 2:
        die_once("first", 0)
    if state.step == 5:
        await_ranks(state, 2)


@dist.elastic.run
def train(state, make_pass, faults):
    note_start(state.step)
    while state.sampler.epoch < EPOCHS:
        for micro_batches in state.sampler.steps():
            passes = micro_batches or [[]]
            for rows in passes:
                make_pass(rows, rows is passes[-1])
            state.step, state.key = state.step + 1, jax.random.fold_in(state.key, 1)
            state.commit()
            faults(state)


def main(make, faults=lose_a_rank, **options):
    dist.init()
    is_first = dist.rank() == 0 and not os.path.exists("starts")
    sampler = dist.BatchSampler(SAMPLES, dist.plan_batches(BATCH, 8), seed=5)
    scale = dist.LossScale(4, growth_interval=3)
    optimizer = dist.DistributedOptimizer(plain(), sampler.plan.passes, loss_scale=scale)
    params = dist.broadcast_parameters(fresh(0 if is_first else 1 + dist.rank()))
    state, make_pass, result = make(optimizer, params, sampler=sampler, step=0, **options)
    train(state, make_pass, faults)

    key, batches = jax.random.key(0), []
    for epoch in range(EPOCHS):
        order = np.random.RandomState(np.array([0, 5, 0, epoch], np.uint32)).permutation(SAMPLES)
        batches += np.split(order, range(BATCH, SAMPLES, BATCH))
    for _ in batches:
        key = jax.random.fold_in(key, 1)
    assert state.key == key
    if dist.rank() == 0:
        assert_close(result(), one_process(plain(), batches)[0], 1e-5)
        print("as undisturbed")
