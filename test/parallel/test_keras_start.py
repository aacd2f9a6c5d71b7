"""What ranks take from rank 0 when `fit` begins, beyond the weights that they train."""

import pytest

import distopt.keras as dist
from keras_kits import assert_in_step, data, families, kit_of, own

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
