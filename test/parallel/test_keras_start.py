"""What ranks take from rank 0 when `fit` begins, beyond the weights that they train."""

import importlib

import numpy as np
import pytest

import distopt.keras as dist
from keras_kits import (
    assert_in_step,
    assert_same_on_all_ranks,
    data,
    families,
    kit_of,
    own,
    sampled,
)

pytestmark = pytest.mark.ranks(2)


def compiled(kit, model, wrap=dist.DistributedOptimizer):
    model.compile(wrap(kit.optimizers.SGD(0.1)), "mse", run_eagerly=kit.family != "jax")
    return model


def fit(model, x, y, **options):
    return model.fit(x, y, batch_size=len(x), shuffle=False, verbose=0, **options)


@families("tensorflow", "jax", "tf_keras")
def test_a_normalization_computes_with_the_statistics_of_rank_0(family):
    kit, (x, y) = kit_of(family), data(8)

    def create(sample):
        normalization = kit.layers.Normalization()
        normalization.adapt(sample)
        dense = kit.layers.Dense(2, kernel_initializer=kit.keras.initializers.GlorotUniform(1))
        return kit.keras.Sequential([normalization, dense])

    model, expected = compiled(kit, create(*own(x))), compiled(kit, create(x[::2]), lambda o: o)
    fit(model, *own(x, y))
    fit(expected, x, y)
    assert_in_step(model.weights, expected.weights)


@families("torch", "tf_keras")
def test_frozen_layers_that_rank_0_loads_between_two_fits_are_shared(family):
    kit, (x, y) = kit_of(family), data(8)
    model, loaded = kit.model(), kit.model(3).layers[0]
    model.layers[0].trainable = False
    fit(compiled(kit, model), *own(x, y))
    if dist.rank() == 0:
        model.layers[0].set_weights(loaded.get_weights())
    fit(model, *own(x, y))
    assert_in_step(model.layers[0].weights, loaded.weights)


@families("torch", "tf_keras")
def test_all_resume_at_the_epoch_of_a_backup_on_rank_0(family, tmp_path):
    kit, (x, y) = kit_of(family), data(8)

    def crash(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    def train(*callbacks):
        backup = [kit.keras.callbacks.BackupAndRestore(str(tmp_path))] if dist.rank() == 0 else []
        model = compiled(kit, kit.model())
        fit(model, *own(x, y), epochs=3, callbacks=[*backup, *callbacks])
        return model

    with pytest.raises(InterruptedError):
        train(kit.keras.callbacks.LambdaCallback(on_epoch_begin=crash))
    model, expected = train(), compiled(kit, kit.model(), lambda o: o)
    assert model.history.epoch == [2]
    fit(expected, x, y, epochs=3)
    assert_in_step(model.weights, expected.weights)


@sampled("tf_keras")
def test_a_local_model_may_be_built_by_the_first_step(family):
    kit = kit_of(family)
    head = kit.keras.Sequential([kit.layers.Dense(1)])
    model = kit.keras.Sequential([body := kit.layers.Dense(3), head])
    optimizer = dist.DistributedOptimizer(kit.optimizers.SGD(0.1), local=[head])
    model.compile(optimizer, "mean_squared_error")
    model.fit(np.eye(4), np.full(4, dist.rank()), 2, verbose=0)
    assert_same_on_all_ranks(body.weights)
    first, second = dist.allgather_object(head.get_weights()[1].item())
    assert first != second


@families("torch")
def test_a_layer_that_draws_from_torch_gets_each_ranks_own_noise(family):
    kit, torch, drawn = kit_of(family), importlib.import_module("torch"), []

    def noisy(x):
        drawn.append(torch.randn(()).item())
        return x + drawn[-1]

    kit.keras.utils.set_random_seed(0)
    layers = [kit.keras.Input((2,)), kit.layers.Lambda(noisy, (2,)), kit.layers.Dense(1)]
    fit(compiled(kit, kit.keras.Sequential(layers)), np.eye(2) * dist.rank(), np.ones(2))
    assert len(set(dist.allgather_object(drawn[-1]))) == 2
