"""Trains by `fit` and by a compiled loop, in the Keras that KERAS names. The reference is a plain
process on whole batches."""

import importlib
import os

import numpy as np

LIBRARY, _, FLAVOUR = os.environ["KERAS"].partition(" ")
keras = importlib.import_module(LIBRARY)

import distopt.keras as dist  # noqa: E402
from elastic.support import await_ranks, die_once, note_start  # noqa: E402

SAMPLES, BATCH, EPOCHS = 50, 16, 6
_random = np.random.RandomState(0)
X, Y = _random.randn(SAMPLES, 5).astype("f"), _random.randn(SAMPLES, 1).astype("f")


def make_model(seed, is_wrapped):
    layers = [keras.Input([5]), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)]
    model, random = keras.Sequential(layers), np.random.RandomState(seed)
    model.set_weights([random.randn(*each.shape) / 2 for each in model.get_weights()])
    optimizers = keras.optimizers.legacy if FLAVOUR == "legacy" else keras.optimizers
    optimizer = optimizers.Adam(0.02, epsilon=1e-3)
    if is_wrapped:
        optimizer = dist.DistributedOptimizer(optimizer, loss_scale=dist.LossScale(4.0, 3))
    model.compile(optimizer, "mse", jit_compile=FLAVOUR in ("xla", "jax"))
    return model


def plateau():
    """It sees no improvement, and so halves the rate after every second epoch."""
    return keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=1e9)


def disturb(state):
    """After an update. Rank 0 is lost, then another, and then both are replaced."""
    step = int(np.array(state.optimizer.iterations))
    if step in (6, 10):
        die_once(step, 0)
    if step >= 14:
        await_ranks(state, 3)


@dist.elastic.run
def by_fit(state, faults):
    class Disturbing(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch % state.sampler.plan.passes == 0 and self.model is not None:
                state._settle()
                faults(state)

    note_start(state.sampler.epoch)
    decay = keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.9)
    state.fit(X, Y, epochs=EPOCHS, callbacks=[plateau(), decay, Disturbing()], verbose=0)


def make_step(model):
    if FLAVOUR in ("jax", "torch"):
        return model.train_on_batch
    import tensorflow as tf

    @tf.function(jit_compile=FLAVOUR == "xla")
    def step(x, y):
        optimizer, weights = model.optimizer, model.trainable_weights
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
            loss = (optimizer.scale_loss if LIBRARY == "keras" else optimizer.get_scaled_loss)(loss)
        gradients = tape.gradient(loss, weights)
        if LIBRARY == "tf_keras":
            gradients = optimizer.get_unscaled_gradients(gradients)
        optimizer.apply_gradients(zip(gradients, weights, strict=True), weight=tf.shape(x)[0])

    return step


@dist.elastic.run
def by_loop(state, faults, step):
    note_start(state.sampler.epoch)
    while state.sampler.epoch < EPOCHS:
        for micro_batches in state.steps():
            for indices in micro_batches:
                step(X[indices], Y[indices])
            state.commit()
            faults(state)


def main(way, faults=disturb, **options):
    dist.init()
    is_first = dist.rank() == 0 and not os.path.exists("starts")
    model = make_model(0 if is_first else 1 + dist.rank(), True)
    sampler = dist.BatchSampler(SAMPLES, dist.plan_batches(BATCH, 6), seed=5)
    state = dist.elastic.KerasState(model, sampler=sampler, **options)
    by_fit(state, faults) if way == "fit" else by_loop(state, faults, make_step(model))
    assert model.optimizer.loss_scale == 4 * 2 ** (4 * EPOCHS // 3)
    if dist.rank() == 0:
        for own, expected in zip(model.get_weights(), undisturbed(way), strict=True):
            np.testing.assert_allclose(own, expected, rtol=2e-5, atol=2e-5)
        print("as undisturbed")


def undisturbed(way):
    """Adam, written out."""
    weights = [each.astype("d") for each in make_model(0, False).get_weights()]
    moments, step = [[0 * each, 0 * each] for each in weights], 0
    for epoch in range(EPOCHS):
        rate = 0.02 * (0.5 ** (max(epoch - 1, 0) // 2) * 0.9 ** (epoch + 1) if way == "fit" else 1)
        order = np.random.RandomState(np.array([0, 5, 0, epoch], np.uint32)).permutation(SAMPLES)
        for own in np.split(order, range(BATCH, SAMPLES, BATCH)):
            hidden, step = np.tanh(X[own] @ weights[0] + weights[1]), step + 1
            outer = 2 * (hidden @ weights[2] + weights[3] - Y[own]) / len(own)
            inner = outer @ weights[2].T * (1 - hidden**2)
            gradients = X[own].T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)
            length = rate * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
            for weight, (first, second), gradient in zip(weights, moments, gradients, strict=True):
                first += 0.1 * (gradient - first)
                second += 0.001 * (gradient**2 - second)
                weight -= length * first / (np.sqrt(second) + 1e-3)
    return weights
