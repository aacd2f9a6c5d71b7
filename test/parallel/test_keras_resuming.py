"""An open window and the loss scale are saved with the optimizer, and loading replaces them."""

import io

import numpy as np
import pytest

import distopt.keras as dist
from keras_kits import KERAS3, assert_in_step, data, families, kit_of, own, sampled
from test_keras_replica import loop, warnings

pytestmark = pytest.mark.ranks(2)

WEIGHTS = {"legacy": "checkpoint"}  # the formats in which Keras keeps the optimizer's state


def compiled(kit, seed=0, optimizer=None, **settings):
    model, scale = kit.model(seed), dist.LossScale(4, growth_interval=1)
    settings = settings if optimizer else {"accumulate": 3, "loss_scale": scale, **settings}
    optimizer = dist.DistributedOptimizer(optimizer or kit.adam(), **settings)
    model.compile(optimizer, "mean_squared_error", run_eagerly=kit.family != "jax")
    if kit.family != "legacy":
        optimizer.build(model.trainable_variables)
    return model


def train(model, *seeds):
    for seed in seeds:
        model.train_on_batch(*own(*data(4, seed)))


def fit(model, passes, *callbacks):
    model.fit(*own(*data(4 * passes)), 2, shuffle=False, verbose=0, callbacks=list(callbacks))


def assert_resumed(resumed, model):
    assert resumed.optimizer.loss_scale == model.optimizer.loss_scale
    assert resumed.optimizer.stepped and model.optimizer.stepped
    assert_in_step(resumed.weights, model.weights, 0)


@sampled("torch", "tf_keras", "legacy")
def test_ranks_resume_within_a_window_from_files_of_their_own(family, tmp_path):
    kit = kit_of(family)
    path = str(tmp_path / f"{dist.rank()}.{WEIGHTS.get(family, 'weights.h5')}")
    model, resumed = compiled(kit), compiled(kit, 1)
    train(model, 0, 1, 2, 3)
    model.save_weights(path)
    train(resumed, 8, 9)
    with warnings() as texts:
        resumed.load_weights(path)
    for each in model, resumed:
        train(each, 4, 5)
    assert_resumed(resumed, model)
    assert not texts


@sampled("torch")
def test_one_ranks_file_of_a_fit_holds_the_window_of_all(family, tmp_path):
    kit = kit_of(family)
    model = compiled(kit)
    fit(model, 4)
    paths = [tmp_path / name for name in ("model.h5", "model.keras")[: 1 + (family != "legacy")]]
    for path in paths if dist.rank() == 0 else ():
        model.save(str(path))
    dist.barrier()
    fit(model, 2)
    for path in paths:
        for loaders in [0], [0, 1]:
            resumed = dist.load_model(path) if dist.rank() in loaders else compiled(kit, 1)
            resumed.run_eagerly = model.run_eagerly  # or they would round differently
            fit(resumed, 2)
            assert_resumed(resumed, model)
        assert type(kit.keras.models.load_model(str(path)).optimizer) is type(kit.adam())


@sampled("torch")
def test_loading_weights_drops_the_window_in_every_format(family, tmp_path):
    kit = kit_of(family)
    forms = [{"accumulate": 3}, {"backward_passes_per_step": 3}, {}][: 2 + kit.is_keras3]
    for name in "model.weights.h5", "model.h5":
        for form in forms:
            steps = {} if form else {"gradient_accumulation_steps": 3}
            used, fresh = (compiled(kit, 0, kit.optimizers.SGD(0.1, **steps), **form) for _ in "ab")
            path = str(tmp_path / f"{dist.rank()}.{name}")
            train(fresh, 4, 5, 6)
            fresh.save_weights(path) if "weights" in name else fresh.save(path)
            train(used, 7)
            with pytest.raises((OSError, ValueError)):
                used.load_weights(str(tmp_path / "missing.weights.h5"))
            assert used.optimizer._distopt.window.passes() == 1
            for each in used, fresh:
                each.load_weights(path)
                train(each, 0, 1, 2)
            assert_in_step(used.weights, fresh.weights, 0)


@sampled("torch", of=KERAS3)
def test_the_window_and_the_scale_follow_a_broadcast_from_the_rank_that_has_loaded(
    family, tmp_path
):
    kit, path = kit_of(family), str(tmp_path / "model.weights.h5")
    model, resumed = compiled(kit), compiled(kit, 1)
    fit(model, 4)
    train(resumed, 8, 9)
    if dist.rank() == 0:
        model.save_weights(path)
        resumed.load_weights(path)
    dist.broadcast_variables(resumed.weights + resumed.optimizer.variables, 0)
    for each in model, resumed:
        train(each, 4, 5)
    assert_resumed(resumed, model)


@families("torch")
def test_a_window_of_one_rank_alone_keeps_the_ranks_in_step_and_is_reported(family, tmp_path):
    kit, path, batch = kit_of(family), str(tmp_path / "model.weights.h5"), own(*data(4))
    model, resumed = (compiled(kit, 0, kit.adam(), accumulate=3) for _ in range(2))
    loop(kit, model, model.optimizer)(*batch)
    if dist.rank() == 0:
        model.save_weights(path)
        resumed.load_weights(path)
    with warnings() as texts:
        for _ in range(2):
            loop(kit, resumed, resumed.optimizer)(*batch)
    assert resumed.optimizer.stepped
    assert sum("call optimizer.flush() before" in text for text in texts) == dist.rank()


@families("tensorflow")
def test_a_checkpoint_holds_a_window_of_sparse_gradients(family, tmp_path):
    kit, rank = kit_of(family), dist.rank()
    tf, shape = kit.tf, kit.tf.constant([4, 2])

    def create():
        [table] = kit.variables(shapes=[(4, 2)])
        optimizer = dist.DistributedOptimizer(kit.optimizers.SGD(0.5), accumulate=2)
        step = kit.stepper(optimizer, [table], "graph")
        rows = lambda row: [tf.IndexedSlices(tf.ones([1, 2]), tf.constant([row]), shape)]  # noqa: E731
        return table, tf.train.Checkpoint(table=table, optimizer=optimizer), lambda r: step(rows(r))

    (table, saver, step), (resumed, loader, resumed_step) = create(), create()
    step(rank)
    loader.restore(saver.save(str(tmp_path / str(rank))))
    step(3), resumed_step(3)
    assert_in_step([resumed], [table], 0)

    plain = kit.optimizers.SGD(0.5)
    plain.build([table])
    path = tf.train.Checkpoint(table=table, optimizer=plain).save(str(tmp_path / f"plain{rank}"))
    loader.restore(path).assert_consumed()


@families("torch")
def test_a_damaged_or_newer_window_is_refused(family):
    resuming = compiled(kit_of(family)).optimizer._distopt.resuming
    for arrays, message in [
        ([["format"], 2], "reads format 1"),
        ([["format", "passes"], 1, np.zeros(2)], "damaged"),
        ([["format", "loss_scale"], 1], "damaged"),
        ([["format"], np.array([{}])], "damaged"),
    ]:
        file = io.BytesIO()
        for array in arrays:
            np.save(file, array)
        with pytest.raises(dist.DistoptError, match=message):
            resuming.load(file.getvalue())


@sampled("torch", "legacy")
def test_ranks_keep_their_own_sums_for_local_weights(family, tmp_path):
    kit, path = kit_of(family), str(tmp_path / f"{dist.rank()}.{WEIGHTS.get(family, 'weights.h5')}")

    def create():
        model = kit.model()
        optimizer = dist.DistributedOptimizer(kit.adam(), accumulate=3, local=[model.layers[-1]])
        model.compile(optimizer, "mean_squared_error", run_eagerly=family != "jax")
        if family != "legacy":
            optimizer.build(model.trainable_variables)
        return model

    fit(model := create(), 4)
    model.save_weights(path)
    (resumed := create()).load_weights(path)
    for each in model, resumed:
        fit(each, 2)
    for weights, expected in zip(resumed.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_array_equal(weights, expected)


@families("tensorflow")
def test_a_local_embedding_of_each_ranks_own_size_ends_an_epoch_within_a_window(family):
    kit = kit_of(family)
    table = kit.layers.Embedding(5 + dist.rank(), 2)
    model = kit.keras.Sequential([kit.keras.Input((), dtype="int32"), table, kit.layers.Dense(1)])
    optimizer = dist.DistributedOptimizer(kit.adam(), accumulate=2, local=[table])
    model.compile(optimizer, "mean_squared_error", jit_compile=False)
    model.fit(np.arange(3) + dist.rank(), np.ones(3), 1, epochs=2, verbose=0)
    assert kit.iterations(optimizer) == 3


@sampled("torch", of=KERAS3)
@pytest.mark.parametrize("scale", [None, 128])
@pytest.mark.parametrize("steps", [None, 3])
def test_an_open_window_does_not_depend_on_the_loss_scale(family, scale, steps, tmp_path):
    plain = (kit := kit_of(family)).adam(gradient_accumulation_steps=steps)
    settings = {"accumulate": 1 if steps else 3, "loss_scale": dist.LossScale(4, growth_interval=1)}
    fit(model := compiled(kit, 0, plain, **settings), 4)
    model.save(path := str(tmp_path / f"{dist.rank()}.keras"))
    resumed = dist.load_model(path, loss_scale=scale)
    plain = kit.adam(gradient_accumulation_steps=steps)
    filled = compiled(kit, 1, plain, **settings | {"loss_scale": scale})
    filled.optimizer.build(filled.trainable_weights)
    filled.load_weights(path)
    for each in model, resumed, filled:
        fit(each, 2)
    assert_in_step(resumed.weights, model.weights)
    assert_in_step(filled.weights, model.weights)


@sampled("torch", of=KERAS3)
def test_the_window_of_keras_resumes_without_a_broadcast(family, tmp_path):
    kit = kit_of(family)
    fit(model := compiled(kit, 0, kit.adam(gradient_accumulation_steps=3)), 4)
    model.save(path := str(tmp_path / f"{dist.rank()}.keras"))
    resumed = dist.load_model(path, broadcast=False)
    for each in model, resumed:
        fit(each, 5)
    assert_in_step(resumed.weights, model.weights)


@families("tf_keras")
def test_a_broadcast_after_a_load_leaves_the_slots_of_local_weights(family, tmp_path):
    kit = kit_of(family)
    model = kit.model()
    optimizer = dist.DistributedOptimizer(kit.adam(), local=[model.layers[-1]])
    model.compile(optimizer, "mean_squared_error", run_eagerly=True)
    train(model, 0, 1)
    model.save(path := str(tmp_path / f"{dist.rank()}.keras"))
    resumed = dist.load_model(path)
    resumed.optimizer.broadcast_replica()
    for ours, saved in zip(*(kit.state(each.optimizer) for each in (resumed, model)), strict=True):
        np.testing.assert_array_equal(ours.numpy(), saved.numpy())


@families("tensorflow")
def test_ranks_count_a_window_that_only_the_first_has_built(family, tmp_path):
    kit, path = kit_of(family), str(tmp_path / "0.weights.h5")
    fit(model := compiled(kit), 5)
    if dist.rank() == 0:
        model.save_weights(path)
        (resumed := compiled(kit, 1)).load_weights(path)
    else:
        resumed = kit.model(1)
        scale = dist.LossScale(4, growth_interval=1)
        optimizer = dist.DistributedOptimizer(kit.adam(), accumulate=3, loss_scale=scale)
        resumed.compile(optimizer, "mean_squared_error", run_eagerly=True)
    for each in model, resumed:
        fit(each, 4, kit.keras.callbacks.TerminateOnNaN())
    assert_resumed(resumed, model)
