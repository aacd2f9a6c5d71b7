"""The lossy methods in `fit`, and in Keras's files."""

import numpy as np
import pytest

import distopt.keras as dist
from keras_kits import (
    KERAS3,
    arrays,
    assert_in_step,
    assert_same_on_all_ranks,
    data,
    kit_of,
    own,
    sampled,
)
from test_keras_resuming import WEIGHTS, compiled, fit, train
from test_lossy import METHODS

pytestmark = pytest.mark.ranks(2)


def lossy(kit, method, seed=0):
    return compiled(kit, seed, kit.adam(), **METHODS[method])


@sampled("torch")
@pytest.mark.parametrize("method", METHODS)
def test_ranks_resume_from_files_of_their_own_or_after_a_merge_from_one(family, method, tmp_path):
    kit = kit_of(family)
    model, resumed = lossy(kit, method), lossy(kit, method, 1)
    # Training starts from the first rank's weights, so DiLoCo's workers must have merged.
    for writer in (dist.rank(), 1)["local_steps" in METHODS[method] :]:
        path = str(tmp_path / f"{writer}.{WEIGHTS.get(family, 'weights.h5')}")
        train(model, 0, 1, 2, 3)
        if dist.allreduce(np.array(writer), op=dist.Min) == 1:
            model.optimizer.merge()
        if writer == dist.rank():
            model.save_weights(path)
        dist.barrier()
        resumed.load_weights(path)
        for each in (model, resumed):
            train(each, 4, 5, 6, 7, 8)
        for ours, theirs in zip(arrays(resumed.weights), arrays(model.weights), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@sampled("torch", of=("tensorflow", "torch", "jax"))
@pytest.mark.parametrize("method", ["powersgd", "streaming"])
def test_a_checkpoint_of_fit_brings_back_the_method_and_its_memory(family, method, tmp_path):
    kit, path = kit_of(family), str(tmp_path / "model.keras")
    model = lossy(kit, method)
    callbacks = [kit.keras.callbacks.ModelCheckpoint(path)] * (dist.rank() == 0)
    model.fit(*own(*data(20)), 2, shuffle=False, verbose=0, callbacks=callbacks)
    assert_same_on_all_ranks(model.weights)
    dist.barrier()
    resumed = dist.load_model(path)
    for each in (model, resumed):
        each.fit(*own(*data(20, 1)), 2, shuffle=False, verbose=0)
    assert_in_step(resumed.weights, model.weights)


@sampled("jax", "tf_keras")
def test_a_compiled_fit_with_diloco_of_one_step_is_that_of_one_process(family):
    kit = kit_of(family)
    model, expected = kit.model(), kit.model()
    settings = dist.DiLoCo(every=1, lr=1, momentum=0)
    model.compile(dist.DistributedOptimizer(kit.optimizers.SGD(0.1), local_steps=settings), "mse")
    expected.compile(kit.optimizers.SGD(0.1), "mse")
    model.fit(*own(*data(16)), 2, 2, shuffle=False, verbose=0)
    expected.fit(*data(16), 4, 2, shuffle=False, verbose=0)
    assert_in_step(model.weights, expected.weights)


@sampled("torch")
def test_diloco_refuses_unequal_numbers_of_batches_and_a_moving_average(family):
    kit = kit_of(family)
    with pytest.raises(dist.DistoptError, match="same number of batches"):
        lossy(kit, "diloco").fit(*data(4 + 2 * dist.rank()), 2, verbose=0)
    if family != "legacy":
        with pytest.raises(ValueError, match="use_ema"):
            dist.DistributedOptimizer(kit.adam(use_ema=True), **METHODS["diloco"])


@sampled("torch")
def test_a_whole_model_in_hdf5_keeps_the_memory(family, tmp_path):
    model = compiled(kit := kit_of(family), 0, kit.adam(), local_steps=dist.DiLoCo(2))
    train(model, 0, 1, 2, 3)
    model.optimizer.merge()
    model.save(path := str(tmp_path / f"{dist.rank()}.h5"))
    resumed = dist.load_model(path)
    resumed.run_eagerly = model.run_eagerly
    for each in model, resumed:
        train(each, 4, 5)
    assert_in_step(resumed.weights, model.weights, 0)


@sampled("torch")
def test_checkpoints_of_an_epoch_with_a_join_callback_stand_for_all_ranks(family):
    model = compiled(
        kit := kit_of(family), 0, kit.adam(), compression=dist.Compression.powersgd(1, 0)
    )
    seen = []

    def look(*_):
        seen.extend(each.tobytes() for each in model.optimizer._distopt.memory.arrays.values())

    fit(
        model,
        3,
        dist.callbacks.JoinCallback(),
        kit.keras.callbacks.LambdaCallback(on_epoch_end=look),
    )
    assert seen and dist.allgather_object(seen) == [seen] * 2


@sampled("torch", of=KERAS3)
@pytest.mark.parametrize("steps", [None, 3])
def test_a_merge_within_a_window_of_workers_with_unequal_scales(family, steps):
    kit, models = kit_of(family), []
    for scale in 4, 4 << 3 * dist.rank():
        settings = {"accumulate": 1 if steps else 3, "local_steps": dist.DiLoCo(9)}
        plain = kit.optimizers.SGD(0.1, gradient_accumulation_steps=steps)
        model = compiled(kit, 0, plain, loss_scale=dist.LossScale(4), **settings)
        train(model, 0, 1, 2)
        model.optimizer._distopt.scaler.set(scale, 0)
        train(model, 3)
        model.optimizer.merge()
        train(model, 4, 5)
        model.optimizer.merge()
        models.append(model)
    assert_in_step(*(model.weights for model in models))


@sampled("jax", "tf_keras")
def test_an_outer_step_keeps_to_the_constraints(family):
    kit = kit_of(family)
    model = kit.model(kernel_constraint=kit.keras.constraints.UnitNorm())
    optimizer = dist.DistributedOptimizer(kit.optimizers.SGD(0.1), local_steps=dist.DiLoCo(2))
    model.compile(optimizer, "mse")
    train(model, 0, 1)
    np.testing.assert_allclose(np.linalg.norm(model.get_weights()[0], axis=0), 1, rtol=1e-6)
    assert_same_on_all_ranks(model.weights)


@sampled("torch", of=("tensorflow", "torch"))
def test_two_outer_optimizers_cannot_take_turns_on_a_variable(family):
    kit, steps = kit_of(family), dist.DiLoCo(2)
    variables = kit.variables()
    pairs = [(kit.keras.ops.ones_like(each), each) for each in variables]
    first, second = (dist.DistributedOptimizer(kit.adam(), local_steps=steps) for _ in range(2))
    first.apply_gradients(pairs)
    second.apply_gradients(pairs)
    with pytest.raises(dist.DistoptError, match="train the same weight in turns"):
        first.apply_gradients(pairs)
