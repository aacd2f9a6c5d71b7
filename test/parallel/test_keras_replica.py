"""Ranks that part get an error before the update, and the whole model is kept alike."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import distopt.keras as dist
from distopt.base.log import logger
from keras_kits import (
    ON_TENSORFLOW,
    Twins,
    arrays,
    assert_close,
    assert_in_step,
    assert_same_on_all_ranks,
    by_rank,
    collectives_in,
    data,
    families,
    kit_of,
    noise,
    own,
    sampled,
)

pytestmark = pytest.mark.ranks(2)

LARGE = [(300, 300), (2,)]  # more than is compared at every update


def parting(pattern):
    """A graph raises its framework's error, with distopt's text."""
    return pytest.raises(Exception, match=f"no longer training one model: {pattern}")


def on_rank_1(variable, change):
    if dist.rank() == 1:
        variable.assign(change(arrays([variable])[0]))


def network(kit, seed=0):
    """A frozen layer, a batch normalization, dropout and a trained layer."""
    frozen, head = kit.layers.Dense(3, "tanh", name="frozen"), kit.layers.Dense(2)
    middle = [kit.layers.BatchNormalization(momentum=0.5), kit.layers.Dropout(0.0, seed=seed)]
    model = kit.keras.Sequential([kit.keras.Input((4,)), frozen, *middle, head])
    kit.seeded(frozen, seed), kit.seeded(head, seed)
    frozen.trainable = False
    return model


def loop(kit, model, optimizer, mode="eager", passes_state=True):
    """The training step of a custom loop."""
    trained = model.trainable_variables
    if kit.family == "jax":
        return jax_loop(kit, model, optimizer, mode, passes_state)

    def step(x, y):
        if kit.family == "torch":
            model.zero_grad()
            ((model(x, training=True) - kit.tensors([y])[0]) ** 2).mean().backward()
            return optimizer.apply([variable.value.grad for variable in trained], trained)
        with kit.tf.GradientTape() as tape:
            loss = kit.tf.reduce_mean((model(x, training=True) - y) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, trained), trained, strict=True))

    return step if mode == "eager" else kit.tf.function(step, jit_compile=mode == "xla")


def jax_loop(kit, model, optimizer, mode, passes_state):
    import jax

    def loss_of(trained, others, x, y):
        outputs, others = model.stateless_call(trained, others, x, training=True)
        return ((outputs - y) ** 2).mean(), others

    def update(trained, state, others, x, y):
        gradients, others = jax.grad(loss_of, has_aux=True)(trained, others, x, y)
        if passes_state:
            return optimizer.stateless_apply(
                state, gradients, trained, non_trainable_variables=others
            )
        return *optimizer.stateless_apply(state, gradients, trained), others

    optimizer.build(model.trainable_variables)
    run = update if mode == "eager" else jax.jit(update)
    groups = (model.trainable_variables, optimizer.variables, model.non_trainable_variables)

    def step(x, y):
        results = jax.block_until_ready(run(*([v.value for v in g] for g in groups), x, y))
        for group, values in zip(groups, results, strict=True):
            for variable, value in zip(group, values, strict=True):
                variable.assign(value)

    return step


@contextlib.contextmanager
def warnings():
    with mock.patch.object(logger, "warning") as warn:
        texts = []
        yield texts
    texts += [call.args[0] for call in warn.call_args_list]


@sampled("torch", "jax", "legacy")
def test_a_difference_is_an_error_at_once_and_training_goes_on_after_a_sync(family):
    kit = kit_of(family)
    for mode in kit.modes("eager", "graph", "xla"):
        twins = Twins(kit, mode=mode)
        for update in range(4):
            twins.update(by_rank(update))
        slot = next(v for v in kit.state(twins.optimizer) if len(v.shape) == 2)
        for variable, pattern in [
            (twins.optimizer.learning_rate, r"the learning rate .* 0\.05\d* on rank 0 and 0\.55"),
            (twins.variables[1], "the weight 'v1.* rank 0 and rank 1 .*0.5.*not applied.*causes"),
            (slot, "the optimizer's .*v0"),
        ]:
            on_rank_1(variable, lambda values: values + 0.5)
            before = arrays(twins.variables)
            with parting(pattern):
                twins.step(noise(9))
            np.testing.assert_equal(arrays(twins.variables), before)
            twins.optimizer.broadcast_replica()
            twins.update(by_rank(5))
            twins.check()


@sampled("torch", "tensorflow")
def test_a_large_model_is_compared_within_64_updates_and_its_rate_at_once(family):
    kit = kit_of(family)
    for mode in kit.modes("graph", "xla"):
        twins = Twins(kit, lambda: kit.optimizers.SGD(0.01), mode, LARGE)
        gradients = kit.tensors(by_rank(0, shapes=LARGE)[dist.rank()])
        for _ in range(3):
            twins.step(gradients)
        on_rank_1(twins.variables[0], lambda values: values + np.eye(300, dtype="f"))
        with parting("the weight 'v0"):
            for _ in range(64):
                twins.step(gradients)
        twins.optimizer.broadcast_replica()
        twins.step(gradients)
        on_rank_1(twins.optimizer.learning_rate, lambda rate: rate * 2)
        with parting("the learning rate"):
            twins.step(gradients)


@sampled("torch", "tf_keras")
def test_plain_hyperparameters_and_schedules_are_compared_at_the_first_update(family):
    kit, rank = kit_of(family), dist.rank()
    decay = kit.keras.optimizers.schedules.ExponentialDecay(0.1, 10 + rank, 0.5)
    for options, pattern in [
        ({"beta_1": 0.9 - rank / 10}, r"the hyper-parameter \(beta_1\)"),
        ({"learning_rate": decay}, r".*decay_steps.* 10 on rank 0 and 11 on rank 1"),
    ][family == "legacy" :]:  # whose numbers are variables, which the first update broadcasts
        twins = Twins(kit, lambda options=options: kit.adam(**options), "graph")
        with parting(pattern):
            twins.step(noise(0))


@sampled("torch", "jax", "legacy")
def test_a_difference_of_rounding_size_is_repaired(family):
    kit = kit_of(family)
    for mode in kit.modes("eager", "graph", "xla"):
        twins = Twins(kit, mode=mode, accumulate=2)
        twins.update(by_rank(0), by_rank(1))
        on_rank_1(twins.variables[0], lambda values: np.nextafter(values, np.float32(9)))
        twins.update(by_rank(2), by_rank(3))
        twins.check()


@sampled("legacy")
def test_an_error_leaves_no_window_behind(family):
    kit = kit_of(family)
    for mode in kit.modes("graph", "xla"):
        twins = Twins(kit, mode=mode, accumulate=2)
        twins.update(by_rank(0), by_rank(1))
        on_rank_1(twins.variables[0], lambda values: values + 1)
        twins.step(noise(7))
        with parting("the weight"):
            twins.step(noise(8))
        twins.optimizer.broadcast_replica()
        twins.update(by_rank(2), by_rank(3))
        twins.check()


@families("torch", "tf_keras")
def test_the_check_rides_with_the_gradients_and_statistics_do_too(family):
    kit, batch = kit_of(family), own(*data(8))
    model = network(kit)
    step = loop(kit, model, dist.DistributedOptimizer(kit.adam(), model))
    step(*batch)
    with collectives_in(kit) as names:
        step(*batch)
    assert names == ["gradients"]


@families("torch", "tensorflow")
def test_a_script_may_broadcast_after_its_first_update_and_no_later(family):
    kit = kit_of(family)
    for broadcasts in True, False:
        variables = kit.variables(dist.rank())
        optimizer = dist.DistributedOptimizer(kit.adam(), broadcast=False)
        step = kit.stepper(optimizer, variables, "graph")
        step(noise(dist.rank()))
        if broadcasts:
            dist.broadcast_variables([*variables, *kit.state(optimizer)], 0)
        with contextlib.nullcontext() if broadcasts else parting("the weight"):
            step(noise(dist.rank()))


@sampled("torch", "jax")
def test_an_attached_model_is_the_replica(family):
    kit, (x, y) = kit_of(family), data(8)
    for mode in kit.modes("graph", "xla"):
        model, root = network(kit, dist.rank()), network(kit)
        step = loop(kit, model, dist.DistributedOptimizer(kit.adam(), attach=[model]), mode)
        step(*own(x, y))
        assert_in_step(model.layers[0].weights, root.layers[0].weights, 0)
        before = arrays([model.layers[1].moving_mean])[0]
        step(*own(x, y))
        assert_same_on_all_ranks(model.weights)
        kernel, bias = arrays(root.layers[0].weights)
        expected = (before + np.tanh(x @ kernel + bias).mean(0)) / 2
        np.testing.assert_allclose(arrays([model.layers[1].moving_mean])[0], expected, atol=1e-6)
        on_rank_1(model.layers[0].bias, lambda values: values + 1)
        with parting("the weight '.*frozen/bias"):
            step(*own(x, y))


@sampled("torch", "legacy")
def test_a_model_that_is_not_given_is_right_or_refused(family):
    kit, batch = kit_of(family), own(*data(8))
    [mode] = kit.modes("graph")
    for seed in dist.rank(), 0:
        model = network(kit, seed)
        optimizer = dist.DistributedOptimizer(kit.adam())
        if dist.rank() == 0:
            network(kit)(batch[0])  # one rank may run another model alone
        step = loop(kit, model, optimizer, mode, passes_state=False)
        differs = max(dist.allgather_object(seed)) > 0
        with parting("the weight '.*frozen/") if differs else contextlib.nullcontext():
            for _ in range(3):
                step(*batch)
    assert_same_on_all_ranks(model.trainable_weights if family == "jax" else model.weights)


@sampled("torch", of=("torch", "tf_keras"))
def test_a_second_optimizer_must_be_distributed_too(family):
    kit, (x, y) = kit_of(family), own(*data(8))
    for wrap in dist.DistributedOptimizer, None:
        first, second = kit.model(), kit.model(dist.rank() if wrap else 0)
        optimizers = dist.DistributedOptimizer(kit.adam()), (wrap or (lambda o: o))(kit.adam())
        both = mock.Mock(side_effect=lambda x, training: first(x) + second(x))  # noqa: B023
        both.trainable_variables, both.zero_grad = first.trainable_variables, mock.Mock()
        steps = loop(kit, both, optimizers[0]), loop(kit, second, optimizers[1])
        with contextlib.nullcontext() if wrap else parting(".*not distributed"):
            for which in 0, 0, 0, 1, 0, 1, 0:
                steps[which](x, y)


@sampled("torch", of=("torch", "tensorflow", "legacy"))
def test_what_is_local_may_differ(family):
    kit, batch, rank = kit_of(family), own(*data(8)), dist.rank()
    for choose in (
        lambda model: [model.layers[0], model.layers[-1].bias, "moving_mean"],
        lambda model: ["frozen", f"{model.layers[-1].name}/bias", model.layers[1].moving_mean],
    ):
        model, start = network(kit, rank), network(kit, rank)
        optimizer = dist.DistributedOptimizer(kit.adam(), model, local=choose(model))
        step = loop(kit, model, optimizer)
        for _ in range(3):
            step(*batch)
        assert_close(model.layers[0].weights, start.layers[0].weights, 0)
        assert_same_on_all_ranks([model.layers[-1].kernel, model.layers[1].moving_variance])
        for variable in model.layers[-1].bias, model.layers[1].moving_mean:
            first, second = dist.allgather_object(arrays([variable])[0])
            assert (first != second).any()
    with pytest.raises(ValueError, match="local= has 'frozn'"):
        loop(kit, start, dist.DistributedOptimizer(kit.adam(), start, local="frozn"))(*batch)
    for argument in "attach", "local":
        with pytest.raises(TypeError, match=f"{argument} must list .* not int"):
            dist.DistributedOptimizer(kit.adam(), **{argument: [1]})


@families("torch", "tf_keras")
def test_join_catches_up_the_model_and_the_hyperparameters(family):
    kit, batch = kit_of(family), own(*data(8))
    for is_attached in True, False:
        model, counter = network(kit), kit.variable(0.0, "float32", "counter")
        optimizer = dist.DistributedOptimizer(kit.adam(), attach=model if is_attached else None)
        optimizer.attach(counter)
        step = loop(kit, model, optimizer)
        for number in range(1 + 2 * dist.rank()):
            step(*batch)
            counter.assign(number)
            optimizer.epsilon *= 2
        dist.join()
        assert_same_on_all_ranks([*model.weights, counter])
        assert optimizer.epsilon == 0.08
        step(*batch)


@sampled("torch", "jax")
def test_fit_checks_the_whole_model_and_goes_on_when_called_again(family):
    kit, (x, y) = kit_of(family), own(*data(16))
    model, seen = network(kit, dist.rank()), []
    model.compile(dist.DistributedOptimizer(kit.adam()), "mse", metrics=["mae"])

    class Meddler(kit.keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            if batch == 1:
                assert_same_on_all_ranks(self.model.weights)
                on_rank_1(self.model.layers[0].kernel, lambda values: values + 1)
                seen.extend(arrays(self.model.trainable_weights))

    with parting("the weight '.*frozen/kernel"):
        model.fit(x, y, 2, verbose=0, callbacks=[Meddler()])
    np.testing.assert_equal(arrays(model.trainable_weights), seen)
    model.fit(x, y, 2, verbose=0)
    assert_same_on_all_ranks(model.weights)
    assert kit.iterations(model.optimizer) == 6


@sampled("torch")
def test_recurrent_states_seeds_and_metrics_may_differ(family):
    kit, rank = kit_of(family), dist.rank()

    class Noisy(kit.layers.Layer):
        def __init__(self):
            super().__init__()
            self.dropout = kit.layers.Dropout(0.5, seed=rank + 1)
            self.mean = kit.keras.metrics.Mean()

        def call(self, inputs, training=False):
            if family != "jax":
                self.mean.update_state(inputs)
            return self.dropout(inputs, training=training)

    recurrent = kit.layers.SimpleRNN(2, stateful=True, unroll=True)
    model = kit.keras.Sequential([kit.keras.Input((2, 2), batch_size=2), Noisy(), recurrent])
    model.compile(dist.DistributedOptimizer(kit.optimizers.SGD()), "mse")
    x, y = own(*data(12))
    model.fit(x.reshape(-1, 2, 2), y, 2, shuffle=False, verbose=0)
    assert_same_on_all_ranks(model.trainable_weights)


@sampled("torch", "jax")
def test_ranks_that_train_on_the_same_data_get_one_warning(family):
    kit = kit_of(family)
    for gradients_of, count in [
        (lambda update: by_rank(update)[dist.rank()], 0),
        (lambda update: [np.zeros_like(each) for each in noise(update)], 0),
        (noise, 1),
    ]:
        twins = Twins(kit, lambda: kit.optimizers.SGD(), "graph")
        with warnings() as texts:
            for update in range(4):
                twins.step(gradients_of(update))
        assert sum("the same data" in text for text in texts) == count * (dist.rank() == 0)


@sampled("jax", "tf_keras", of=("tensorflow", "jax", "tf_keras"))
def test_an_attached_model_draws_noise_of_its_own(family):
    kit = kit_of(family)
    dropout = kit.layers.Dropout(0.5, seed=1)
    dist.DistributedOptimizer(kit.adam(), attach=dropout)
    first, second = dist.allgather_object(np.array(dropout(np.ones(64, "f"), training=True)))
    assert (first != second).any()


@sampled("torch", of=("torch", *ON_TENSORFLOW))  # JAX's stepper passes no statistics
def test_statistics_count_by_weight_and_never_a_ranks_nan(family):
    kit, rank = kit_of(family), dist.rank()
    for options in {}, {"op": dist.Sum}, {"compression": dist.Compression.fp16}:
        layer = kit.layers.BatchNormalization()
        layer.build((None, 2))
        optimizer = dist.DistributedOptimizer(kit.adam(), layer, broadcast=False, **options)
        layer.moving_mean.assign(np.float32([[1.0001, 2], [5.0001, np.nan]][rank]))
        weight = {} if "op" in options else {"weight": 1 + 2 * rank}
        step = kit.stepper(optimizer, layer.trainable_variables, "graph")
        step(noise(rank, shapes=[(2,), (2,)]), **weight)
        expected = [4.0001 if weight else 3.0001, 2]
        np.testing.assert_allclose(arrays([layer.moving_mean])[0], expected, rtol=1e-6)


@families("torch")
def test_a_sync_covers_plain_hyperparameters_and_keeps_what_is_local(family):
    kit, rank = kit_of(family), dist.rank()
    variables = kit.variables(rank)
    optimizer = dist.DistributedOptimizer(kit.adam(beta_1=0.5 + rank / 10), local=variables[1])
    step = kit.stepper(optimizer, variables)
    with parting(".*beta_1.*broadcast_replica"):
        step(noise(rank))
    optimizer.broadcast_replica(1)
    assert optimizer.beta_1 == 0.6
    assert_close([variables[1]], [kit.variables(rank)[1]], 0)
    step(noise(rank))
    assert_same_on_all_ranks(variables[::2])


@families("jax")
def test_train_on_batch_raises_and_keeps_the_state_that_the_step_had_consumed(family):
    kit, batch = kit_of(family), own(*data(8))
    model = kit.model()
    optimizer = dist.DistributedOptimizer(kit.LossScaleOptimizer(kit.optimizers.SGD(0.1), 4.0))
    model.compile(optimizer, "mse")
    model.train_on_batch(*batch)
    on_rank_1(model.weights[1], lambda values: values + 1)
    before = arrays(model.weights)
    with parting("the weight"):
        model.train_on_batch(*batch)
    np.testing.assert_equal(arrays(model.weights), before)
    optimizer.broadcast_replica()
    model.train_on_batch(*batch)
    assert_same_on_all_ranks(model.weights)
    assert kit.iterations(optimizer) == 2
