"""`fit` where ranks have different numbers of batches, with no callback for it."""

import numpy as np
import pytest

import distopt.keras as dist
from keras_kits import (
    ON_TENSORFLOW,
    assert_in_step,
    assert_same_on_all_ranks,
    data,
    kit_of,
    sampled,
)
from keras_libraries import keras_and_layers
from keras_scripts import assert_same_logs, compiled, fit, plain

pytestmark = pytest.mark.ranks(3)


@sampled("jax", "tensorflow")
def test_the_last_batch_may_be_one_ranks_alone(family):
    kit, whole, held_out = kit_of(family), data(13), data(7, 1)
    model, expected = compiled(kit), plain(kit)
    how = {"epochs": 3, "validation_freq": 2}
    ours = fit(model, *dist.split(whole), batch_size=2, validation_data=dist.split(held_out), **how)
    assert_same_logs(ours, fit(expected, *whole, batch_size=6, validation_data=held_out, **how))
    assert_in_step(model.weights, expected.weights, 1e-5)
    assert_in_step(kit.state(model.optimizer)[:6], kit.state(expected.optimizer)[:6], 1e-5)


@sampled("torch")
def test_windows_close_where_one_process_would_close_them(family):
    """Each epoch has a pass of three samples, one of two and one of one."""
    kit, whole = kit_of(family), data(6)
    rows = [[0], [1, 3, 5], [2, 4]][dist.rank()]
    stop = kit.keras.callbacks.TerminateOnNaN()
    for passes, sizes in (2, [5, 4, 3, 5, 4, 3]), (4, [9, 8, 7]):
        model, expected = compiled(kit, accumulate=passes), plain(kit)
        fit(model, *(part[rows] for part in whole), batch_size=1, epochs=4, callbacks=[stop])
        for batch in np.split(np.arange(24) % 6, np.cumsum(sizes)[:-1]):
            expected.train_on_batch(*(part[batch] for part in whole))
        assert_in_step(model.weights, expected.weights, 1e-5)


@sampled("torch", of=["torch", "tensorflow", "jax"])
def test_the_other_kinds_of_window_stay_in_step(family):
    kit, share = kit_of(family), data(2 + dist.rank(), dist.rank())
    for options, settings in (
        ({"gradient_accumulation_steps": 3}, {}),
        (
            {},
            {"backward_passes_per_step": 3},
        ),
    ):
        model = compiled(kit, optimizer=kit.adam(**options), **settings)
        fit(model, *share, batch_size=1, epochs=3)
        assert_same_on_all_ranks(model.weights)
        assert kit.iterations(model.optimizer) == (4 if options else 12)


@sampled("torch")
def test_generators_of_unknown_length_in_a_process_set(family):
    kit, (x, y), rank = kit_of(family), data(6), dist.rank()
    pair = dist.add_process_set([1, 2])
    if rank > 0:
        model, expected = compiled(kit, process_set=pair), plain(kit, kit.model(1))
        batches = dist.split(((x[i : i + 2], y[i : i + 2]) for i in (0, 2, 4)), process_set=pair)
        ours = fit(model, batches)
        np.testing.assert_allclose(ours["loss"], fit(expected, x, y, batch_size=4)["loss"], 1e-5)
        np.testing.assert_allclose(model.get_weights()[0], expected.get_weights()[0], atol=1e-5)


@sampled("torch")
def test_layers_that_communicate_within_a_smaller_set(family):
    kit, share = kit_of(family), data(2 + 2 * dist.rank(), dist.rank())
    pair = dist.add_process_set([0, 1])
    norm = keras_and_layers(kit.keras.__name__)[1].SyncBatchNormalization(process_set=pair)
    layers = [kit.keras.Input((4,)), kit.layers.Dense(3), norm, kit.layers.Dense(2)]
    model = compiled(kit, kit.keras.Sequential(layers))
    fit(model, *share, batch_size=2, epochs=2)
    assert_same_on_all_ranks(model.weights)
    assert kit.iterations(model.optimizer) == 6

    compiled(kit, model, accumulate=2)
    if dist.rank() < 2:
        compiled(kit, model, accumulate=2, process_set=pair)
        with pytest.raises(dist.DistoptError, match="Give all the same steps_per_epoch"):
            fit(model, *share, batch_size=2)


@sampled("torch")
def test_a_rank_that_stops_within_an_epoch_ends_fit_for_all(family):
    kit, model = kit_of(family), compiled(kit_of(family))

    def stop(batch, logs):
        model.stop_training = dist.rank() == 1

    callbacks = [kit.keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
    history = fit(model, *dist.split(data(9)), batch_size=1, epochs=3, callbacks=callbacks)
    assert len(history["loss"]) == 1
    assert_same_on_all_ranks(model.weights)


@sampled("torch")
def test_without_broadcast_ranks_may_fit_for_different_epochs_and_join(family):
    kit = kit_of(family)
    model = compiled(kit, kit.model(), broadcast=False)
    fit(model, *dist.split(data(6)), epochs=1 + dist.rank())
    assert dist.join() == 2
    assert_same_on_all_ranks(model.weights)
    assert kit.iterations(model.optimizer) == 3


@sampled("torch")
def test_a_layers_window_stays_in_step_with_the_optimizers(family):
    kit, share = kit_of(family), data(2 + 2 * dist.rank(), dist.rank())
    norm = keras_and_layers(kit.keras.__name__)[1].AccumBatchNormalization(2)
    layers = [kit.keras.Input((4,)), norm, kit.layers.Dense(2)]
    fit(compiled(kit, kit.keras.Sequential(layers), accumulate=2), *share, batch_size=2)
    assert norm.window_passes.numpy() == 1
    assert_same_on_all_ranks([norm.moving_mean, norm.moving_variance])


@sampled("tf_keras", of=ON_TENSORFLOW)
def test_a_rank_that_runs_out_catches_up_on_an_average_of_the_weights(family):
    kit = kit_of(family)

    class Averaging(kit.keras.Model):
        def __init__(self):
            super().__init__()
            self.network, self.average = kit.model(), kit.model()

        def call(self, x):
            return self.network(x)

        def train_step(self, batch):
            with kit.tf.GradientTape() as tape:
                loss = kit.tf.reduce_mean((self(batch[0]) - batch[1]) ** 2)
            weights = self.network.weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            for mean, weight in zip(self.average.weights, weights, strict=True):
                mean.assign((mean + weight) / 2)
            return {"loss": loss}

    model = compiled(kit, Averaging())
    fit(model, *dist.split(data(4)), batch_size=1, epochs=2)
    assert_same_on_all_ranks(model.weights)


@sampled("torch")
def test_a_short_last_execution_beside_a_callback_that_may_stop(family):
    kit = kit_of(family)
    model = compiled(kit, compile={"steps_per_execution": 4})
    stop = kit.keras.callbacks.TerminateOnNaN()
    fit(model, *dist.split(data(16)), batch_size=1, callbacks=[stop])
    assert kit.iterations(model.optimizer) == 6
