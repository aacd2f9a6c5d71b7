"""A small network for the tests of distopt.jax, and its training by one plain process."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import distopt.jax as dist

_random = np.random.RandomState(0)
X, Y = _random.randn(60, 4).astype("f"), _random.randn(60, 2).astype("f")


def on_ranks(size, **options):
    """In the processes that Keras's tests have imported JAX in."""
    return pytest.mark.ranks(size, env={"KERAS_BACKEND": "jax"}, **options)


def fresh(seed=0):
    draw = np.random.RandomState(seed).randn
    arrays = {"hidden": {"w": draw(4, 5), "b": draw(5)}, "out": draw(5, 2)}
    return jax.tree.map(lambda each: jnp.asarray(each.astype("f")), arrays)


def loss_of(params, x, y):
    hidden = jnp.tanh(x @ params["hidden"]["w"] + params["hidden"]["b"])
    return jnp.mean((hidden @ params["out"] - y) ** 2)


def stepper(optimizer):
    """One pass, over the rows that `mask` has. A mask spares a compilation for each batch size."""

    def step(params, state, mask, flush=False, factor=1.0):
        def scaled(params):
            losses = jax.vmap(loss_of, (None, 0, 0))(params, X, Y)
            return factor * state.loss_scale * (losses * mask).sum() / mask.sum()

        gradients = jax.grad(scaled)(params)
        updates, state = optimizer.update(gradients, state, params, weight=mask.sum(), flush=flush)
        return optax.apply_updates(params, updates), state

    return step


def mask_of(rows):
    return np.isin(np.arange(len(X)), list(rows)).astype("f")


def one_process(plain, batches):
    @jax.jit
    def step(params, state, x, y):
        updates, state = plain.update(jax.grad(loss_of)(params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    params, state = fresh(), plain.init(fresh())
    for rows in map(list, batches):
        params, state = step(params, state, X[rows], Y[rows])
    return params, state


def assert_close(tree, expected, tolerance=2e-6):
    assert jax.tree.structure(tree) == jax.tree.structure(expected)
    for own, wanted in zip(jax.tree.leaves(tree), jax.tree.leaves(expected), strict=True):
        assert np.shape(own) == np.shape(wanted)
        np.testing.assert_allclose(own, wanted, rtol=tolerance, atol=tolerance)


def assert_same_on_all_ranks(tree):
    own = tuple(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))
    assert len(set(dist.allgather_object(own))) == 1


def raises_when_compiled(text):
    """JAX raises a ValueError where it is given the results of a program that has failed."""
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=text)
