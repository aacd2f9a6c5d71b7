"""What Horovod's TensorFlow programs lean on: `join`, Adasum, and the classes of errors."""

import pickle
from unittest import mock

import numpy as np
import pytest

from keras_references import adasum
from tensorflow_modes import ENV, modes, runner


@modes("eager", "graph", "xla")
@pytest.mark.ranks(3, env=ENV)
def test_the_tape_averages_over_the_ranks_that_have_not_joined(mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    rank = hvd.rank()
    dense, table, local = tf.Variable(0.0), tf.Variable([0.0, 0.0, 0.0]), tf.Variable(0.0)
    variables = [dense, table, local]

    @runner(mode)
    def step(x):
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = x * (dense + tf.gather(table, [rank]) + local)
        tape.register_local_source(local)
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            variable.assign_add(tf.convert_to_tensor(gradient))
        return hvd.allreduce(x)

    # Rank r has 3 - r batches, and a raw average still divides by all ranks.
    means = [float(step(tf.constant(6.0 * (rank + 1)))) for _ in range(3 - rank)]
    assert means == [12, 6, 2][: 3 - rank]
    last = runner("eager" if mode == "xla" else mode)(hvd.join)()
    assert last.dtype == tf.int32 and last == 0
    assert dense.numpy() == 12 + 9 + 6
    assert table.numpy().tolist() == [2 + 3 + 6, 4 + 6, 6]
    assert local.numpy() == [2 + 3 + 6, 4 + 6, 6][rank]


@pytest.mark.ranks(2, env=ENV)
def test_join_in_the_function_that_trains_flushes_the_window_and_keeps_the_order():
    import keras
    import tensorflow as tf

    import distopt.tensorflow as hvd

    variable = keras.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), accumulate=2, broadcast=False)
    optimizer.build([variable])

    @tf.function
    def train(gradients):
        for gradient in gradients:
            optimizer.apply([gradient], [variable])
        return hvd.join(), tf.identity(variable.value), tf.identity(optimizer.iterations.value)

    outcome = train(tf.constant([[4.0], [1.0, 1.0, 5.0, 7.0, 8.0]][hvd.rank()]))
    assert [float(part) for part in outcome] == [1, -(2 + 6 + 8), 3]
    with pytest.raises(hvd.DistoptError, match="XLA cannot compile join"):
        tf.function(hvd.join, jit_compile=True)()


@pytest.mark.ranks(2, env=ENV)
def test_moves_are_refused_while_a_rank_has_joined():
    import tensorflow as tf

    import distopt.tensorflow as hvd

    if hvd.rank() == 1:
        for move in hvd.allgather, lambda x: hvd.broadcast(x, 1):
            with pytest.raises(RuntimeError, match="join"):
                move(tf.ones(1))
            with pytest.raises(tf.errors.FailedPreconditionError, match="join"):
                tf.function(move)(tf.ones(1))
    assert hvd.join() == 1


@modes("eager", "xla")
@pytest.mark.ranks(3, env=ENV)
def test_adasum_with_its_gradient_and_in_the_tape(mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    rank, xs = hvd.rank(), np.random.default_rng(0).normal(size=(3, 4))

    @runner(mode)
    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            result, square = hvd.allreduce(x, op=hvd.Adasum), x * x / 2
        combined = hvd.DistributedGradientTape(tape, op=hvd.Adasum).gradient(square, x)
        return result, combined, tape.gradient(result, x)

    result, combined, gradient = step(tf.constant(xs[rank]))
    np.testing.assert_allclose([result, combined], [adasum(xs)] * 2, rtol=1e-12)
    nudges = 1e-6 * np.eye(3)[rank][None, :, None] * np.eye(4)[:, None, :]
    slopes = [3 * (adasum(xs + nudge) - adasum(xs - nudge)).sum() / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(gradient, slopes, rtol=1e-6)


@pytest.mark.ranks(2, env=ENV)
def test_errors_are_both_distopts_and_tensorflows():
    import keras
    import tensorflow as tf

    import distopt.tensorflow as hvd

    uneven, errors = tf.ones(hvd.rank() + 1), tf.errors
    layer = keras.layers.Lambda(hvd.allreduce)
    mismatch = (hvd.MismatchError, errors.FailedPreconditionError, hvd.DistoptError)
    argument = (ValueError, errors.InvalidArgumentError)
    for kinds, call in [
        (mismatch, lambda: hvd.allreduce(uneven)),
        (mismatch, lambda: layer(uneven)),
        (mismatch, lambda: hvd.broadcast(1.0, hvd.rank())),
        ((RuntimeError,), lambda: hvd.reducescatter(tf.ones(2), op=hvd.Adasum)),
        ((RuntimeError,), tf.function(lambda: hvd.reducescatter(tf.ones(2), op=hvd.Adasum))),
        (argument, lambda: hvd.alltoall(tf.ones(3))),
        (argument, lambda: hvd.alltoall(tf.ones(3), [4, -1])),
        (argument, lambda: tf.function(lambda: hvd.broadcast(1.0, 2))()),
        (argument, lambda: hvd.DistributedGradientTape(tf.GradientTape(), groups=-1)),
    ]:
        with pytest.raises(kinds[0]) as caught:
            call()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert all(isinstance(copy, kind) for kind in kinds)
        assert str(copy) == copy.message == str(caught.value) != ""
    for call in [
        lambda: hvd.broadcast_object(1, session=mock.sentinel.session),
        lambda: hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer()),
        lambda: hvd.BroadcastGlobalVariablesHook(0),
        lambda: hvd.broadcast_global_variables(0),
    ]:
        with pytest.raises(RuntimeError, match=r"sessions"):
            call()
