"""distopt.jax. test/tools/test_jax_tools.py has the cases that take longer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import distopt
import distopt.jax as dist
from jax_models import (
    assert_close,
    assert_same_on_all_ranks,
    fresh,
    mask_of,
    on_ranks,
    one_process,
    raises_when_compiled,
    stepper,
)


@on_ranks(3)
def test_collectives_take_pytrees_eagerly_and_in_a_compiled_scan():
    rank, rows = dist.rank(), np.arange(12, dtype="f").reshape(6, 2)

    def collect(tree):
        return (
            dist.allreduce(tree, op=dist.Sum, prescale_factor=2),
            dist.broadcast(tree, 1),
            dist.allgather(tree),
            dist.reducescatter(tree["rows"][:4], op=dist.Max),
            dist.alltoall([tree["rows"]]),
        )

    own = {"rows": rows + rank, "rank": np.int32(rank), "none": None}
    expected = (
        {"rows": 6 * (rows + 1), "rank": 6, "none": None},
        {"rows": rows + 1, "rank": 1, "none": None},
        {"rows": np.concatenate([rows, rows + 1, rows + 2]), "rank": np.arange(3), "none": None},
        np.array_split(rows[:4], 3)[rank] + 2,
        [np.concatenate([rows[2 * rank : 2 * rank + 2] + sender for sender in range(3)])],
    )
    assert_close(collect(own), expected, 0)
    scan = jax.jit(lambda own: jax.lax.scan(lambda c, _: (c, collect(c)), own, length=2)[1])
    assert_close(scan(own), jax.tree.map(lambda each: np.stack([each] * 2), expected), 0)

    assert dist.allgather(jnp.full(rank, rank)).tolist() == [1, 2, 2]
    with raises_when_compiled("rows, which JAX needs to be the same on all ranks"):
        jax.jit(dist.allgather)(np.ones(rank + 1)).block_until_ready()
    with pytest.raises(dist.MismatchError, match="paths hash to"):
        dist.allreduce({"ab"[rank % 2]: 1.0})
    key = dist.broadcast(jax.random.key(rank), 2)
    assert key == jax.random.key(2)
    with pytest.raises(TypeError, match="Random keys cannot be reduced"):
        dist.allreduce(key)


@on_ranks(2)
def test_gradients_are_those_of_the_sum_of_all_ranks_losses():
    """Against the same on one process, with the ranks as a first axis. Under vmap too."""
    rank = dist.rank()
    inputs = np.random.RandomState(0).rand(2, 2, 4, 3).astype("f")  # batch, rank, rows, columns

    def distributed(x):
        return [
            dist.allreduce({"x": x, "count": 1}, postscale_factor=3)["x"],
            dist.allreduce(x, op=dist.Max),
            dist.broadcast(x, 1),
            dist.allgather(x),
            dist.reducescatter(x[:3]),
            dist.reducescatter(x, op=dist.Product),
            dist.alltoall(x),
        ]

    def stacked(xs, rank):
        half, share = slice(2 * rank, 2 * rank + 2), [slice(2), slice(2, 3)][rank]
        reduced = [3 * xs.mean(0), xs.max(0), xs[1], xs.reshape(8, 3), xs.mean(0)[share]]
        return [*reduced, xs.prod(0)[half], xs[:, half].reshape(4, 3)]

    def loss_of(results, rank):
        return sum(jnp.sin((i + 1 + rank) * each).cumsum().sum() for i, each in enumerate(results))

    total = lambda xs: sum(loss_of(stacked(xs, r), r) for r in range(2))  # noqa: E731
    expected = jax.jit(jax.vmap(jax.grad(total)))(inputs)[:, rank]
    gradient = jax.vmap(jax.grad(lambda x: loss_of(distributed(x), rank)))
    np.testing.assert_allclose(jax.jit(gradient)(inputs[:, rank]), expected, rtol=1e-5, atol=1e-4)


@on_ranks(2)
def test_unequal_weights_give_the_updates_of_one_process():
    """The second update has nothing on rank 1, and the third has nothing at all."""
    shares = [(range(3), range(3, 10)), (range(10, 20), ()), ((), ()), (range(5), range(5, 10))]
    optimizer = dist.DistributedOptimizer(optax.adamw(0.1), clip=dist.ClipNorm(0.5))
    assert isinstance(optimizer, optax.GradientTransformationExtraArgs)
    params = dist.broadcast_parameters(fresh(dist.rank()))
    step, state = jax.jit(stepper(optimizer), donate_argnums=(0, 1)), optimizer.init(params)
    for rows in shares:
        params, state = step(params, state, mask_of(rows[dist.rank()]))
        assert state.stepped == any(rows)
    plain = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.1))
    expected, (_, expected_state) = one_process(plain, [range(10), range(10, 20), range(10)])
    assert_close((params, state.inner_state), (expected, expected_state))
    assert_same_on_all_ranks((params, state))
    assert state.grad_norm > 0.5


@on_ranks(2)
def test_windows_that_are_short_or_overflow_on_one_rank():
    rank, plain = dist.rank(), optax.sgd(0.1, momentum=0.9)
    optimizer = dist.DistributedOptimizer(plain, 3, loss_scale=dist.LossScale(8, growth_interval=2))
    step, params, state = jax.jit(stepper(optimizer)), fresh(), optimizer.init(fresh())

    def window(passes, flush, factor=1.0):
        nonlocal params, state
        for rows in passes:
            is_last = rows is passes[-1]
            params, state = step(params, state, mask_of(rows), flush and is_last, factor)
            assert state.stepped == (is_last and not overflows)
        return float(state.loss_scale)

    overflows = False
    assert window([[[0], [1, 2], [3]], [[4, 5, 6], [], [7]]][rank], False) == 8
    overflows = True
    assert window([[[0], [1]], [[2]]][rank], True, [1.0, np.inf][rank]) == 4
    overflows = False
    assert window([[[8, 9, 10], [11]], [[12, 13, 14, 15]]][rank], True) == 4
    assert window([[list(range(16, 24))], [[]]][rank], True) == 8
    expected = one_process(plain, [range(8), range(8, 16), range(16, 24)])
    assert_close((params, state.inner_state), expected)
    assert_same_on_all_ranks((params, state))


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_ranks_that_differ_are_told_and_rounding_is_repaired(compiled):
    rank = dist.rank()
    optimizer = dist.DistributedOptimizer(optax.inject_hyperparams(optax.sgd)(0.5))
    raises = (
        raises_when_compiled if compiled else lambda t: pytest.raises(dist.MismatchError, match=t)
    )

    def step(params, state):
        updates, state = optimizer.update({"w": jnp.full(3, rank / 4)}, state, params)
        return optax.apply_updates(params, updates), state

    step = jax.jit(step) if compiled else step
    params = {"w": np.full(3, 1 + rank, "f")}
    state = optimizer.init(params)
    with raises("the parameter 'w' differs between rank 0 and rank 1.*broadcast_parameters"):
        jax.block_until_ready(step(params, state))
    params, state = dist.broadcast_parameters((params, state), root_rank=1)
    for _ in range(4):
        params, state = step(params, state)
    params, state = step({"w": params["w"] * np.float32(1 + rank * 2**-20)}, state)
    params, state = step(jax.block_until_ready(params), state)  # compiled anew, with a repair
    assert params["w"].tolist() == [2 - 6 / 16] * 3
    state.inner_state.hyperparams["learning_rate"] *= 1 + rank
    with raises("learning_rate' differs.*0.5 on rank 0 and 1.0 on rank 1"):
        jax.block_until_ready(step(params, state))


@on_ranks(1)
def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="optax_transformation must have init and update"):
        dist.DistributedOptimizer(optax.sgd)
    for name, value in ("accumulate", 0), ("clip", 1.0), ("loss_scale", "auto"):
        with pytest.raises((TypeError, ValueError), match=name):
            dist.DistributedOptimizer(optax.sgd(1), **{name: value})
    optimizer, ones = dist.DistributedOptimizer(optax.sgd(1), 2), np.ones(2, "f")
    state = optimizer.init(ones)
    for text, arguments, keywords in [
        ("update needs the params", (ones, state), {}),
        ("state must come from this optimizer's init", (ones, state.inner_state, ones), {}),
        ("weight must be zero or more", (ones, state, ones), {"weight": -1}),
        ("weight must be a number", (ones, state, ones), {"weight": ones}),
        ("flush must be a number", (ones, state, ones), {"flush": "yes"}),
        ("only the last pass", (ones, state, ones), {"value_fn": sum}),
        ("shapes of the params", (ones[:1], state, ones), {}),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            optimizer.update(*arguments, **keywords)


def test_it_loads_no_other_framework_and_keras_needs_no_optax(jobs):
    program = """
        import sys
        import distopt.jax as dist, distopt.keras.collectives.jax
        assert "optax" not in sys.modules
        import jax, optax, pytest

        dist.init()
        ones = jax.numpy.ones(2)
        optimizer = dist.DistributedOptimizer(optax.sgd(1.0), loss_scale=4)
        state = dist.elastic.JaxState(ones, optimizer.init(ones))
        with pytest.raises(dist.DistoptError, match="the loss was not multiplied"):
            optimizer.update(ones, state.opt_state, ones)
        scaled = ones * state.opt_state.loss_scale
        print(jax.jit(optimizer.update)(scaled, state.opt_state, ones)[0])
        assert not {"keras", "tf_keras", "tensorflow", "torch", "flax"} & set(sys.modules)
    """
    outcome = jobs.run(program, None, timeout=120)
    assert outcome.status == 0 and "[-1. -1.]" in outcome.output


@on_ranks(2)
def test_an_elastic_state_merges_params_that_are_one_array():
    optimizer = dist.DistributedOptimizer(optax.sgd(1.0), local_steps=dist.DiLoCo(50))
    state = dist.elastic.JaxState(params := jnp.zeros(3), optimizer.init(params))

    @dist.elastic.run
    def train(state):
        gradient = jnp.full(3, 1.0 * dist.rank())
        updates, state.opt_state = optimizer.update(gradient, state.opt_state, state.params)
        state.params = optax.apply_updates(state.params, updates)

    train(state)
    np.testing.assert_array_equal(state.params, -0.5)


@on_ranks(2)
def test_the_value_function_is_a_mean_over_the_ranks_that_have_not_joined():
    def update(updates, state, params, value_fn):
        return updates * 0 + value_fn(params), state

    telling = optax.GradientTransformationExtraArgs(lambda _: (), update)
    optimizer, params = dist.DistributedOptimizer(telling), jnp.ones(2)
    state = optimizer.init(params)
    for _ in range(1 + dist.rank()):
        seen, state = optimizer.update(params, state, params, value_fn=jnp.sum)
        np.testing.assert_array_equal(seen, 2)
    distopt.join()


@on_ranks(2)
def test_a_healthy_step_has_no_nan_and_gradients_of_single_examples_are_refused():
    params, optimizer = jnp.ones(3), dist.DistributedOptimizer(optax.sgd(1.0))
    with jax.debug_nans(True):
        updates, state = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    assert updates.tolist() == [-1] * 3
    with pytest.raises(ValueError, match="single examples"):
        optimizer.update(jnp.ones((4, 3)), state, params)


@on_ranks(2)
def test_a_gradient_of_none_leaves_the_others_their_error_feedback():
    weight = np.random.default_rng(dist.rank()).standard_normal((12, 12), "f")

    def last_update(params, gradients):
        optimizer = dist.DistributedOptimizer(optax.sgd(1.0), compression=dist.Compression.int8)
        state = optimizer.init(params)
        for _ in range(3):
            updates, state = optimizer.update(gradients, state, params)
        return updates["trained"]

    params = {"frozen": jnp.zeros(5), "trained": jnp.zeros((12, 12))}
    expected = last_update({"trained": params["trained"]}, {"trained": weight})
    np.testing.assert_array_equal(
        last_update(params, {"frozen": None, "trained": weight}), expected
    )


@on_ranks(2)
def test_a_merge_within_a_window_of_workers_with_unequal_scales():
    settings = {"accumulate": 2, "loss_scale": "dynamic", "local_steps": dist.DiLoCo(9)}
    optimizer, params = dist.DistributedOptimizer(optax.sgd(1.0), **settings), jnp.zeros(3)
    state = optimizer.init(params)._replace(scale_value=jnp.float32(4 << 3 * dist.rank()))
    for _ in range(2):
        updates, state = optimizer.update(jnp.ones(3) * state.loss_scale, state, params)
        params, state = dist.merge((params, state))
    np.testing.assert_array_equal(updates, -1)
