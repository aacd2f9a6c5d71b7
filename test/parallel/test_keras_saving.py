"""A wrapped optimizer is still the optimizer to Keras, and saved models keep the settings."""

import copy
import json
import logging
import math
import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import distopt.keras as dist
from keras_kits import (
    KERAS3,
    TF_KERAS,
    Twins,
    assert_close,
    assert_in_step,
    by_rank,
    data,
    families,
    kit_of,
    mean,
    own,
    sampled,
)

pytestmark = pytest.mark.ranks(2)

FORMAT_1 = Path(__file__).parents[1] / "data" / "keras_format_1.keras"


@dataclass
class Shrink(dist.Clip):
    factor: float

    def apply(self, gradients):
        gradients.scale(self.factor)


def fit(model, x, y, batch):
    model.fit(x, y, batch_size=batch, shuffle=False, verbose=0)


def saved_on_rank_0(model, path):
    if dist.rank() == 0:
        model.save(str(path))
    dist.barrier()
    return path


def with_record(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if name == "config.json":
                config = json.loads(content)
                change(config["distopt"])
                content = json.dumps(config)
            new.writestr(name, content)
    return target


@families()
def test_the_wrapped_optimizer_is_still_the_optimizer(family):
    kit = kit_of(family)
    twins = Twins(kit, lambda: kit.adam(name="adam"), accumulate=2)
    optimizer, plain = twins.optimizer, twins.plain
    twins.update(by_rank(0), by_rank(1))
    optimizer.learning_rate = plain.learning_rate = 0.25
    twins.update(by_rank(2), by_rank(3))
    twins.check()
    assert isinstance(optimizer, type(plain))
    assert optimizer.get_config() == plain.get_config()
    assert kit.keras.optimizers.serialize(optimizer) == kit.keras.optimizers.serialize(plain)
    assert hasattr(optimizer, "lr") == hasattr(plain, "lr")
    state = kit.state(optimizer)
    assert_close(state[: len(kit.state(plain))] if family == "jax" else state, kit.state(plain))


@families()
def test_copies_stay_distributed(family):
    kit = kit_of(family)
    optimizer = dist.DistributedOptimizer(kit.optimizers.SGD(0.5), clip=Shrink(0.5))
    copies = [type(optimizer).from_config(optimizer.get_config())]
    if family != "tf_keras":  # whose plain optimizers can be neither copied nor pickled
        copies.append(copy.deepcopy(optimizer))
    if kit.is_keras3:
        copies.append(pickle.loads(pickle.dumps(optimizer)))
    expected = kit.variables()
    kit.stepper(kit.optimizers.SGD(0.25), expected)(mean(by_rank(0)))
    for other in copies:
        variables = kit.variables()
        kit.stepper(other, variables)(by_rank(0)[dist.rank()])
        assert_in_step(variables, expected)


@sampled("torch", of=KERAS3)
def test_copies_keep_what_is_local(family):
    kit = kit_of(family)
    by_object, by_name = (kit.keras.Variable([0.0], name=name) for name in ("own", "named"))
    optimizer = dist.DistributedOptimizer(kit.optimizers.SGD(1.0), local=[by_object, "named"])
    variables = [by_object, by_name, kit.keras.Variable([0.0])]
    for other, trained in [
        pickle.loads(pickle.dumps((optimizer, variables))),
        (copy.deepcopy(optimizer), variables),
        (type(optimizer).from_config(optimizer.get_config()), variables),
    ]:
        for each in trained:
            each.assign([0.0])
        other.apply(kit.tensors([np.float32([2 + 4 * dist.rank()])] * 3), trained)
        assert [each.numpy().item() for each in trained] == [-1 - 2 * dist.rank()] * 2 + [-4]


@pytest.mark.ranks(1, env={"KERAS_BACKEND": "jax"})
def test_optimizers_that_the_first_release_pickled_train_as_they_did_there():
    kit = kit_of("jax")
    path = Path(__file__).parents[1] / "data/keras_optimizers_1.pickle"
    for saved, (weights, scale) in zip(*pickle.loads(path.read_bytes()), strict=True):
        again = pickle.dumps(pickle.loads(saved), 3)
        assert set(re.findall(rb"c(distopt[\w.]*)\n", again)) <= {b"distopt", b"distopt.keras"}
        for optimizer in map(pickle.loads, (saved, again)):
            variable = kit.keras.Variable([1.0, 2.0])
            for step in range(4):
                [gradient] = kit.tensors([np.float32([step + 1, -1])])
                optimizer.apply([optimizer.scale_loss(gradient)], [variable])
            np.testing.assert_allclose(variable.numpy(), weights, rtol=1e-6)
            assert optimizer.loss_scale == scale


@families()
def test_a_model_that_rank_0_alone_loads_goes_on_as_if_never_stopped(family, tmp_path):
    kit, (x, y) = kit_of(family), data(16)

    def create(seed):
        model, scale = kit.model(seed), dist.LossScale(initial=4, growth_interval=1)
        settings = {"accumulate": 2, "clip": dist.ClipNorm(0.1, math.inf), "loss_scale": scale}
        model.compile(dist.DistributedOptimizer(kit.adam(), **settings), "mse")
        return model

    first = create(0)
    fit(first, *own(x, y), 2)
    # Keras keeps a legacy optimizer's state in HDF5 only.
    path = saved_on_rank_0(first, tmp_path / ("model.h5" if family == "legacy" else "model.keras"))
    resumed = dist.load_model(path) if dist.rank() == 0 else create(1)
    for model in (first, resumed):
        fit(model, *own(x, y), 2)
    assert_in_step(resumed.weights, first.weights, 0)
    assert (kit.iterations(resumed.optimizer), resumed.optimizer.loss_scale) == (4, 64)

    plain = kit.keras.models.load_model(str(path))
    assert type(plain.optimizer) is type(kit.adam())
    assert kit.iterations(plain.optimizer) == 2


@families(*KERAS3)
def test_keras_3_resumes_from_hdf5_without_a_warning(family, tmp_path):
    kit, batch = kit_of(family), own(*data(4))
    model, optimizer = kit.model(), kit.adam()
    if family != "tensorflow":
        optimizer = kit.LossScaleOptimizer(optimizer, 4.0, dynamic_growth_steps=1)
    is_eager = family != "jax"
    model.compile(dist.DistributedOptimizer(optimizer), "mean_squared_error", run_eagerly=is_eager)
    untrained = saved_on_rank_0(model, tmp_path / "untrained.h5")
    model.train_on_batch(*batch)
    trained = saved_on_rank_0(model, tmp_path / "trained.h5")
    with mock.patch.object(logging.Logger, "callHandlers") as log:
        assert kit.iterations(dist.load_model(untrained).optimizer) == 0
        loaded = dist.load_model(trained)
    assert not [call for call in log.call_args_list if "optimizer" in call.args[0].getMessage()]
    for each in (model, loaded):
        each.train_on_batch(*batch)
    assert kit.iterations(loaded.optimizer) == 2
    assert loaded.optimizer.loss_scale == model.optimizer.loss_scale
    assert_in_step(loaded.weights, model.weights)


@families(*TF_KERAS)
def test_every_format_of_tf_keras_keeps_the_settings(family, tmp_path):
    kit = kit_of(family)
    model = kit.model()
    model.compile(dist.DistributedOptimizer(kit.adam(), loss_scale=32), "mse")
    for name in ("model.keras", "model.h5", "directory"):
        loaded = dist.load_model(saved_on_rank_0(model, tmp_path / name))
        assert isinstance(loaded.optimizer, kit.optimizers.Adam)
        assert loaded.optimizer.loss_scale == 32


@families("tensorflow", "jax", "tf_keras")
def test_the_scale_that_compile_added_is_saved_too(family, tmp_path):
    kit, (x, y) = kit_of(family), data(4)
    with kit.policy("mixed_float16"):
        model = kit.model()
        model.compile(dist.DistributedOptimizer(kit.adam()), "mse")
        fit(model, *own(x, y * 1e30), 2)
        loaded = dist.load_model(saved_on_rank_0(model, tmp_path / "model.keras"))
    assert isinstance(loaded.optimizer, kit.LossScaleOptimizer)
    assert float(loaded.optimizer.loss_scale) == 2**14


@families("torch", "tf_keras")
def test_users_classes_and_local_layers_are_loaded(family, tmp_path):
    kit, (x, y) = kit_of(family), data(4)

    @kit.keras.saving.register_keras_serializable("tests")
    class Own(kit.optimizers.SGD):
        pass

    model = kit.model()
    settings = {"local_layers": [model.layers[1]], "clip": Shrink(0.5)}
    model.compile(dist.PartialDistributedOptimizer(Own(0.1), **settings), "mse")
    path = saved_on_rank_0(model, tmp_path / "model.keras")
    with pytest.raises(dist.DistoptError, match=r"your own 'Shrink'\. Pass clip="):
        dist.load_model(path)
    fit(model, *own(x, y), 2)
    for way in ({"custom_objects": {"Shrink": Shrink}}, {"clip": Shrink(0.5)}):
        loaded = dist.load_model(path, **way)
        fit(loaded, *own(x, y), 2)
        assert isinstance(loaded.optimizer, Own)
        assert_close(loaded.weights, model.weights, 0)
    assert type(kit.keras.models.load_model(str(path)).optimizer) is Own


@families("torch")
def test_a_file_without_settings_is_distributed_with_those_given(family, tmp_path):
    kit, (x, y) = kit_of(family), data(8)
    model = kit.model()
    model.compile(kit.adam(), "mse")
    path = saved_on_rank_0(model, tmp_path / "plain.keras")
    loaded = dist.load_model(path, accumulate=2)
    fit(loaded, *own(x, y), 2)
    fit(model, x, y, 8)
    assert_in_step(loaded.weights, model.weights)
    assert getattr(dist.load_model(path, compile=False), "optimizer", None) is None
    with pytest.raises(TypeError, match="'accumulat'"):
        dist.load_model(path, accumulat=2)
    with pytest.raises(FileNotFoundError, match="no saved model"):
        dist.load_model(tmp_path / "missing.keras")


@families("tensorflow", "torch")
def test_a_file_of_format_1_loads(family):
    """It holds `kit.model()` and SGD(0.5), with the settings that this test expects."""
    kit, (x, y) = kit_of(family), data(8)
    model, expected = dist.load_model(FORMAT_1), kit.model()
    assert model.optimizer.loss_scale == 256
    fit(model, *own(x, y), 2)
    expected.compile(kit.optimizers.SGD(0.5, global_clipnorm=0.25), "mse", run_eagerly=True)
    fit(expected, x, y, 8)
    assert_in_step(model.weights, expected.weights)


@families("torch")
def test_a_newer_or_damaged_record_is_refused(family, tmp_path):
    changes = {
        "reads format 1": lambda record: record.update(format=2),
        "damaged": lambda record: record["optimizers"]["optimizer"]["settings"].update(op="exec"),
        "are damaged": lambda record: record["optimizers"]["optimizer"].update(local_weights=[9]),
    }
    for message, change in changes.items():
        path = with_record(FORMAT_1, tmp_path / f"{dist.rank()}.keras", change)
        with pytest.raises(dist.DistoptError, match=message):
            dist.load_model(path)
    np.save(tmp_path / f"{dist.rank()}.npy", np.zeros(1))
    with pytest.raises(ValueError, match="not a saved model"):
        dist.load_model(tmp_path / f"{dist.rank()}.npy")
