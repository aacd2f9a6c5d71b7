import numpy as np
import pytest

import distopt
from keras_libraries import array, assert_same_weights, in_every_keras, keras_and_layers


def samples(*shape, seed=0):
    return np.random.default_rng(seed).normal(3, 2, shape).astype("float32")


def forward_and_backward(keras, layer, x, weights, mask):
    """The output, and the gradients of sum(output * weights) for x and the layer's variables."""
    backend, details = keras.backend.backend(), {"training": True, "mask": mask}
    layer.build(x.shape)
    if backend == "torch":
        import torch

        x = torch.tensor(x, requires_grad=True)
        y = layer(x, **details)
        sources = [x, *(variable.value for variable in layer.trainable_weights)]
        return y, torch.autograd.grad(y, sources, torch.tensor(weights))
    if backend == "jax":
        import jax

        def run(x, *trainable):
            return layer.stateless_call(trainable, layer.non_trainable_variables, x, **details)

        def step(*sources):
            y, backward, state = jax.vjp(run, *sources, has_aux=True)
            return y, backward(weights), state

        y, gradients, state = jax.jit(step)(x, *(v.value for v in layer.trainable_variables))
        for variable, value in zip(layer.non_trainable_variables, state, strict=True):
            variable.assign(value)
        return y, gradients
    import tensorflow as tf

    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, **details)
    return y, tape.gradient(y, [x, *layer.trainable_weights], tf.constant(weights))


@in_every_keras(3)
def test_sync_equals_the_whole_batch_when_batches_are_uneven_or_empty(library):
    keras, layers = keras_and_layers(library)
    own = [slice(0, 2), slice(2, 2), slice(2, 7)][distopt.rank()]
    for shape, axis, is_masked in (
        ((7, 3), -1, False),
        ((7, 2, 3, 4), -1, False),
        ((7, 5, 3), -1, True),
        ((7, 3, 4), 1, False),
    ):
        x, weights = samples(*shape), samples(*shape, seed=1)
        mask = samples(*shape[:-1], seed=2) > 2 if is_masked else None
        plain = keras.layers.BatchNormalization(axis, momentum=0.5)
        y, (dx, *expected) = forward_and_backward(keras, plain, x, weights, mask)
        sync = layers.SyncBatchNormalization(axis, momentum=0.5)
        own_mask = mask[own] if is_masked else None
        own_y, (own_dx, *parts) = forward_and_backward(keras, sync, x[own], weights[own], own_mask)

        np.testing.assert_allclose(array(own_y), array(y)[own], atol=5e-6)
        np.testing.assert_allclose(array(own_dx), array(dx)[own], atol=1e-5)
        for part, whole in zip(parts, expected, strict=True):
            total = distopt.allreduce(array(part), op=distopt.Sum)
            np.testing.assert_allclose(total, array(whole), rtol=1e-5, atol=5e-5)
        assert_same_weights(sync, plain)


@in_every_keras(2)
def test_sync_keeps_its_digits_and_communicates_only_in_training(library):
    _, layers = keras_and_layers(library)
    x = samples(8, 2) + 10_000
    layer = layers.SyncBatchNormalization(momentum=0)
    layer(x[distopt.rank() :: 2], training=True)
    np.testing.assert_allclose(layer.get_weights()[3], x.astype(float).var(0), rtol=1e-5)

    half = layers.SyncBatchNormalization(dtype="mixed_float16")
    y = array(half(np.full((40_000, 1), 600.0 * distopt.rank(), "f"), training=True))
    assert y.dtype == np.float16 and (y == 2 * distopt.rank() - 1).all()
    if distopt.rank() == 0:
        alone = array(layer(x))
        layer.trainable = False
        assert np.array_equal(array(layer(x, training=True)), alone)


@in_every_keras(2)
def test_accum_advances_once_per_window_by_all_its_samples(library):
    _, layers = keras_and_layers(library)
    for synchronized in False, True:
        layer = layers.AccumBatchNormalization(3, momentum=0.75, synchronized=synchronized)
        mean, variance, seen = np.zeros(2), np.ones(2), []
        for step, rows in enumerate([2, 6, 4, 8, 2, 2, 4]):
            whole = samples(rows, 2, seed=step) + 5 * step
            own = slice(distopt.rank(), None, 2) if synchronized else slice(None)
            expected = (whole - whole.mean(0)) / np.sqrt(whole.var(0) + 1e-3)
            y = layer(whole[own], training=True)
            np.testing.assert_allclose(array(y), expected[own], atol=2e-5)
            layer(whole)
            seen.append(whole)
            if step == 6:
                layer.flush()
                layer.flush()
            if step in (2, 5, 6):
                window, seen = np.concatenate(seen), []
                mean = 0.75 * mean + 0.25 * window.mean(0)
                variance = 0.75 * variance + 0.25 * window.var(0)
            np.testing.assert_allclose(layer.get_weights()[2:4], [mean, variance], rtol=2e-6)
    with pytest.raises(ValueError, match="accumulate must be from 1"):
        layers.AccumBatchNormalization(0)


def two_branches(keras):
    keras.utils.set_random_seed(1)

    class Block(keras.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.norm = keras.layers.BatchNormalization(momentum=0.5, center=False)

        def build(self, shape):
            self.norm.build(shape)

        def call(self, x, training=None):
            return self.norm(x, training=training)

    x = keras.Input((3,))
    left = keras.layers.BatchNormalization(momentum=0.5)(keras.layers.Dense(4, "tanh")(x))
    right = Block()(keras.layers.Dense(4, "tanh")(x))
    return keras.Model(x, keras.layers.Dense(1)(keras.layers.Add()([left, right]))), Block


@in_every_keras(2)
def test_a_converted_model_trains_as_one_process_and_loads_again(library, tmp_path):
    import distopt.keras as hvd

    keras, layers = keras_and_layers(library)
    x, y = samples(8, 3) / 4, samples(8, 1, seed=1)
    (reference, _), (model, block) = two_branches(keras), two_branches(keras)
    reference.compile(keras.optimizers.SGD(0.1), "mse")
    reference.fit(x, y, batch_size=8, epochs=3, verbose=0)

    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
    variables = list(map(id, model.weights))
    assert hvd.layers.convert_batch_normalization(model) is model
    assert list(map(id, model.weights)) == variables
    own = slice(distopt.rank(), None, 2)
    model.fit(x[own], y[own], batch_size=4, epochs=3, verbose=0)
    assert_same_weights(model, reference, 1e-5)

    path = str(tmp_path / f"{distopt.rank()}.keras")
    model.save(path)
    loaded = keras.models.load_model(path, {"Block": block}, compile=False)
    assert sum(type(layer) is layers.SyncBatchNormalization for layer in loaded.layers) == 1
    assert_same_weights(loaded, model, 0)


@in_every_keras(2)
def test_a_half_full_window_survives_saving(library, tmp_path):
    import distopt.keras as hvd

    keras, layers = keras_and_layers(library)
    x = samples(12, 3)
    norms = [keras.layers.BatchNormalization(momentum=0.5) for _ in range(2)]
    model = keras.Sequential([keras.Input((3,)), *norms])
    norms[0].set_weights(list(np.arange(1, 13, dtype="f").reshape(4, 3)))
    before = array(model(x))
    hvd.layers.convert_batch_normalization(model, accumulate=2)
    assert np.array_equal(array(model(x)), before)

    own = x[distopt.rank() :: 2]
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.train_on_batch(own[:3], own[:3])
    for suffix in "keras", "h5":
        model.save(path := str(tmp_path / f"{distopt.rank()}.{suffix}"))
        loaded = keras.models.load_model(path, compile=False)
        loaded(own[3:], training=True)
        assert type(loaded.layers[0]) is layers.AccumBatchNormalization
        expected = (np.arange(7, 13).reshape(2, 3) + np.stack([x.mean(0), x.var(0)])) / 2
        np.testing.assert_allclose(loaded.layers[0].get_weights()[2:4], expected, rtol=1e-6)


@in_every_keras(1)
def test_nothing_is_converted_if_one_layer_cannot_be(library):
    from distopt.keras.layers import convert_batch_normalization

    keras, layers = keras_and_layers(library)
    plain = keras.layers.BatchNormalization
    for odd, error, text in [
        (plain(renorm=True), ValueError, "has renorm"),
        (type("Ghost", (plain,), {})(), TypeError, "is a Ghost"),
    ]:
        model = keras.Sequential([plain(), odd, plain()])
        with pytest.raises(error, match=text):
            convert_batch_normalization(model)
        assert not any(isinstance(layer, layers.SyncBatchNormalization) for layer in model.layers)
    with pytest.raises(TypeError, match="must be a Keras model"):
        convert_batch_normalization([plain()])

    unbuilt = keras.Sequential([plain()])
    convert_batch_normalization(unbuilt, synchronized=False, accumulate=2)(samples(4, 2))
    assert len(unbuilt.weights) == 8


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
@pytest.mark.ranks(2, env={"KERAS_BACKEND": "tensorflow"})
def test_sync_trains_under_xla_and_exports_without_collectives(library, tmp_path):
    import distopt.keras as hvd

    keras, layers = keras_and_layers(library)
    x = samples(4, 3)
    model = keras.Sequential([keras.Input((3,)), layers.SyncBatchNormalization(momentum=0)])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
    model.compile(optimizer, "mse", jit_compile=True)
    model.train_on_batch(*[x[distopt.rank() :: 2]] * 2)
    assert model.jit_compile
    np.testing.assert_allclose(model.get_weights()[2:], [x.mean(0), x.var(0)], rtol=1e-6)
    if distopt.rank() == 0:
        model.export(tmp_path) if library == "keras" else model.save(tmp_path)
        assert b"DistoptExchange" not in (tmp_path / "saved_model.pb").read_bytes()
