import importlib

import numpy as np
import pytest

import distopt
from tensorflow_modes import ENV, modes, runner


def values_of(rank, shape=(5, 3)):
    return np.random.default_rng(rank).uniform(0.5, 2, shape)


def of_all_ranks(make=values_of):
    return [make(rank) for rank in range(distopt.size())]


@modes("eager", "graph", "xla")
@pytest.mark.ranks(2, env=ENV)
def test_allreduce_and_broadcast_of_every_dtype_in_one_group(mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd
    from distopt.keras.collectives import tensorflow as backend

    names = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
    dtypes = [*names.split(), "complex64", "complex128"]
    own = [tf.cast(np.arange(6).reshape(2, 3) + hvd.rank(), dtype) for dtype in dtypes]
    odd = [tf.constant(hvd.rank() == 1), tf.zeros([0, 2])]

    def exchange(own, odd):
        return hvd.grouped_allreduce(own, op=hvd.Sum), backend.broadcast(own + odd, 1, "b")

    sums, copies = runner(mode)(exchange)(own, odd)
    for dtype, tensor, total, copy in zip(dtypes, own, sums, copies, strict=False):
        assert total.dtype == copy.dtype == dtype
        assert total.numpy().tolist() == [[1, 3, 5], [7, 9, 11]]
        assert copy.numpy().tolist() == [[1, 2, 3], [4, 5, 6]]
        assert tensor.numpy()[0, 0] == hvd.rank()
    assert copies[-2].numpy() and copies[-1].shape == (0, 2)


@modes("eager", "graph", "xla")
@pytest.mark.ranks(3, env=ENV)
def test_every_op_and_its_gradient(mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    ops = {
        hvd.Average: tf.reduce_mean,
        hvd.Sum: tf.reduce_sum,
        hvd.Min: tf.reduce_min,
        hvd.Max: tf.reduce_max,
        hvd.Product: tf.reduce_prod,
    }

    def own(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            results = [hvd.allreduce(x, op=op, prescale_factor=2, postscale_factor=3) for op in ops]
            losses = [result * values_of(10 + hvd.rank()) for result in results]
        return results, [tape.gradient(loss, x) for loss in losses]

    results, gradients = runner(mode)(own)(tf.constant(values_of(hvd.rank())))
    stack = tf.constant(np.stack(of_all_ranks()))
    for reduce, result, gradient in zip(ops.values(), results, gradients, strict=True):
        with tf.GradientTape() as tape:
            tape.watch(stack)
            expected = reduce(2 * stack, 0) * 3
            loss = expected * sum(of_all_ranks(lambda rank: values_of(10 + rank)))
        np.testing.assert_allclose(result, expected, rtol=1e-12)
        np.testing.assert_allclose(gradient, tape.gradient(loss, stack)[hvd.rank()], rtol=1e-12)


@modes("eager", "graph")
@pytest.mark.parametrize(
    "kind", ["broadcast", "allgather", "scalars", "reducescatter", "scattered_max", "alltoall"]
)
@pytest.mark.ranks(3, env=ENV)
def test_results_and_two_derivatives_equal_one_process(kind, mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    rank, shares = hvd.rank(), [slice(0, 2), slice(2, 4), slice(4, 5)]
    splits = [[0, 4, 1], [2, 2, 1], [5, 0, 0]]
    collective, reference = {
        "broadcast": (lambda x: hvd.broadcast(x, 1), lambda xs, r: xs[1]),
        "allgather": (
            lambda x: hvd.allgather(x[: 2 * rank]),
            lambda xs, r: tf.concat([x[: 2 * i] for i, x in enumerate(xs)], 0),
        ),
        "scalars": (
            lambda x: hvd.allgather(x[0, 0]),
            lambda xs, r: tf.stack([x[0, 0] for x in xs]),
        ),
        "reducescatter": (hvd.reducescatter, lambda xs, r: tf.reduce_mean(xs, 0)[shares[r]]),
        "scattered_max": (
            lambda x: hvd.reducescatter(x, op=hvd.Max, postscale_factor=2),
            lambda xs, r: 2 * tf.reduce_max(xs, 0)[shares[r]],
        ),
        "alltoall": (
            lambda x: hvd.alltoall(x, splits[rank])[0],
            lambda xs, r: tf.concat([tf.split(x, splits[i])[r] for i, x in enumerate(xs)], 0),
        ),
    }[kind]

    def derivatives(function, xs):
        with tf.GradientTape() as outer:
            outer.watch(xs)
            with tf.GradientTape() as inner:
                inner.watch(xs)
                results = function(xs)
                loss = sum(tf.reduce_sum(y**3) * (r + 1) for r, y in results.items())
            first = inner.gradient(loss, xs, unconnected_gradients="zero")
            penalty = sum(tf.reduce_sum(g**2) for g in first)
        return results, first, outer.gradient(penalty, xs, unconnected_gradients="zero")

    xs = of_all_ranks(lambda r: tf.constant(values_of(r)))
    own = runner(mode)(lambda x: derivatives(lambda xs: {rank: collective(xs[0])}, [x]))(xs[rank])
    whole = derivatives(lambda xs: {r: reference(xs, r) for r in range(3)}, xs)
    for got, expected in zip([own[0][rank], own[1][0], own[2][0]], whole, strict=True):
        np.testing.assert_allclose(got, expected[rank], rtol=1e-11)


@modes("eager", "graph", "xla")
@pytest.mark.ranks(2, env=ENV)
def test_indexed_slices_and_compression(mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    def exchange(values):
        sparse = tf.IndexedSlices(values, tf.range(hvd.rank() + 1) * 2, tf.constant([4, 2]))
        mixed = hvd.grouped_allreduce([sparse, values[0] / 3], compression=hvd.Compression.fp16)
        return *mixed, hvd.allreduce(sparse, op=hvd.Max)

    mean, dense, highest = runner(mode)(exchange)(tf.ones([hvd.rank() + 1, 2]) + hvd.rank())
    assert isinstance(mean, tf.IndexedSlices) == (mode != "xla")
    assert tf.convert_to_tensor(mean).numpy()[:, 0].tolist() == [1.5, 0, 1, 0]
    assert highest.numpy()[:, 0].tolist() == [2, 0, 2, 0]
    assert dense.dtype == tf.float32
    assert dense.numpy()[0] == (np.float16(1 / 3) + np.float16(2 / 3)) / 2


@modes("graph", "xla")
@pytest.mark.ranks(2, env=ENV)
def test_shapes_that_are_unknown_while_tracing(mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    def exchange(rows, anything):
        results = hvd.grouped_allreduce([rows, anything, 1.0], op=hvd.Sum)
        assert results[0].shape.as_list() == [None, 3]
        return results

    specs = [tf.TensorSpec([None, 3]), tf.TensorSpec(None)]
    traced = runner(mode)(exchange, input_signature=specs)
    for shape in (2, 3), (5, 3):
        rows, anything, scalar = traced(tf.ones(shape), tf.ones((2, *shape)))
        assert np.array_equal(rows, np.full(shape, 2))
        assert np.array_equal(anything, np.full((2, *shape), 2)) and scalar == 2


@pytest.mark.ranks(2, env=ENV)
def test_alltoall_tells_the_rows_and_divides_evenly():
    import tensorflow as tf

    import distopt.tensorflow as hvd

    rank = hvd.rank()
    evenly = tf.function(hvd.alltoall, input_signature=[tf.TensorSpec([None], tf.int32)])
    assert (
        evenly(tf.range(4) + 10 * rank).numpy().tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]
    )
    _, rows = hvd.alltoall(tf.range(3), tf.constant([rank, 3 - rank]))
    assert rows.numpy().tolist() == [[0, 1], [3, 2]][rank]


@modes("eager", "graph")
@pytest.mark.ranks(2, env=ENV)
def test_broadcast_variables(mode):
    import keras
    import tensorflow as tf

    import distopt.tensorflow as hvd

    rank = hvd.rank()
    variables = [tf.Variable([rank, 2.0]), tf.Variable(rank), keras.Variable(float(rank))]
    runner(mode)(lambda: hvd.broadcast_variables(variables, root_rank=1))()
    assert [v.numpy().tolist() for v in variables] == [[1, 2], 1, 1]

    differing = [tf.Variable(rank), tf.Variable(tf.zeros(rank + 1), name="bias")]
    with pytest.raises(hvd.MismatchError, match="shape of 'bias"):
        hvd.broadcast_(differing, 0)
    assert differing[0].numpy() == rank


@pytest.mark.ranks(2, env=ENV)
def test_bad_arguments_name_the_remedy():
    import tensorflow as tf

    import distopt.tensorflow as hvd

    x = tf.ones([3])
    compiled = tf.function(hvd.allgather, jit_compile=True)
    for error, text, call in [
        (TypeError, "numbers or bools", lambda: hvd.allreduce(tf.constant("text"))),
        (TypeError, "dense tensor", lambda: hvd.allreduce(tf.sparse.from_dense(x))),
        (TypeError, "dense tensor", lambda: hvd.grouped_allreduce([x, None])),
        (TypeError, "by keyword", lambda: hvd.allreduce(x, None, hvd.Sum)),
        (TypeError, "list of variables", lambda: hvd.broadcast_(tf.Variable(x), 0)),
        (TypeError, "only variables", lambda: hvd.broadcast_([x], 0)),
        (ValueError, "op=Max for 'any'", lambda: hvd.allreduce(x > 0)),
        (ValueError, "from 0 to 1", lambda: hvd.broadcast(x, 2)),
        (ValueError, "finite", lambda: hvd.allreduce(x, prescale_factor=np.nan)),
        (ValueError, "pass splits", lambda: hvd.alltoall(x)),
        (ValueError, "add up", lambda: hvd.alltoall(x, [1, 1])),
        (ValueError, "integers", lambda: hvd.alltoall(x, [1.5, 1.5])),
        (ValueError, "0-d tensor", lambda: hvd.alltoall(x[0])),
        (hvd.DistoptError, "outside the function that has jit_compile", lambda: compiled(x)),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert hvd.allreduce(x, op=hvd.Sum).numpy().tolist() == [2, 2, 2]


@pytest.mark.ranks(1, env=ENV)
def test_keras_is_distopt_keras():
    aliased = importlib.import_module("distopt.tensorflow.keras.callbacks")
    layers = importlib.import_module("distopt.tensorflow.keras.layers")

    assert aliased is distopt.keras.callbacks and distopt.tensorflow.keras is distopt.keras
    assert aliased.__name__ == aliased.__spec__.name == "distopt.keras.callbacks"
    assert layers.SyncBatchNormalization is distopt.keras.layers.SyncBatchNormalization
    assert distopt.tensorflow.SyncBatchNormalization is layers.SyncBatchNormalization
