"""Ranks that part get an error from the tape, before a plain optimizer makes the update."""

import contextlib

import numpy as np
import pytest

import distopt
from keras_kits import arrays, assert_same_on_all_ranks, data, kit_of, own
from tensorflow_modes import ENV, modes, runner
from test_keras_replica import network, on_rank_1, parting, warnings

pytestmark = pytest.mark.ranks(2, env=ENV)


def loop(model, optimizer, mode="eager", **options):
    import tensorflow as tf

    import distopt.tensorflow as dist

    @runner(mode)
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        trained = model.trainable_variables
        gradients = dist.DistributedGradientTape(tape, **options).gradient(loss, trained)
        optimizer.apply_gradients(zip(gradients, trained, strict=True))

    return step


@modes("eager", "graph", "xla")
def test_a_difference_is_an_error_or_repaired(mode):
    import distopt.tensorflow as dist

    kit, batch = kit_of("tensorflow"), own(*data(8))
    model, optimizer = network(kit), kit.adam()
    step = loop(model, optimizer, mode, attach=[model, optimizer])
    for _ in range(4):
        step(*batch)
    for variable, pattern in [
        (optimizer.learning_rate, "the learning rate"),
        (model.layers[-1].kernel, "the weight '.*dense.*/kernel"),
        (model.layers[0].bias, "the weight '.*frozen/bias"),
        (optimizer.variables[-1], "the variable '.*velocity"),
    ]:
        on_rank_1(variable, lambda values: values + 0.5)
        before = arrays(model.trainable_weights)
        with parting(pattern):
            step(*batch)
        np.testing.assert_equal(arrays(model.trainable_weights), before)
        dist.broadcast_variables(model.weights + optimizer.variables, 0)
        step(*batch)
    on_rank_1(model.layers[-1].kernel, lambda values: np.nextafter(values, np.float32(9)))
    step(*batch)
    assert_same_on_all_ranks(model.weights)


@pytest.mark.parametrize("chosen", ["weights", "trainable_weights"])
@pytest.mark.parametrize(("family", "mode"), [("tf_keras", "graph"), ("tensorflow", "eager")])
def test_a_script_that_names_no_model_must_broadcast_it_after_the_first_step(family, mode, chosen):
    kit, batch = kit_of(family), own(*data(8))
    import distopt.tensorflow as dist

    dist.init()
    model, optimizer = network(kit, dist.rank()), kit.adam()
    step = loop(model, optimizer, mode)
    step(*batch)
    dist.broadcast_variables([*getattr(model, chosen), *kit.state(optimizer)], 0)
    with contextlib.nullcontext() if chosen == "weights" else parting("the weight '.*frozen"):
        step(*batch)
        assert_same_on_all_ranks(model.weights)


def test_a_plain_optimizer_that_differs_shows_in_the_weights():
    kit, batch = kit_of("tensorflow"), own(*data(8))
    step = loop(kit.model(), kit.optimizers.SGD(0.1 + distopt.rank()))
    step(*batch)
    with parting("the weight .* plain optimizer"):
        step(*batch)


@modes("eager", "graph")
def test_what_the_tape_keeps_local_may_differ_also_for_the_optimizer(mode):
    import distopt.tensorflow as dist

    kit, batch = kit_of("tensorflow"), own(*data(8))
    for optimizer in kit.adam(), dist.DistributedOptimizer(kit.adam(), broadcast=False):
        model = kit.model()
        local = [model.layers[0], f"{model.layers[1].name}/bias"]
        step = loop(model, optimizer, mode, attach=[model, optimizer], local=local)
        for _ in range(3):
            step(*batch)
        assert_same_on_all_ranks([model.layers[1].kernel])
        first, second = dist.allgather_object(arrays([model.layers[1].bias])[0])
        assert (first != second).any()


def test_join_catches_up_what_is_attached():
    import distopt.tensorflow as dist

    kit, batch = kit_of("tf_keras"), own(*data(8))
    model, optimizer = network(kit), kit.adam()
    step = loop(model, optimizer, attach=[model, optimizer])
    for _ in range(1 + 2 * dist.rank()):
        step(*batch)
        optimizer.learning_rate = optimizer.learning_rate / 2
    dist.join()
    assert_same_on_all_ranks([*model.weights, *kit.state(optimizer), optimizer.learning_rate])
    step(*batch)


def test_ranks_that_train_on_the_same_data_get_one_warning():
    kit = kit_of("tensorflow")
    for batch, count in (own(*data(8)), 0), (data(8), 1), (data(8), 0):
        step = loop(kit.model(), kit.optimizers.SGD(), "graph")
        with warnings() as texts:
            for _ in range(3):
                step(*batch)
        assert sum("the same data" in text for text in texts) == count * (distopt.rank() == 0)


def test_a_graph_orders_the_check_without_naming_variables_of_another_device():
    from unittest import mock

    from distopt.tensorflow import native

    kit, batch = kit_of("tensorflow"), own(*data(8))
    step = loop(model := kit.model(), kit.optimizers.SGD(), "graph")
    with mock.patch.object(native, "_has_gpus", lambda: True):
        step(*batch)
    on_rank_1(model.weights[0], lambda values: values + 1)
    with parting("the weight"):
        step(*batch)


def test_each_model_of_a_job_is_observed_and_keeps_its_own_dropout_in_a_broadcast():
    import distopt.tensorflow as dist

    kit, batch = kit_of("tensorflow"), own(*data(8))
    dist.init()
    for mode in "eager", "graph":
        dropout = kit.layers.Dropout(0.5, seed=1)
        model = kit.keras.Sequential([kit.keras.Input((4,)), dropout, network(kit)])
        step = loop(model, kit.optimizers.SGD(), mode)
        step(*batch)
        dist.broadcast_variables(model.variables, 0)
        step(*batch)
        assert_same_on_all_ranks(model.weights)
        first, second = dist.allgather_object(np.array(dropout(np.ones(64, "f"), training=True)))
        assert (first != second).any()
