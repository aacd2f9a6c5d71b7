import importlib

import numpy as np
import pytest

import distopt
from tensorflow_modes import ENV, modes, runner


def make_variables():
    import tensorflow as tf

    names = ["shared", "table", "mixed", "on_one", "table_on_one", "unused"]
    random = np.random.default_rng(0)
    return {name: tf.Variable(random.normal(size=(4, 2)), name=name) for name in names}


def loss_of(v, rank, x):
    import tensorflow as tf

    parts = [v["shared"] * x, tf.gather(v["table"], [rank, 3])]
    parts.append(tf.gather(v["mixed"], [1]) if rank else v["mixed"])
    if rank == 1:
        parts += [v["on_one"], tf.gather(v["table_on_one"], [2, 2])]
    return sum(tf.reduce_sum(part**2) for part in parts)


@modes("eager", "graph", "xla")
@pytest.mark.ranks(3, env=ENV)
def test_dense_sparse_and_none_gradients_that_differ_between_ranks(mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    v = make_variables()

    @runner(mode)
    def step(x):
        with hvd.DistributedGradientTape(tf.GradientTape(), gradient_predivide_factor=2) as tape:
            loss = loss_of(v, hvd.rank(), tf.reduce_mean(x))
        return tape.gradient(loss, v)

    with tf.GradientTape() as tape:
        loss = sum(loss_of(v, rank, rank + 1.0) for rank in range(3)) / 3
    expected = tape.gradient(loss, v)
    # In the second step, only rank 2 has a new shape to trace.
    for rows in 1, 1 + hvd.rank() // 2:
        gradients = step(tf.ones(rows, tf.float64) + hvd.rank())
        assert gradients.pop("unused") is None
        for name, gradient in gradients.items():
            assert isinstance(gradient, tf.IndexedSlices) == ("table" in name and mode != "xla")
            dense = map(tf.convert_to_tensor, (gradient, expected[name]))
            np.testing.assert_allclose(*dense, rtol=1e-12)


@pytest.mark.ranks(2, env=ENV)
def test_a_gradient_that_appears_on_one_rank_later_is_an_error_with_a_remedy():
    import tensorflow as tf

    import distopt.tensorflow as hvd

    heads = [tf.Variable(1.0), tf.Variable(2.0)]

    @tf.function
    def step(task, unconnected):
        with tf.GradientTape() as tape:
            loss = heads[task] ** 2
        return hvd.DistributedGradientTape(tape).gradient(loss, heads, None, unconnected)

    assert step(0, "none") == [2, None]
    with pytest.raises((hvd.MismatchError, tf.errors.OpError), match="unconnected_gradients"):
        step(hvd.rank(), "none")
    assert step(0, "zero") == [2, 0]
    assert step(hvd.rank(), "zero") == [1, 2]


@modes("eager", "graph")
@pytest.mark.ranks(2, env=ENV)
def test_local_sources_sum_and_sparse_as_dense(mode):
    import keras
    import tensorflow as tf

    import distopt.tensorflow as hvd
    from distopt.tensorflow.reduced import is_reduced

    table, local = tf.Variable(tf.ones([2])), keras.Variable(np.ones(hvd.rank() + 1, "f"))

    @runner(mode)
    def step(scale):
        with tf.GradientTape() as tape:
            loss = tf.gather(table, [hvd.rank()]) + 4 * tf.reduce_sum(local)
        tape = hvd.DistributedGradientTape(
            tape, sparse_as_dense=True, op=hvd.Sum, scale_local_gradients=scale
        )
        tape.register_local_source(local)
        gradients = tape.gradient(loss, (table, local))
        assert is_reduced(gradients, [table, local]) == [True, True]
        if mode == "eager":
            with pytest.raises(hvd.DistoptError, match="With local sources"):
                is_reduced([g * 2 for g in gradients], [table, local])
        else:
            assert is_reduced([g * 2 for g in gradients], [table, local]) == [True, True]
        return gradients

    for scale, expected in (True, 2), (False, 4):
        shared, own = step(scale)
        assert shared.numpy().tolist() == [1, 1]
        assert own.numpy().tolist() == [expected] * (hvd.rank() + 1)


@pytest.mark.ranks(2, env=ENV)
def test_the_tape_is_still_a_tape():
    import tensorflow as tf

    import distopt.tensorflow as hvd

    x = tf.constant([hvd.rank() + 1.0])
    with tf.GradientTape() as outer:
        outer.watch(x)
        with hvd.DistributedGradientTape(tf.GradientTape(persistent=True)) as tape:
            tape.watch(x)
            y = x**3
        mean = tape.gradient(y, x)
    assert isinstance(tape, tf.GradientTape) and mean == (3 + 12) / 2
    assert outer.gradient(mean, x) == 6 * x
    assert tape.jacobian(y, x) == 3 * x**2
    for error, text, arguments in [
        (TypeError, "must be a tf.GradientTape", {"gradtape": None}),
        (ValueError, "wrap a tape once", {"gradtape": tape}),
        (ValueError, "predivide", {"gradtape": outer, "gradient_predivide_factor": 0}),
    ]:
        with pytest.raises(error, match=text):
            hvd.DistributedGradientTape(**arguments)


@modes("eager", "graph", "xla")
@pytest.mark.parametrize("op", [distopt.Average, distopt.Sum])
@pytest.mark.ranks(2, env=ENV)
def test_is_reduced_sees_through_clipping_and_unscaling(mode, op):
    import keras
    import tensorflow as tf

    import distopt.tensorflow as hvd
    from distopt.tensorflow.reduced import is_reduced

    variables, scale = [keras.Variable([1.0, 2.0]), tf.Variable(3.0)], tf.Variable(8.0)
    answers = []

    @runner(mode)
    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_sum(variables[0] * x) * variables[1]
        local = tape.gradient(loss, variables)
        answers.append(is_reduced(local, variables))
        reduced = hvd.DistributedGradientTape(tape, op=op).gradient(loss, variables)
        clipped, _ = tf.clip_by_global_norm([g / scale for g in reduced], 0.5)
        mixed = [a + b for a, b in zip(reduced, local, strict=True)]
        for gradients in reduced, clipped, local, mixed, [reduced[0], None]:
            answers.append(is_reduced(gradients, variables))
        with pytest.raises(hvd.DistoptError, match="how much of this one"):
            is_reduced(mixed, variables, op=hvd.Sum)

    step(tf.constant(hvd.rank() + 1.0))
    no, yes = [False, False], [True, True]
    assert answers == [no, yes, no if mode == "eager" else yes, no, no, [True, False]]


@pytest.mark.ranks(2, env=ENV)
def test_gradients_that_cross_functions_are_averaged_again_or_refused():
    import tensorflow as tf

    import distopt.tensorflow as hvd
    from distopt.tensorflow.reduced import is_reduced

    variable = tf.Variable(1.0)

    @tf.function
    def compute():
        with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
            loss = variable * (hvd.rank() + 1)
        return tape.gradient(loss, variable)

    assert is_reduced([compute()], [variable]) == [False]
    for wrap in tf.function, lambda function: function:
        with pytest.raises(hvd.DistoptError, match=r"op=Sum.* plain optimizer"):
            wrap(lambda gradient: is_reduced([gradient], [variable], op=hvd.Sum))(compute())


@modes("eager", "graph")
@pytest.mark.parametrize("library", ["keras", "tf_keras"])
@pytest.mark.ranks(2, env=ENV)
def test_the_tape_and_the_optimizer_together_sum_once(library, mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    keras = importlib.import_module(library)
    variable = (keras if library == "keras" else tf).Variable([1.0, 1.0])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)

    @runner(mode)
    def step(x, wraps):
        with tf.GradientTape() as tape:
            loss = 4 * tf.reduce_sum(variable * x)
        tape = hvd.DistributedGradientTape(tape, op=hvd.Sum) if wraps else tape
        optimizer.apply_gradients([(tape.gradient(loss, variable) / 4, variable)])

    for wraps, expected in (True, -2), (False, -5), (True, -8):
        if mode == "eager":  # which does not show what became of the tape's result
            with pytest.raises(hvd.DistoptError, match="op=Sum"):
                step(tf.constant(hvd.rank() + 1.0), wraps)
            expected = 1
        else:
            step(tf.constant(hvd.rank() + 1.0), wraps)
        assert variable.numpy().tolist() == [expected] * 2


@pytest.mark.ranks(2, env=ENV)
def test_eager_gradients_from_the_tape_are_summed_once_or_averaged_again():
    import keras
    import tensorflow as tf

    import distopt.tensorflow as hvd

    for op, edit, expected in (hvd.Sum, lambda g: g, -3), (hvd.Average, lambda g: g / 2, -0.75):
        variable = keras.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=op)
        with hvd.DistributedGradientTape(tf.GradientTape(), op=op) as tape:
            loss = variable * (hvd.rank() + 1.0)
        optimizer.apply_gradients([(edit(tape.gradient(loss, variable)), variable)])
        assert variable.numpy() == expected


@pytest.mark.ranks(2, env=ENV)
def test_one_rank_may_trace_a_loop_again():
    import tensorflow as tf

    import distopt.tensorflow as hvd

    variable = tf.Variable(0.0)

    @tf.function
    def steps(x):
        for _ in tf.range(2):
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = variable * tf.reduce_sum(x)
            variable.assign_add(tape.gradient(loss, variable))

    steps(tf.ones(3))
    steps(tf.ones(3 - 2 * hvd.rank()))
    assert variable.numpy() == 2 * 3 + 2 * 2


@pytest.mark.ranks(2, env=ENV)
def test_a_graph_does_not_broadcast_statistics_that_it_cannot_put_to_use():
    import keras
    import tensorflow as tf

    import distopt.tensorflow as hvd

    (layer := keras.layers.Normalization()).adapt(np.arange(4.0).reshape(4, 1))
    broadcast = tf.function(lambda: hvd.broadcast_variables(layer.variables, 0))
    broadcast()
    layer.adapt(np.arange(4.0).reshape(4, 1) + hvd.rank())
    if hvd.rank():
        with pytest.raises(tf.errors.InvalidArgumentError, match="statistics of a Normalization"):
            broadcast()
    else:
        broadcast()
    assert layer.adapt_mean.numpy() == 1.5 + hvd.rank()
