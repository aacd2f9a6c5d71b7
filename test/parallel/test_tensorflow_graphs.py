"""What the native op and the XLA handler promise in TensorFlow's graphs."""

from unittest import mock

import numpy as np
import pytest

import distopt
from tensorflow_modes import ENV, modes, runner


@modes("graph", "xla")
@pytest.mark.ranks(2, env=ENV)
def test_independent_collectives_keep_program_order(mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    variable = tf.Variable(1.0)

    def total(x):
        return hvd.allreduce(x, op=hvd.Sum)

    def looped(x):
        body = lambda i, _: (i + 1, total(x * variable))  # noqa: E731
        return tf.while_loop(lambda i, _: i < 2, body, (0, x))[1]

    places = [
        total,
        lambda x: tf.cond(variable > 0, lambda: total(x * variable), lambda: x),
        tf.function(lambda x: total(x * variable)),
        looped,
    ] * 2

    @runner(mode)
    def step(ones):
        # All have one name and shape, and each rank has other inputs ready first.
        slow = ones @ ones @ ones / 200**2
        inputs = [(slow if i % 2 == hvd.rank() else ones) * i for i in range(len(places))]
        return [place(x)[0, 0] for place, x in zip(places, inputs, strict=True)]

    for _ in range(10):
        np.testing.assert_allclose(step(tf.ones([200, 200])), 2 * np.arange(len(places)), 1e-6)


@modes("graph", "xla")
@pytest.mark.ranks(2, env=ENV)
def test_unused_and_constant_collectives_run_every_time(mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    @runner(mode)
    def step(flag):
        hvd.allreduce(tf.constant([5.0]), name="unused")
        tf.cond(flag, lambda: hvd.allreduce(tf.constant([7.0]), name="unused"), lambda: tf.ones(1))

    for _ in range(2):
        if hvd.rank() == 0:
            step(tf.constant(True))
        else:
            means = [distopt.allreduce(np.ones(1, "f"), name="unused")[0] for _ in range(2)]
            assert means == [3, 4]


@modes("graph", "xla")
@pytest.mark.ranks(2, env=ENV)
def test_gradients_through_branches_loops_and_functions(mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    @runner(mode)
    def forward(x):
        x = tf.cond(x > 0, lambda: hvd.allreduce(x, op=hvd.Sum), lambda: x)
        body = lambda x: [hvd.allreduce(3 * x, op=hvd.Sum)]  # noqa: E731
        return tf.while_loop(lambda _: True, body, [x], maximum_iterations=2)[0]

    def gradient(x, function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)

    x = tf.constant(1.0)
    assert runner(mode)(lambda x: gradient(x, forward.python_function))(x) == 2 * 6 * 6
    assert gradient(x, runner(mode)(lambda x: hvd.allreduce(x * x, op=hvd.Sum))) == 4


@modes("graph", "xla")
@pytest.mark.ranks(2, env=ENV)
def test_errors_keep_their_text_and_a_graph_outlives_its_world(mode):
    import tensorflow as tf

    from distopt.keras.collectives import tensorflow as backend

    step = runner(mode)(lambda x: backend.allreduce([x], "g", distopt.Sum, labels=["kernel"])[0])
    rank, members = distopt.rank(), list(range(distopt.size()))
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"of 'kernel': \(1,\) on rank 0"):
        step(tf.ones(rank + 1))
    assert step(tf.ones(3))[0] == 2
    if rank == 0:
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"rank 1 on .* exited"):
            step(tf.ones(3))
    distopt.shutdown()
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"call init\(\) first"):
        step(tf.ones(3))
    distopt.init(members)
    assert step(tf.ones(3))[0] == 2


@modes("eager", "graph", "xla")
@pytest.mark.ranks(1, env=ENV)
def test_a_graph_can_fail_in_one_branch(mode):
    import tensorflow as tf

    from distopt.keras.collectives import tensorflow as backend

    step = runner(mode)(lambda flag: tf.cond(flag, lambda: backend.fail("No good."), lambda: None))
    step(tf.constant(False))
    with pytest.raises((distopt.DistoptError, tf.errors.OpError), match="No good"):
        step(tf.constant(True))


@pytest.mark.ranks(2, env=ENV)
def test_a_graph_holds_no_python_and_survives_saving(tmp_path):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    module = tf.Module()
    module.total = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum))
    graph = module.total.get_concrete_function(tf.ones(2)).graph
    types = {op.type for op in graph.get_operations()}
    assert "DistoptExchange" in types and not any("PyFunc" in name for name in types)
    folder = str(tmp_path / str(hvd.rank()))
    tf.saved_model.save(module, folder)
    assert tf.saved_model.load(folder).total(tf.ones(2)).numpy().tolist() == [2, 2]


@pytest.mark.ranks(2, env=ENV)
def test_a_tensorflow_1_graph_is_refused():
    import tensorflow as tf

    import distopt.tensorflow as hvd

    for collective in hvd.allreduce, hvd.allgather:
        with tf.Graph().as_default(), pytest.raises(NotImplementedError, match="sessions"):
            collective(tf.ones(1))


@pytest.mark.ranks(1, env=ENV)
def test_xla_is_refused_while_tracing_where_it_cannot_host_the_exchange():
    import tensorflow as tf

    from distopt.keras.collectives import tensorflow as backend
    from distopt.tensorflow import xla

    assert backend.can_compile()
    for obstacle, text in [
        (mock.patch.object(xla, "_register_handler", lambda: False), "does not let them in"),
        (mock.patch.object(tf.config, "get_visible_devices", lambda _: ["GPU:0"]), "on a GPU"),
    ]:
        step = runner("xla")(lambda x: backend.allreduce([x], "g", distopt.Sum))
        with obstacle, pytest.raises(distopt.DistoptError, match=f"{text}.*jit_compile=False"):
            assert not backend.can_compile()
            step.get_concrete_function(tf.ones(1))
