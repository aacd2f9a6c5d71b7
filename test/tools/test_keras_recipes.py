"""The manual's recipes for Keras, TensorFlow and JAX, against one process."""

import os

import numpy as np
import pytest

import distopt
from manual import recipe, run

pytestmark = [pytest.mark.full, pytest.mark.ranks(2, env={"KERAS_BACKEND": "tensorflow"})]

X = np.random.default_rng(0).standard_normal((256, 8), "float32")
Y = X.sum(1, keepdims=True) ** 2


def given(**names):
    import keras
    import tensorflow as tf

    import distopt.keras as dist

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
    return {"keras": keras, "tf": tf, "dist": dist, "model": model, "loss": "mse", **names}


def compiled(**names):
    names = given(**names)
    optimizer = names["dist"].DistributedOptimizer(names["keras"].optimizers.SGD(0.1))
    names["model"].compile(optimizer, "mse")
    return names


def one_process(steps, rows=slice(None), optimizer="SGD", rate=0.1):
    names = given()
    model = names["model"]
    optimizer = getattr(names["keras"].optimizers, optimizer)(rate)
    for _ in range(steps):
        optimizer.apply(gradients_of(names, rows), model.trainable_variables)
    return model


def gradients_of(names, rows):
    with names["tf"].GradientTape() as tape:
        loss = names["tf"].reduce_mean((names["model"](X[rows]) - Y[rows]) ** 2)
    return tape.gradient(loss, names["model"].trainable_variables)


def own_rows():
    """Unequal parts."""
    return slice(100, None) if distopt.rank() else slice(100)


def assert_alike(model, expected):
    for weights, reference in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(weights, reference, rtol=1e-4, atol=1e-6)


def test_a_window_that_is_flushed():
    rows = slice(distopt.rank(), 80, 2)
    names = run(recipe("accumulation", 3), **given(x=X[rows], y=Y[rows], epochs=1))
    assert_alike(names["model"], one_process(1, slice(80), "AdamW", 1e-3))


def test_weights_in_loops_of_ones_own():
    names = compiled(number_of_tokens=len(X[own_rows()]))
    gradients = gradients_of(names, own_rows())
    run(recipe("accumulation", 4), **names, optimizer=names["model"].optimizer, gradients=gradients)
    assert_alike(names["model"], one_process(1))

    import distopt.tensorflow as dist

    batch = {"inputs": X[own_rows()], "labels": Y[own_rows()], "global_batch": len(X)}
    names = given(dist=dist, losses_of=lambda outputs, labels: (outputs - labels) ** 2, **batch)
    names = run(recipe("accumulation", 5), **names)
    gradients = names["tape"].gradient(names["loss"], names["model"].trainable_variables)
    for gradient, expected in zip(gradients, gradients_of(names, slice(None)), strict=True):
        np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-6)


def test_saving_and_loading(tmp_path):
    os.chdir(tmp_path)
    rows = slice(distopt.rank(), 64, 2)
    model = run(recipe("checkpoints", 2), **compiled(x=X[rows], y=Y[rows], epochs=2))["model"]
    assert_alike(model, one_process(2, slice(64)))
    model.fit(X[rows], Y[rows], verbose=0)
    assert_alike(model, one_process(3, slice(64)))


def test_evaluating():
    data = {"x": X[:64], "y": Y[:64], "validation": (X, Y), "test_x": X[:101], "test_y": Y[:101]}
    results = run(recipe("evaluation", 1), **compiled(**data))["results"]
    expected = np.mean((one_process(1, slice(64))(X[:101]) - Y[:101]) ** 2)
    assert results == {"loss": pytest.approx(expected, rel=1e-5)}


def test_synchronized_batch_normalisation():
    keras = given()["keras"]
    model, expected = (
        keras.Sequential([keras.Input((8,)), keras.layers.BatchNormalization()]) for _ in range(2)
    )
    run(recipe("replica", 2).splitlines()[1], **given(model=model))
    outputs = model(X[own_rows()], training=True)
    np.testing.assert_allclose(outputs, expected(X, training=True)[own_rows()], atol=1e-5)


def test_an_elastic_state():
    names = run(recipe("elastic", 1), **compiled(x=X, y=Y, validation=(X, Y), callbacks=[]))
    names["train"](names["state"])
    assert_alike(names["model"], expected := one_process(10))

    names = run(recipe("elastic", 1), **compiled(x=X, y=Y))
    names["dist"].elastic.run(lambda state: run(recipe("elastic", 2), **names))(names["state"])
    assert_alike(names["model"], expected)


def test_merging_in_jax():
    import optax

    import distopt.jax as dist

    params = {"w": np.zeros(4, "float32")}
    mean = dist.DiLoCo(every=50, lr=1, momentum=0)
    optimizer = dist.DistributedOptimizer(optax.sgd(1.0), local_steps=mean)
    gradients = {"w": np.full(4, dist.rank(), "float32")}
    updates, state = optimizer.update(gradients, optimizer.init(params), params)
    params = optax.apply_updates(params, updates)
    names = run(recipe("slow-links", 2), dist=dist, params=params, opt_state=state)
    np.testing.assert_array_equal(names["params"]["w"], -0.5)
