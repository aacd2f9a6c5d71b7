"""distopt.jax with Optax's other transformations, with Flax NNX, and in elastic jobs."""

import pickle
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import distopt.jax as dist
import manual
from elastic.support import run
from jax_models import (
    X,
    Y,
    assert_close,
    assert_same_on_all_ranks,
    fresh,
    loss_of,
    mask_of,
    on_ranks,
    one_process,
    raises_when_compiled,
    stepper,
)

pytestmark = pytest.mark.full

EXAMPLE = Path(__file__).parents[2] / "examples/digits_jax.py"
OPENING = "from tools.jax_training import *\n"


def own_rows():
    return [range(3), range(3, 10)][dist.rank()]


@pytest.mark.parametrize("name", ["lbfgs", "polyak", "noisy lookahead"])
@on_ranks(2)
def test_extra_arguments_and_unusual_states(name):
    plain, params = optax.lbfgs() if name == "lbfgs" else optax.polyak_sgd(0.5), fresh()
    if name == "noisy lookahead":
        plain = optax.lookahead(optax.noisy_sgd(0.1, key=jax.random.key(1)), 2, 0.5)
        params = optax.LookaheadParams.init_synced(params)

    def train(optimizer, rows, **keywords):
        def step(carry, _):
            params, state = carry
            value_fn = lambda params: loss_of(params, X[rows], Y[rows])  # noqa: E731
            value, grad = jax.value_and_grad(value_fn)(getattr(params, "fast", params))
            extra = {"lbfgs": {"value": value, "grad": grad, "value_fn": value_fn}}
            extra = (extra | {"polyak": {"value": value}}).get(name, {})
            updates, state = optimizer.update(grad, state, params, **extra, **keywords)
            return (optax.apply_updates(params, updates), state), None

        return jax.jit(lambda p: jax.lax.scan(step, (p, optimizer.init(p)), length=4)[0][0])(params)

    rows, accumulate = list(own_rows()), 1 if name == "lbfgs" else 2
    optimizer = dist.DistributedOptimizer(plain, accumulate)
    trained = train(optimizer, rows, weight=len(rows), flush=True)
    assert_close(trained, train(plain, list(range(10))), 2e-5)
    assert_same_on_all_ranks(trained)


@on_ranks(2, transports=["torch"])
def test_as_on_a_gpu_the_update_runs_outside_jit_and_lends_its_arrays_to_torch():
    from devices import traffic

    optimizer = dist.DistributedOptimizer(optax.sgd(0.1, 0.9), 2, dist.ClipValue(0.2), "dynamic")
    single = dist.DistributedOptimizer(optax.sgd(0.1, 0.9), clip=dist.ClipValue(0.2))
    expected, _ = one_process(optax.chain(optax.clip(0.2), optax.sgd(0.1, 0.9)), [range(10)] * 2)
    for each, passes in (optimizer, [own_rows()[:2], own_rows()[2:]]), (single, [own_rows()]):
        params, state = fresh(), each.init(fresh())
        with traffic() as sent, mock.patch("distopt.jax.programs.can_compile", lambda: False):
            for rows in passes * 2:
                params, state = stepper(each)(params, state, mask_of(rows))
            with pytest.raises(dist.DistoptError, match=r"outside jax\.jit"):
                jax.jit(dist.allreduce)(np.ones(7))
        assert sum(name == "sum" and size >= 4 * 35 for name, size in sent) == 2
        assert_close(params, expected)


@on_ranks(2)
def test_collectives_are_differentiable_in_scans_checkpoints_and_twice():
    def loss(x, total):
        step = jax.checkpoint(lambda y, _: (jnp.sin(total(y * x)) + y, None))
        return jax.lax.scan(step, x, length=3)[0].sum()

    def derivatives(total):
        first = jax.grad(lambda x: loss(x, total))
        return jax.jit(lambda x: (first(x), jax.grad(lambda x: (first(x) ** 2).sum())(x)))

    xs, rank = np.float32([[0.1, 0.2], [0.3, -0.4]]), dist.rank()
    expected = derivatives(lambda ys: ys.sum(0))(xs)
    own = derivatives(lambda y: dist.allreduce(y, op=dist.Sum))(xs[rank])
    assert_close(own, tuple(each[rank] for each in expected), 1e-5)
    assert jax.jvp(dist.allreduce, (1.0,), (float(rank),)) == (1, 0.5)
    assert jax.grad(lambda x: dist.broadcast(x, 0))(1.0) == [2, 0][rank]


@on_ranks(3)
def test_a_process_set_trains_16_bit_weights_and_its_state_can_be_pickled():
    pair, rank = dist.add_process_set([1, 2]), dist.rank()
    optimizer = dist.DistributedOptimizer(optax.sgd(1.0, 0.5), 2, process_set=pair)
    params = jnp.zeros(2, "bfloat16")
    update, state = jax.jit(optimizer.update), optimizer.init(params)
    for gradient in 256, 1:  # whose sum 16 bits could not hold
        pickled = pickle.dumps(state)
        updates, state = update(jnp.full(2, gradient + rank, "f"), pickle.loads(pickled), params)
    assert updates.tolist() == [-128.5 if rank == 0 else -130] * 2
    assert re.findall(rb"distopt\.[a-z.]+", pickled) == [b"distopt.jax"]


@on_ranks(1)
def test_the_clips_equal_optaxs():
    params, gradients = fresh(), fresh(1)
    largest = max(float(abs(each).max()) for each in jax.tree.leaves(gradients))
    for clip, plain in [
        (dist.ClipAdaptive(0.5), optax.adaptive_grad_clip(0.5)),
        (dist.ClipNorm(1, np.inf), optax.scale(1 / largest)),
        (dist.ClipNorm(1e3), optax.identity()),
    ]:
        optimizer = dist.DistributedOptimizer(optax.identity(), clip=clip)
        clipped, _ = jax.jit(optimizer.update)(gradients, optimizer.init(params), params)
        assert_close(clipped, plain.update(gradients, plain.init(params), params)[0])


@on_ranks(2)
def test_a_large_model_that_drifts_is_found_within_64_updates():
    optimizer, params = dist.DistributedOptimizer(optax.sgd(0.1)), jnp.zeros(70_000)

    @jax.jit
    def train(params, state):
        def step(carry, _):
            updates, state = optimizer.update(
                jnp.full(70_000, 1.0 + dist.rank()), carry[1], carry[0]
            )
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (params, state), length=64)[0]

    params, state = train(params, optimizer.init(params))
    np.testing.assert_allclose(params, -9.6, rtol=1e-5)
    with raises_when_compiled("MismatchError: .* the parameter differs between rank 0 and rank 1"):
        jax.block_until_ready(train(params.at[5].add(dist.rank()), state))


@on_ranks(2)
def test_large_gradients_reuse_the_donated_state():
    optimizer, params = dist.DistributedOptimizer(optax.sgd(1.0)), jnp.zeros((512, 512))

    def step(params, state, x):
        updates, state = optimizer.update(x.T @ x, state, params)
        return params + updates, state

    arguments = (params, optimizer.init(params), jnp.full((2, 512), 1.0 + dist.rank()))
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    memory = compiled.memory_analysis()
    fresh_bytes = (
        memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    )
    assert fresh_bytes < params.nbytes
    np.testing.assert_array_equal(compiled(*arguments)[0], -5)


@on_ranks(2)
def test_what_cannot_go_on_is_an_error():
    optimizer = dist.DistributedOptimizer(optax.sgd(1.0), loss_scale=dist.LossScale(2))
    ones, update = np.ones(2, "f"), jax.jit(optimizer.update)
    state = optimizer.init(ones)
    overflowing = ones * state.loss_scale * [1, np.nan][dist.rank()]
    updates, state = update(overflowing, state, ones, weight=1)
    assert not updates.any() and state.loss_scale == 1
    with raises_when_compiled("even at the minimum loss scale"):
        jax.block_until_ready(update(overflowing, state, ones, weight=1))
    with raises_when_compiled("weight must be zero or more"):
        jax.block_until_ready(update(ones, state, ones, weight=-1))
    cases = (jax.vmap, ones[None], "run under vmap"), (jax.jacfwd, ones, "be differentiated")
    for transform, given, text in cases:
        with pytest.raises(dist.DistoptError, match=text):
            transform(lambda gradients: optimizer.update(gradients, state, ones)[0])(given)
    with pytest.raises(dist.DistoptError, match="Adasum"):
        jax.vmap(lambda x: dist.allreduce(x, op=dist.Adasum))(ones)


@on_ranks(2)
def test_a_rank_that_has_joined_must_be_caught_up():
    optimizer = dist.DistributedOptimizer(optax.adam(0.1))
    step, params, state = jax.jit(stepper(optimizer)), fresh(), optimizer.init(fresh())
    for rows in [own_rows(), range(10, 20)][: 1 + dist.rank()]:
        params, state = step(params, state, mask_of(rows))
    last = dist.join()
    with raises_when_compiled("no longer training one model"):
        jax.block_until_ready(step(params, state, mask_of(own_rows())))
    params, state = dist.broadcast_parameters((params, state), last)
    params, state = step(params, state, mask_of(own_rows()))
    assert_close(params, one_process(optax.adam(0.1), [range(10), range(10, 20), range(10)])[0])


@on_ranks(2)
def test_nnx_trains_as_one_process_and_each_rank_keeps_its_dropout():
    from flax import nnx

    def build(seed, transformation):
        rngs = nnx.Rngs(seed)
        layers = [nnx.Linear(4, 2, rngs=rngs), nnx.Dropout(0.5, deterministic=True, rngs=rngs)]
        model = nnx.Sequential(*layers)
        return model, nnx.Optimizer(model, transformation, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y, **keywords):
        gradients = nnx.grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
        optimizer.update(model, gradients, **keywords)

    ours = build(dist.rank(), dist.DistributedOptimizer(optax.adamw(0.1), accumulate=2))
    expected, rows = build(0, optax.adamw(0.1)), list(own_rows())
    dist.broadcast_parameters(ours)
    for _ in range(3):
        step(*expected, X[:10], Y[:10])
        for _ in range(2):
            step(*ours, X[rows], Y[rows], weight=len(rows))
    assert_close(nnx.state(ours[0], nnx.Param), nnx.state(expected[0], nnx.Param))
    dropped = ours[0].layers[1](jnp.ones(64), deterministic=False)
    assert len(set(dist.allgather_object(np.asarray(dropped).tobytes()))) == 2


@on_ranks(1)
def test_a_state_refuses_what_it_could_not_restore():
    optimizer = dist.DistributedOptimizer(optax.sgd(0.1), accumulate=2)
    step = jax.jit(stepper(optimizer))

    def attempt(body, optimizer=optimizer):
        sampler = dist.BatchSampler(60, dist.plan_batches(4, 2))
        state = dist.elastic.JaxState(fresh(), optimizer.init(fresh()), sampler=sampler)

        @dist.elastic.run
        def train(state):
            for micro_batches in sampler.steps():
                body(state, micro_batches)
                state.commit()

        train(state)

    def one_pass(state, micro_batches):
        state.params, state.opt_state = step(
            state.params, state.opt_state, mask_of(micro_batches[0])
        )

    for text, body in [
        ("between the passes of an update", one_pass),
        ("before the optimizer shows any work", lambda *_: None),
        ("gained or lost the leaf 'out'", lambda state, _: state.params.pop("out")),
    ]:
        with pytest.raises(dist.DistoptError, match=text):
            attempt(body)
    with pytest.raises(dist.DistoptError, match="Wrap with accumulate=2"):
        attempt(one_pass, dist.DistributedOptimizer(optax.sgd(0.1)))


@pytest.mark.parametrize("make", ["with_optax", "with_nnx"])
def test_a_rank_is_lost_and_added(tmp_path, make):
    job = run(tmp_path, "-np 2 --min-np 1", f"{OPENING}main({make})")
    assert job.status == 0 and "as undisturbed" in job.out
    assert [start["size"] for start in job.starts()] == [2, 2, 1, 2, 2]


def test_a_checkpoint_resumes_at_another_size(tmp_path):
    stop = "lambda state: state.step == 2 and die_once('term', 1, 15)"
    program = f"{OPENING}main(with_optax, {stop}, checkpoint='run')"
    assert run(tmp_path, "--mpi -np 2", program).status == 143
    job = run(tmp_path, "--mpi -np 1", program)
    assert job.status == 0 and "commit-000000003" in job.err and "as undisturbed" in job.out
    dist.elastic.export_weights(tmp_path / "run", tmp_path / "weights", "params")
    assert load_file(tmp_path / "weights").keys() == {"hidden/w", "hidden/b", "out"}


def test_the_example_learns_the_digits(jobs):
    outcome = jobs.run(EXAMPLE, args=["--epochs", "5"], timeout=240)
    assert outcome.status == 0
    assert float(re.search(r"accuracy on 2 ranks: ([\d.]+)%", outcome.output)[1]) > 93


@on_ranks(2)
def test_the_whole_tutorial_runs(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        names = manual.run("".join(manual.recipes("jax")))
    np.testing.assert_allclose(names["params"]["w"], 1, atol=0.02)
    np.testing.assert_allclose(names["state"].params["w"], 1, atol=1e-4)
    assert_same_on_all_ranks((names["state"].params, names["model"].kernel[...]))
    assert names["totals"] == {"correct": 60, "seen": 64}
