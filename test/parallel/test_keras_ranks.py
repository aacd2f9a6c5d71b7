"""Keras's optimizers over some of the ranks: process sets and `join`; and with Adasum."""

from unittest import mock

import numpy as np
import pytest

import distopt.keras as dist
from distopt.base.log import logger
from keras_kits import (
    Twins,
    arrays,
    assert_close,
    assert_in_step,
    assert_same_on_all_ranks,
    by_rank,
    data,
    families,
    kit_of,
    mean,
    noise,
    own,
    times,
)
from keras_libraries import keras_and_layers
from keras_references import adasum

pytestmark = pytest.mark.ranks(3)


def normalized_model(kit, seed, layer):
    layers = [kit.keras.Input((4,)), kit.layers.Dense(3, "tanh"), layer, kit.layers.Dense(2)]
    model = kit.keras.Sequential(layers)
    kit.seeded(layers[1], seed), kit.seeded(layers[3], seed)
    return model


def layers_of(kit):
    return keras_and_layers(kit.keras.__name__)[1]


@families("torch", "jax", "legacy")
def test_a_set_fits_together_while_an_outsider_fits_alone(family, tmp_path):
    kit, (x, y), rank = kit_of(family), data(11), dist.rank()
    pair = dist.add_process_set([1, 2])
    model = normalized_model(kit, rank, layers_of(kit).SyncBatchNormalization(process_set=pair))
    optimizer = dist.DistributedOptimizer(kit.adam(), process_set=pair, clip=dist.ClipNorm(0.2))
    model.compile(optimizer, "mse")
    callbacks = [
        dist.callbacks.BroadcastGlobalVariablesCallback(2, process_set=pair),
        dist.callbacks.MetricAverageCallback(process_set=pair),
    ]
    share = [slice(None), slice(4), slice(4, None)][rank]
    history = model.fit(x[share], y[share], epochs=2, verbose=0, callbacks=callbacks)

    expected = normalized_model(kit, 2 if rank else 0, kit.layers.BatchNormalization())
    expected.compile(kit.adam(global_clipnorm=0.2), "mse")
    losses = expected.fit(x, y, epochs=2, verbose=0).history["loss"]
    assert_close(model.weights, expected.weights, 1e-5)
    np.testing.assert_allclose(history.history["loss"], losses, rtol=1e-5)

    model.save(path := tmp_path / f"{rank}.keras")
    loaded = dist.load_model(path)
    assert loaded.optimizer._distopt.settings.process_set is pair
    assert loaded.layers[1].get_config()["process_set"] == "1,2"


@families()
def test_updates_average_over_the_active_ranks_and_all_end_alike(family):
    kit = kit_of(family)
    twins = Twins(kit, mode="graph")
    batches = [1, 3, 2]
    for update in range(3):
        if update < batches[dist.rank()]:
            twins.step(by_rank(update)[dist.rank()])
        twins.plain_step(
            mean([g for g, n in zip(by_rank(update), batches, strict=True) if update < n])
        )
    assert dist.join() == 1
    twins.check()
    twins.update(by_rank(3))
    twins.check()


@families("torch")
def test_join_with_windows_sums_compression_and_an_idle_rank(family):
    kit, rank = kit_of(family), dist.rank()
    passes = [[], [noise(0)], [noise(i) for i in (1, 2, 3)]]
    first, second = [noise(0), noise(1), noise(2)], noise(3)
    for settings, updates, tolerance in [
        ({"accumulate": 2}, [mean(first), second], 2e-6),
        ({"accumulate": 2, "op": dist.Sum}, [times(mean(first), 2), second], 2e-6),
        ({"accumulate": 2, "compression": dist.Compression.fp16}, [mean(first), second], 1e-3),
        ({"backward_passes_per_step": 2}, [times(mean(first), 3 / 2), second], 2e-6),
    ]:
        twins = Twins(kit, lambda: kit.optimizers.SGD(0.1, 0.9), broadcast=False, **settings)
        twins.optimizer.build(twins.variables)
        for gradients in passes[rank]:
            twins.step(gradients)
        assert dist.join() == 2
        for gradients in updates:
            twins.plain_step(gradients)
        assert_in_step(twins.variables, twins.expected, tolerance)
        assert_same_on_all_ranks(twins.optimizer.variables)


@families("torch", "jax", "tf_keras")
def test_fit_on_unequal_numbers_of_batches_joins_after_each_epoch(family):
    kit, (x, y), rank = kit_of(family), data(21), dist.rank()
    model = normalized_model(kit, rank, layers_of(kit).SyncBatchNormalization())
    model.compile(dist.DistributedOptimizer(kit.adam()), "mse")
    # All share two batches of nine samples, and rank 1 alone has the third.
    rows = [*range(rank, 18, 3), *(range(18, 21) if rank == 1 else ())]
    warmup = dist.callbacks.LearningRateWarmupCallback(0.05, warmup_epochs=2)
    callbacks = [warmup, dist.callbacks.MetricAverageCallback(), dist.callbacks.JoinCallback()]
    how = {"epochs": 3, "validation_freq": 2, "shuffle": False, "verbose": 0}
    ours = model.fit(x[rows], y[rows], 3, validation_data=own(x, y), callbacks=callbacks, **how)
    expected = normalized_model(kit, 0, kit.layers.BatchNormalization())
    expected.compile(kit.adam(), "mse")
    theirs = expected.fit(x, y, 9, validation_data=(x, y), callbacks=[warmup], **how)
    assert_in_step(model.weights, expected.weights, 1e-5)
    for key in "loss", "val_loss":
        np.testing.assert_allclose(ours.history[key], theirs.history[key], rtol=1e-4)


@families("torch")
def test_join_flushes_optimizers_in_the_order_of_their_steps(family):
    kit, rank = kit_of(family), dist.rank()
    second, first = (Twins(kit, accumulate=2, broadcast=False) for _ in range(2))
    counts = [1, 2, 2]
    for number in range(counts[rank]):
        first.step(noise(1, rank, number))
        second.step(noise(2, rank, number))
    dist.join()
    for seed, twins in (1, first), (2, second):
        twins.plain_step(mean([noise(seed, r, n) for r in range(3) for n in range(counts[r])]))
        twins.check()


@families("tensorflow")
def test_a_rank_that_joined_before_its_first_step_trains_on(family):
    dropped, twins = (Twins(kit_of(family), broadcast=False) for _ in range(2))
    for each in dropped, twins:
        each.optimizer.build(each.variables)
    del dropped
    if dist.rank() > 0:
        twins.step(by_rank(0)[dist.rank()])
    twins.plain_step(mean(by_rank(0)[1:]))
    dist.join()
    twins.update(by_rank(1))
    twins.check()


@families("torch")
def test_a_rank_that_had_not_built_its_optimizer_catches_up_in_later_joins(family):
    kit, rank = kit_of(family), dist.rank()
    twins = Twins(kit, lambda: kit.optimizers.SGD(0.1), broadcast=False)
    for update in range(2):
        if rank > 0:
            twins.step(by_rank(update)[rank])
        twins.plain_step(mean(by_rank(update)[1:]))
        with mock.patch.object(logger, "warning") as warn:
            last = dist.join()
        assert warn.called == (rank == 0)
        dist.broadcast_variables(twins.variables, last)
    twins.update(by_rank(2))
    if rank == 2:
        twins.step(noise(3))
    twins.plain_step(noise(3))
    dist.join()
    twins.check()


@families("torch")
def test_local_layers_are_safe_from_a_models_other_optimizer(family):
    kit, batch, rank = kit_of(family), own(*data(6)), dist.rank()
    model = kit.model(rank)
    frozen, expected = model.layers[0], kit.model(rank).layers[0]
    frozen.trainable = False
    model.compile(dist.DistributedOptimizer(kit.adam()), "mse")
    model.other = dist.PartialDistributedOptimizer(kit.adam(), local_layers=frozen, broadcast=False)
    model.fit(*batch, verbose=0, callbacks=[dist.callbacks.JoinCallback()])
    assert_close(frozen.weights, expected.weights, 0)
    assert_same_on_all_ranks(model.trainable_weights)


@families("tensorflow")
def test_a_tape_and_an_optimizer_reduce_once_while_a_rank_has_joined(family):
    from distopt.tensorflow import DistributedGradientTape

    kit, rank = kit_of(family), dist.rank()
    for op, expected in (dist.Average, [-1.5, -rank / 2]), (dist.Sum, [-3, -rank]):
        shared, local = variables = [kit.keras.Variable(0.0) for _ in range(2)]
        optimizer = dist.DistributedOptimizer(kit.optimizers.SGD(1.0), op=op, broadcast=False)
        optimizer.register_local_var(local)
        optimizer.build(variables)
        if rank > 0:
            scales = {"op": op, "scale_local_gradients": op is dist.Average}
            with DistributedGradientTape(kit.tf.GradientTape(), **scales) as tape:
                tape.register_local_source(local)
                loss = rank * (shared + local)
            optimizer.apply(tape.gradient(loss, variables), variables)
        dist.join()
        assert arrays(variables) == expected


@families()
def test_adasum_combines_the_updates_that_each_rank_would_make(family):
    kit, rank = kit_of(family), dist.rank()
    twins = Twins(kit, mode="graph", op=dist.Adasum, accumulate=2, loss_scale=dist.LossScale(4.0))
    replicas = [kit.variables() for _ in range(3)]
    steps = [kit.stepper(kit.adam(), variables) for variables in replicas]
    weights = arrays(twins.variables)
    for update in range(3):
        passes = [by_rank(update, 0), by_rank(update, 1)]
        if overflows := update == 1:
            passes[0][2][1][0] = np.inf
        for gradients in passes:
            twins.step(gradients[rank])
        if not overflows:
            for other, step in enumerate(steps):
                step(mean([gradients[other] for gradients in passes]))
            columns = zip(weights, *map(arrays, replicas), strict=True)
            weights = [np.float32(w + adasum([v - w for v in new])) for w, *new in columns]
            for variables in replicas:
                for variable, value in zip(variables, weights, strict=True):
                    variable.assign(value)
        assert_in_step(twins.variables, replicas[0], 1e-5)
    if family != "legacy":
        with pytest.raises(ValueError, match="Remove use_ema"):
            dist.DistributedOptimizer(kit.adam(use_ema=True), op=dist.Adasum)


@families("torch", "tf_keras")
def test_synchronized_layers_weigh_uneven_batches_under_accumulation(family):
    kit, (x, y), rank = kit_of(family), data(9), dist.rank()
    model = normalized_model(kit, 0, layers_of(kit).SyncBatchNormalization())
    model.compile(dist.DistributedOptimizer(kit.optimizers.SGD(0.5), accumulate=2), "mse")
    expected = normalized_model(kit, 0, kit.layers.BatchNormalization())
    expected.compile(dist.DistributedOptimizer(kit.optimizers.SGD(0.5), accumulate=2), "mse")
    for cuts in [0, 1, 3, 9], [0, 2, 3, 5]:
        model.train_on_batch(*(whole[cuts[rank] : cuts[rank + 1]] for whole in (x, y)))
        expected.train_on_batch(x[: cuts[-1]], y[: cuts[-1]])
    assert_in_step(model.weights, expected.weights, 1e-5)


@families("torch", "jax", "tf_keras")
def test_a_nan_on_one_rank_stops_all_in_that_batch(family):
    kit, (x, y) = kit_of(family), data(8)
    if dist.rank() == 1:
        y[2] = np.nan
    model = kit.model()
    model.compile(dist.DistributedOptimizer(kit.adam()), "mse")
    stop = kit.keras.callbacks.TerminateOnNaN()
    model.fit(x, y, 2, epochs=2, shuffle=False, verbose=0, callbacks=[stop])
    assert kit.iterations(model.optimizer) == 2


@families("torch", "tf_keras")
def test_broadcasting_a_normalization_changes_what_it_computes(family):
    kit, (x, _), rank = kit_of(family), data(8), dist.rank()
    broadcasts = [dist.broadcast_variables]
    if family == "tf_keras":
        from distopt.tensorflow import broadcast_variables

        broadcasts.append(broadcast_variables)
    for broadcast in broadcasts:
        layer = kit.layers.Normalization()
        layer.adapt(x * (rank + 1) + rank)
        model = kit.keras.Sequential([kit.keras.Input((4,)), layer])
        model.predict_on_batch(x)
        with pytest.raises(dist.MismatchError, match="Pass the model itself"):
            broadcast(model.weights, 0)
        broadcast(model, 0)
        broadcast(model.weights, 0)
        np.testing.assert_allclose(model.predict_on_batch(x), (x - x.mean(0)) / x.std(0), atol=1e-5)


@families("torch")
def test_slots_in_dicts_stay_with_their_local_variables(family):
    kit, rank = kit_of(family), dist.rank()

    class Summing(kit.optimizers.Optimizer):
        def build(self, variables):
            super().build(variables)
            self.sums = {v.path: {"all": self.add_variable_from_reference(v)} for v in variables}

        def update_step(self, gradient, variable, learning_rate):
            self.assign_add(self.sums[variable.path]["all"], gradient)

    shapes = [(2,), (rank + 1,)]
    variables, optimizer = kit.variables(shapes=shapes), dist.DistributedOptimizer(Summing(0.1))
    optimizer.register_local_var(variables[1])
    kit.stepper(optimizer, variables)([np.full(shape, 3, "f") for shape in shapes])
    sums = [optimizer.sums[variable.path]["all"] for variable in variables]
    assert [array.tolist() for array in arrays(sums)] == [[3, 3], [1] * (rank + 1)]


@families("jax")
def test_large_gradients_reuse_the_donated_state(family):
    import jax

    kit, (x, y) = kit_of(family), noise(0, shapes=[(6, 512), (6, 512)])
    model, expected = (
        kit.seeded(kit.keras.Sequential([kit.keras.Input((512,)), kit.layers.Dense(512)]))
        for _ in range(2)
    )
    model.compile(dist.DistributedOptimizer(kit.optimizers.SGD(0.1)), "mse")
    expected.compile(kit.optimizers.SGD(0.1), "mse")
    for _ in range(2):
        model.train_on_batch(*own(x, y))
        expected.train_on_batch(x, y)
    assert_in_step(model.weights, expected.weights)

    groups = (model.trainable_variables, [], model.optimizer.variables, model.metrics_variables)
    state = tuple([variable.value for variable in group] for group in groups)
    compiled = jax.jit(model.train_step, donate_argnums=0).lower(state, (x, y)).compile()
    memory, gradient_bytes = compiled.memory_analysis(), 512 * 512 * 4
    assert memory.temp_size_in_bytes < gradient_bytes
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < gradient_bytes


@families("jax")
def test_the_state_tree_round_trips(family):
    kit = kit_of(family)
    for accumulate in 1, 2:
        layers = [kit.keras.Input((512,)), kit.layers.Dense(512), kit.layers.Dense(512)]
        model = kit.keras.Sequential(layers)
        model.compile(dist.DistributedOptimizer(kit.optimizers.SGD(), accumulate=accumulate), "mse")
        model.optimizer.build(model.trainable_variables)
        tree = model.get_state_tree()
        for variable in model.optimizer.variables:
            variable.assign(np.full(variable.shape, 7, variable.dtype))
        model.set_state_tree(tree)
        assert not any(np.any(array == 7) for array in arrays(model.optimizer.variables))


@families("jax")
def test_shutdown_waits_for_the_steps_that_jax_has_queued(family):
    import jax

    from distopt.keras.collectives import jax as backend

    total = lambda x: backend.allreduce([x @ x / 300], "gradients", dist.Average)[0]  # noqa: E731
    step = jax.jit(total)
    x = jax.numpy.ones((300, 300))
    for _ in range(10):
        x = step(x)
    dist.shutdown()
    assert float(x[0, 0]) == pytest.approx(1, abs=1e-3)
