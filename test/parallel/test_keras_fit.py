"""`fit` on several ranks, against `fit` in one process on the whole batch."""

import functools
import importlib

import numpy as np
import pytest

import distopt.keras as dist
from keras_kits import (
    KERAS3,
    ON_TENSORFLOW,
    assert_close,
    assert_in_step,
    data,
    families,
    kit_of,
    noise,
    own,
)

pytestmark = pytest.mark.ranks(2)


def fit(model, x, y, batch, **options):
    return model.fit(x, y, batch_size=batch, shuffle=False, verbose=0, **options)


def plain_fit(kit, model, x, y, batch, optimizer=None, loss="mse", **options):
    # Tracing takes longer than these few steps.
    model.compile(optimizer or kit.adam(), loss, run_eagerly=kit.family != "jax")
    fit(model, x, y, batch, **options)
    return model


@families()
def test_fit_starts_from_rank_0_and_weighs_an_uneven_last_batch(family):
    kit, (x, y) = kit_of(family), data(19)
    options = {"kernel_constraint": kit.keras.constraints.MaxNorm(0.7), "bias_regularizer": "l2"}

    def create():
        optimizer = kit.adam(clipnorm=0.3)
        if family != "legacy":
            optimizer.exclude_from_weight_decay(var_names=["bias"])
        return optimizer

    model = kit.model(dist.rank(), **options)
    model.compile(dist.DistributedOptimizer(create()), "mse")
    fit(model, *own(x, y), 4, epochs=2)
    expected = plain_fit(kit, kit.model(0, **options), x, y, 8, create(), epochs=2)
    assert_in_step(model.weights, expected.weights)
    assert kit.iterations(model.optimizer) == 6


@families("tensorflow", "jax", "tf_keras", "legacy")
def test_accumulation_under_xla_with_several_steps_per_execution(family):
    kit, (x, y) = kit_of(family), data(24)
    model = kit.model(dist.rank())
    optimizer = dist.DistributedOptimizer(kit.adam(), accumulate=3)
    model.compile(optimizer, "mse", jit_compile=True, steps_per_execution=2)
    fit(model, *own(x, y), 2)
    assert model.jit_compile
    assert_in_step(model.weights, plain_fit(kit, kit.model(0), x, y, 12).weights)


@families()
def test_a_window_carries_over_an_epoch_until_it_is_flushed(family):
    kit, (x, y) = kit_of(family), data(7)
    model = kit.model()
    model.compile(dist.DistributedOptimizer(kit.adam(), accumulate=3), "mse")
    fit(model, *own(x, y), 2, epochs=2)  # batches of 4, 3, 4 and 3 samples
    assert kit.iterations(model.optimizer) == 1
    model.optimizer.flush()
    expected = plain_fit(kit, kit.model(), np.tile(x, (2, 1)), np.tile(y, (2, 1)), 11)
    assert_in_step(model.weights, expected.weights)


@families()
def test_each_unmasked_token_counts_once(family):
    kit, generator = kit_of(family), np.random.default_rng(0)
    x, y = generator.integers(1, 6, (2, 8, 5))
    x[np.arange(5) >= np.array([5, 1, 4, 2, 1, 1, 5, 3])[:, None]] = 0
    y[::3, 0] = -1

    def create():
        layers = [kit.layers.Embedding(6, 3, mask_zero=True), kit.layers.Dense(6)]
        return kit.seeded(kit.keras.Sequential([kit.keras.Input((5,), dtype="int32"), *layers]))

    def loss():
        return kit.keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1)

    expected = plain_fit(kit, create(), x, y, 8, kit.optimizers.SGD(0.5), loss(), epochs=2)
    for passes in (1, 2):
        model = create()
        model.compile(dist.DistributedOptimizer(kit.optimizers.SGD(0.5), accumulate=passes), loss())
        fit(model, *own(x, y), 4 // passes, epochs=2)
        assert_in_step(model.weights, expected.weights)


@families("torch", "jax", "tf_keras")
def test_each_token_counts_once_where_unpadded_batches_differ_in_length(family):
    kit, (x, y) = kit_of(family), data(8)

    def create():
        return kit.seeded(kit.keras.Sequential([kit.keras.Input((None, 4)), kit.layers.Dense(2)]))

    model, part = create(), [slice(2), slice(2, 8)][dist.rank()]
    model.compile(dist.DistributedOptimizer(kit.optimizers.SGD(0.5)), "mse")
    fit(model, x[None, part], y[None, part], 1)
    expected = plain_fit(kit, create(), x[None], y[None], 1, kit.optimizers.SGD(0.5))
    assert_in_step(model.weights, expected.weights)


@families("torch")
def test_keras_adds_no_ddp_where_torch_distributed_is_set_up(family, tmp_path):
    kit, (x, y), group = kit_of(family), data(7), importlib.import_module("torch.distributed")
    expected, model = plain_fit(kit, kit.model(), x, y, 7), kit.model()
    model.compile(dist.DistributedOptimizer(kit.adam(), accumulate=2), "mse")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        group.init_process_group("gloo", f"file://{tmp_path}/store", world_size=2, rank=dist.rank())
    try:
        fit(model, *own(x, y), 2)
    finally:
        group.destroy_process_group()
    assert_in_step(model.weights, expected.weights)


@families("torch")
@pytest.mark.full
def test_torch_compile_leaves_the_update_between_its_graphs(family):
    kit, (x, y), torch = kit_of(family), data(8), importlib.import_module("torch")
    model = kit.model(dist.rank())
    model.compile(dist.DistributedOptimizer(kit.adam()), "mse", jit_compile=True)
    with pytest.MonkeyPatch.context() as patch:  # generating kernels would take a minute
        patch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
        fit(model, *own(x, y), 2)
    assert_in_step(model.weights, plain_fit(kit, kit.model(), x, y, 4).weights)


@families("torch", "legacy")
def test_a_summed_loss_is_not_weighed(family):
    kit, (x, y) = kit_of(family), data(5)
    loss = kit.keras.losses.MeanSquaredError(reduction="sum")
    model = kit.model()
    model.compile(dist.DistributedOptimizer(kit.optimizers.SGD(0.02)), loss)
    fit(model, *own(x, y), 3)
    expected = plain_fit(kit, kit.model(), x, y, 5, kit.optimizers.SGD(0.01), loss)
    assert_in_step(model.weights, expected.weights)


@families()
def test_the_loss_scale_that_compile_adds_skips_on_all_ranks(family):
    kit, (x, y) = kit_of(family), data(24)
    y = y / 8
    y[9] = 1e30  # in the first pass of the second window, on rank 1

    def create():
        # In tf_keras a skipped update counts in `iterations`, which SGD does not read.
        return kit.optimizers.SGD(0.1, momentum=0.5)

    with kit.policy("mixed_float16"):
        model = kit.model(dist.rank())
        optimizer = dist.DistributedOptimizer(create(), accumulate=2, clip=dist.ClipValue(0.1))
        model.compile(optimizer, "mse")
    fit(model, *own(x, y), 2)
    kept, plain = np.r_[0:8, 16:24], kit.optimizers.SGD(0.1, momentum=0.5, clipvalue=0.1)
    assert_in_step(
        model.weights, plain_fit(kit, kit.model(), x[kept], y[kept], 8, plain).weights, 3e-4
    )
    assert isinstance(model.optimizer, kit.LossScaleOptimizer)
    assert float(model.optimizer.loss_scale) == optimizer.loss_scale == 2**14


@families()
def test_loss_scale_is_applied_once_with_or_without_that_of_compile(family):
    kit, (x, y) = kit_of(family), data(8)
    expected = plain_fit(kit, kit.model(), x, y, 4, kit.optimizers.SGD(0.1))
    for policy, tolerance in (("mixed_float16", 5e-4), ("mixed_bfloat16", 4e-3)):
        with kit.policy(policy):
            model = kit.model()
            scale = dist.LossScale(initial=64, growth_interval=2)
            model.compile(
                dist.DistributedOptimizer(kit.optimizers.SGD(0.1), loss_scale=scale), "mse"
            )
        fit(model, *own(x, y), 2)
        assert_in_step(model.weights, expected.weights, tolerance)
        assert float(model.optimizer.loss_scale) == 128


@families(*ON_TENSORFLOW)
def test_a_model_that_fit_builds_starts_from_rank_0_frozen_layers_too(family):
    kit, (x, y) = kit_of(family), data(8)

    def create(seed):
        def dense(units, **options):
            initializer = kit.keras.initializers.GlorotUniform(seed)
            return kit.layers.Dense(units, kernel_initializer=initializer, **options)

        return kit.keras.Sequential([dense(3, trainable=False), dense(2)])

    model = create(1 + dist.rank())
    model.compile(dist.DistributedOptimizer(kit.adam()), "mse")
    fit(model, *own(x, y), 2)
    assert_in_step(model.weights, plain_fit(kit, create(1), x, y, 4).weights)


@families()
def test_wrapping_after_training_then_freezing_and_loading_on_rank_0(family):
    kit, (x, y) = kit_of(family), data(8)
    model, expected = kit.model(), plain_fit(kit, kit.model(), x, y, 8, epochs=2)
    model.compile(kit.adam(), "mse")
    fit(model, x, y, 8)
    dist.DistributedOptimizer(model.optimizer)
    model.train_on_batch(*own(x, y))
    assert_in_step(model.weights, expected.weights)

    kit.seeded(expected, 3)
    if dist.rank() == 0:
        kit.seeded(model, 3)
    model.layers[0].trainable = expected.layers[0].trainable = False
    # Under JAX, Keras needs a new optimizer for another set of variables.
    optimizer = dist.DistributedOptimizer(kit.adam()) if family == "jax" else model.optimizer
    model.compile(optimizer, "mse")
    fit(model, *own(x, y), 4)
    plain_fit(kit, expected, x, y, 8, kit.adam() if family == "jax" else expected.optimizer)
    assert_in_step(model.weights, expected.weights)


@families()
def test_all_ranks_decide_alike_when_callbacks_see_different_metrics(family):
    kit, (x, y) = kit_of(family), data(8)
    scores = [[5, 4, 4, 4, 4, 4], [5, 5, 3, 3, 3, 3]][dist.rank()]
    callbacks = [
        kit.keras.callbacks.LambdaCallback(on_epoch_end=lambda i, logs: logs.update(s=scores[i])),
        kit.keras.callbacks.ReduceLROnPlateau("s", 0.5, patience=1, mode="min"),
        kit.keras.callbacks.EarlyStopping("s", patience=2, mode="min", restore_best_weights=True),
    ]
    model = kit.model()
    model.compile(dist.DistributedOptimizer(kit.adam()), "mse")
    history = fit(model, *own(x, y), 4, epochs=6, callbacks=callbacks)
    assert history.epoch == [0, 1, 2, 3]
    assert model.optimizer.learning_rate.numpy() == np.float32(0.05 / 4)
    assert_in_step(model.weights, plain_fit(kit, kit.model(), x, y, 8, epochs=2).weights)


@families("tensorflow", "jax", "tf_keras")
def test_fit_falls_back_where_xla_cannot_host_the_exchange(family):
    kit, (x, y) = kit_of(family), data(4)
    backend = importlib.import_module(
        f"distopt.keras.collectives.{family.replace('tf_keras', 'tensorflow')}"
    )
    model = kit.model()
    model.compile(dist.DistributedOptimizer(kit.adam()), "mse", jit_compile=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "can_compile", lambda: False)
        fit(model, *own(x, y), 2)
    assert not model.jit_compile
    assert_in_step(model.weights, plain_fit(kit, kit.model(), x, y, 4).weights)


@families()
def test_local_layers_are_neither_broadcast_nor_exchanged(family):
    kit, (x, y), rank = kit_of(family), data(8), dist.rank()

    def create(shared_seed):
        model = kit.model(rank)
        model.layers[0].set_weights(kit.model(shared_seed).layers[0].get_weights())
        return model

    model, alone = create(rank), create(0)
    optimizer = kit.optimizers.SGD(0.1, momentum=0.9)
    model.compile(dist.PartialDistributedOptimizer(optimizer, local_layers=model.layers[1]), "mse")
    fit(model, *own(x, y), 4)
    plain_fit(kit, alone, *own(x, y), 4, kit.optimizers.SGD(0.05))
    assert_close(model.layers[1].weights, alone.layers[1].weights)
    for weight, start in zip(alone.layers[0].weights, create(0).layers[0].weights, strict=True):
        weight.assign(2 * dist.allreduce(weight) - start.numpy())
    assert_in_step(model.layers[0].weights, alone.layers[0].weights)


@families("tensorflow", "legacy")
def test_a_model_with_two_optimizers_and_its_own_step(family):
    kit, (x, y) = kit_of(family), data(8)

    class Adversarial(kit.keras.Model):
        def __init__(self, seed, wrap):
            super().__init__()
            self.first, self.second = kit.model(seed), kit.model(seed + 5)
            self.rivals = [wrap(kit.adam()), wrap(kit.adam())]

        def train_step(self, batch):
            for part, optimizer in zip((self.first, self.second), self.rivals, strict=False):
                with kit.tf.GradientTape() as tape:
                    loss = kit.tf.reduce_mean(
                        self.first(batch[0]) * self.second(batch[0]) * batch[1]
                    )
                weights = part.trainable_weights
                optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=False))
            return {"loss": loss}

    model, expected = (
        Adversarial(dist.rank(), dist.DistributedOptimizer),
        Adversarial(0, lambda o: o),
    )
    model.compile()
    fit(model, *own(x, y), 2)
    plain_fit(kit, expected, x, y, 4, loss=None)
    for part in ("first", "second"):
        assert_in_step(getattr(model, part).weights, getattr(expected, part).weights)


@families(*KERAS3)
def test_values_of_any_backend_are_reduced_at_once(family):
    kit = kit_of(family)
    [variable] = kit.variables(dist.rank(), [(2,)])
    everyone = np.stack([noise(rank, 77, shapes=[(2,)])[0] for rank in range(2)])
    for value in (variable, variable * 1):
        np.testing.assert_allclose(dist.allreduce(value), everyone.mean(0), rtol=1e-6)
        np.testing.assert_array_equal(dist.allgather(value), everyone.ravel())
        np.testing.assert_array_equal(dist.broadcast(value, 1), everyone[1])
    assert dist.allreduce(1.5, op=dist.Sum, compression=dist.Compression.fp16) == 3
    assert dist.reducescatter([2.0, 4.0], op=dist.Sum) == [4, 8][dist.rank()]
