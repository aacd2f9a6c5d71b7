"""Where a name means one thing under Horovod's modules, and may mean another under distopt's."""

import copy
import importlib
import pickle
import sys

import numpy as np
import pytest

import distopt
from horovod_views import view_of
from keras_libraries import in_every_keras
from tensorflow_modes import ENV, modes, runner

OPS = ("Average", "Sum", "Adasum", "Min", "Max", "Product")
X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


@pytest.mark.ranks(3)
def test_op_numbers_in_torch():
    import torch

    import distopt.torch as dist

    hvd, x = view_of("horovod.torch"), torch.tensor([distopt.rank() + 2.0])
    assert [getattr(hvd, name) for name in OPS] == list(range(6))
    assert [getattr(dist, name) for name in OPS] == [0, 1, 5, 2, 3, 4]
    # Adasum averages parallel tensors, pair by pair.
    for number, expected in enumerate([3, 9, 3.25, 2, 4, 24]):
        theirs, ours = getattr(hvd, OPS[number]), getattr(dist, OPS[number])
        results = [hvd.allreduce(x, op=op) for op in (theirs, ours, number, np.int64(number))]
        results.append(dist.allreduce(x, op=theirs))
        results.append(hvd.synchronize(hvd.allreduce_async(x, None, None, number)))
        assert torch.cat(results).tolist() == pytest.approx([expected] * 6)
    assert hvd.reducescatter(x.repeat(3), op=1).item() == 9
    assert type(pickle.loads(pickle.dumps(hvd.Min))) is int
    with pytest.raises(ValueError, match=r"Adasum \(2\), Min \(3\).* not 6"):
        hvd.allreduce(x, op=6)
    for allreduce, op in (dist.allreduce, 3), (hvd.allreduce, True):
        with pytest.raises(TypeError, match="op must be"):
            allreduce(x, op=op)


@pytest.mark.ranks(3, env=ENV)
def test_op_numbers_in_tensorflow_and_keras():
    import keras
    import tensorflow as tf

    hvd, hvk = view_of("horovod.tensorflow"), view_of("horovod.tensorflow.keras")
    x = tf.Variable([hvd.rank() + 2.0])
    for number, expected in enumerate([3, 9, 3.25, 2, 4, 24]):
        assert getattr(hvd, OPS[number]) == getattr(hvk, OPS[number]) == number
        with tf.GradientTape() as tape:
            tape.watch(own := x * 1)
            loss = own * own / 2
        tape = hvd.DistributedGradientTape(tape, op=number)
        assert isinstance(tape, hvd.DistributedGradientTape)
        results = [
            hvd.allreduce(x, op=number),
            hvk.allreduce(x, op=number),
            tape.gradient(loss, own),
        ]
        assert tf.concat(results, 0).numpy().tolist() == pytest.approx([expected] * 3)
    for wrap in hvd.DistributedOptimizer, hvk.DistributedOptimizer, hvk.PartialDistributedOptimizer:
        weight = keras.Variable([0.0])
        wrap(keras.optimizers.SGD(1.0), op=2).apply([x * 1], [weight])
        assert weight.numpy() == pytest.approx(-3.25)


@pytest.mark.ranks(3)
def test_handles_and_splits():
    import torch

    import distopt.torch as dist

    hvd, rank = view_of("horovod.torch"), distopt.rank()
    x, splits = torch.ones(3 * rank, requires_grad=True), [rank] * 3
    for module, dtype in (hvd, torch.int32), (dist, torch.int64):
        handle = module.alltoall_async(x.detach(), splits)
        for _, counts in module.synchronize(handle), module.alltoall(x, splits):
            assert (counts.dtype, counts.tolist()) == (dtype, [0, 1, 2])
        assert hvd.synchronize(handle) is None
        with pytest.raises(ValueError, match="synchronized once"):
            dist.synchronize(handle)
    hvd.alltoall(x, splits)[0].sum().backward()
    assert x.grad.tolist() == [1] * 3 * rank
    with pytest.raises(ValueError, match="must come from"):
        hvd.synchronize(x)


@pytest.mark.ranks(3)
def test_the_attributes_of_the_torch_optimizer():
    import torch

    hvd, pair = view_of("horovod.torch"), distopt.add_process_set([0, 2])
    names = ("op", "process_set", "gradient_predivide_factor", "sparse_as_dense")
    for options in {}, {"op": 2, "process_set": pair}, {names[2]: 4.0, names[3]: True}:
        plain = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
        optimizer = hvd.DistributedOptimizer(plain, **options)
        defaults = dict(zip(names, (hvd.Average, hvd.global_process_set, 1, False), strict=True))
        assert {name: getattr(optimizer, name) for name in names} == defaults | options
        assert optimizer is plain and type(optimizer).__name__ == "SGD"
    assert isinstance(copy.deepcopy(optimizer), distopt.torch.DistributedOptimizer)
    with pytest.raises(AttributeError, match="pass it to DistributedOptimizer"):
        optimizer.op = hvd.Sum
    plain = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    plain.op = "its own"
    assert hvd.DistributedOptimizer(plain).op == "its own"


@modes("eager", "graph")
@pytest.mark.ranks(3, env=ENV)
def test_integer_slices_are_gathered(mode):
    import tensorflow as tf

    import distopt.tensorflow as dist

    hvd, rank = view_of("horovod.tensorflow"), distopt.rank()
    large = 2**60 + 1  # which no float holds

    @runner(mode)
    def reduce(values):
        bare = tf.IndexedSlices(values, tf.range(rank))
        small = tf.IndexedSlices(values - large + 1, tf.range(rank), tf.constant([3]))
        total, mean = hvd.allreduce(bare, op=hvd.Sum), hvd.allreduce(small)
        group = hvd.grouped_allreduce([small, rank], op=hvd.Sum, postscale_factor=0.5)
        return total, mean, *group, dist.allreduce(small, op=dist.Sum)

    total, mean, half, ranks, dense = reduce(tf.constant(large, tf.int64, [rank]))
    assert total.values.numpy().tolist() == [large] * 3 and total.dense_shape is None
    assert mean.values.numpy().tolist() == [1 / 3] * 3 and mean.dense_shape.numpy() == [3]
    assert half.values.numpy().tolist() == [0.5] * 3 and ranks.numpy() == 1
    assert all(each.indices.numpy().tolist() == [0, 0, 1] for each in (total, mean, half))
    assert dense.numpy().tolist() == [2, 1, 0]


def model_of(keras, optimizer):
    keras.utils.set_random_seed(distopt.rank())
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def fit(model, *callbacks, **details):
    x = X + distopt.rank()
    return model.fit(x, x[:, :1], batch_size=4, verbose=0, callbacks=list(callbacks), **details)


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
@pytest.mark.ranks(2, env=ENV)
def test_a_number_as_the_multiplier_of_the_rate(library):
    keras = importlib.import_module(library)
    model = model_of(keras, keras.optimizers.SGD())

    def rates(module, **options):
        seen = []

        class Note(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                seen.append(float(self.model.optimizer.learning_rate.numpy()))

        model.optimizer.learning_rate.assign(0.0)
        schedule = module.LearningRateScheduleCallback(0.01, 0.25, 1, 3, **options)
        fit(model, schedule, Note(), epochs=4)
        return pytest.approx([100 * rate for rate in seen], rel=1e-6)

    hvd, other = map(view_of, ("horovod.keras.callbacks", "horovod.tensorflow.keras.callbacks"))
    assert rates(hvd) == [0, 0, 1, 1, 1 / 4, 1 / 4, 1 / 4, 1 / 4]
    assert rates(other, staircase=False) == [0, 0, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 8, 1 / 8]
    assert rates(distopt.keras.callbacks, staircase=False) == [0, 0, *[1 / 4] * 6]
    with pytest.raises(ValueError, match="multiplier must be"):
        hvd.LearningRateScheduleCallback(0.01, -2)


@in_every_keras(2)
def test_local_variables_are_not_broadcast_and_may_go_on_differing(library):
    keras = importlib.import_module(library)
    hvd, callbacks = view_of("horovod.keras"), view_of("horovod.keras.callbacks")
    model = model_of(keras, hvd.DistributedOptimizer(keras.optimizers.SGD(0.01)))
    kernel, bias = model.weights
    bias.assign([float(hvd.rank())])
    before = kernel.numpy()
    fit(model, callbacks.BroadcastGlobalVariablesCallback(0, "", [kernel]), epochs=2)
    # The gradients are still averaged.
    moves, biases = (
        distopt.allgather(each[None]) for each in (kernel.numpy() - before, bias.numpy())
    )
    np.testing.assert_allclose(moves[0], moves[1], atol=1e-6)
    assert np.all(moves) and biases[0] == biases[1]
    with pytest.raises(TypeError, match="process_set by keyword"):
        callbacks.BroadcastGlobalVariablesCallback(0, "", hvd.global_process_set)
    with pytest.raises(TypeError, match="must be a variable, not Dense"):
        callbacks.BroadcastGlobalVariablesCallback(0, local_variables=model.layers[-1:])


@pytest.mark.ranks(2, env=ENV)
def test_the_positional_parameters_of_horovod_keras():
    import keras

    first = (None, "", "", distopt.Compression.none, False, 1.0, distopt.Average)
    for module, passes in ("horovod.keras", 1), ("horovod.tensorflow.keras", 2):
        hvd, weight = view_of(module), keras.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), *first, 2)
        optimizer.apply([keras.ops.ones(()) * 2 * hvd.rank()], [weight])
        assert weight.numpy() == (-1 if passes == 1 else 0)
    wrap = view_of("horovod.keras").DistributedOptimizer
    with pytest.raises(ValueError, match="groups must be"):
        wrap(keras.optimizers.SGD(), *first, 0, -1)
    wrap(keras.optimizers.SGD(1.0), backward_passes_per_step=2).apply([weight + 1], [weight])
    assert weight.numpy() == 0

    best = view_of("horovod.keras.callbacks").BestModelCheckpoint("auc", 1, "max", 5)
    assert (best.mode, best.save_freq, best.save_weights_only) == ("max", 5, False)
    best = view_of("horovod.tensorflow.keras.callbacks").BestModelCheckpoint("auc", 1, True, "max")
    assert (best.mode, best.save_weights_only) == ("max", True)


@pytest.mark.parametrize("library", ["keras3", "tf_keras"])
@pytest.mark.ranks(2, env=ENV)
def test_fused_may_be_positional(library):
    kind = importlib.import_module(f"distopt.keras.layers.{library}").SyncBatchNormalization
    layer = kind.from_config(kind(False, epsilon=0.0).get_config())
    result = layer(np.array([[1.0, -3.0]], "float32") * distopt.rank(), training=True)
    np.testing.assert_allclose(result, np.array([[1, -1]]) * (2 * distopt.rank() - 1), rtol=1e-6)
    assert kind(1).axis == 1
    with pytest.raises(ValueError, match="cannot be fused"):
        kind(True)


def test_the_utilities(monkeypatch):
    util = view_of("horovod.common.util")
    assert util.split_list(list(range(8)), 3) == [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert util.split_list([0], 3) == [[0], [], []]
    with pytest.raises(ValueError, match="n must be at least 1"):
        util.split_list([0], 0)
    for version, expected in {"2.10.0": True, "2.9.0+cpu": True, "2.9.0rc1": False}.items():
        assert util.is_version_greater_equal_than(version, "2.9.0") is expected
    util.check_extension("horovod.torch", "HOROVOD_WITH_PYTORCH", __file__, "mpi_lib_v2")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    for name in "horovod.mxnet", "horovod.tensorflow":
        with pytest.raises(ImportError, match=f"{name} cannot be used"):
            util.check_extension(name, "", __file__)
