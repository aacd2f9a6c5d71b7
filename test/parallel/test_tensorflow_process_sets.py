"""Process sets in TensorFlow's collectives and tape, and the queries that graphs make."""

import numpy as np
import pytest

import distopt
from tensorflow_modes import ENV, modes, runner


def values_of(rank):
    return np.random.default_rng(rank).uniform(0.5, 2, (4, 2))


@modes("eager", "graph")
@pytest.mark.ranks(3, env=ENV)
def test_every_collective_and_its_gradient_in_disjoint_sets(mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    sets = [hvd.add_process_set([0]), hvd.add_process_set([1, 2])]
    own = sets[hvd.rank() > 0]
    here, among = own.rank(), {"process_set": own}
    share = lambda whole, r: tf.split(whole, own.size())[r]  # noqa: E731
    cases = [
        (lambda x: hvd.allreduce(x, **among), lambda xs, r: tf.reduce_mean(xs, 0)),
        (lambda x: hvd.allreduce(x, op=hvd.Max, **among), lambda xs, r: tf.reduce_max(xs, 0)),
        (lambda x: hvd.broadcast(x, own.ranks[-1], **among), lambda xs, r: xs[-1]),
        (
            lambda x: hvd.grouped_allgather([x[:1], x], **among)[1],
            lambda xs, r: tf.concat(xs, 0),
        ),
        (
            lambda x: hvd.grouped_reducescatter([x, 2 * x], **among)[1],
            lambda xs, r: share(2 * tf.reduce_mean(xs, 0), r),
        ),
        (
            lambda x: hvd.alltoall(x, **among),
            lambda xs, r: tf.concat([share(x, r) for x in xs], 0),
        ),
    ]

    def differentiate(collective, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = collective(x)
            loss = tf.reduce_sum(result**2) * (here + 1)
        return result, tape.gradient(loss, x)

    xs = [tf.constant(values_of(rank)) for rank in own.ranks]
    outcomes = runner(mode)(lambda x: [differentiate(ours, x) for ours, _ in cases])(xs[here])
    for (_, reference), (result, gradient) in zip(cases, outcomes, strict=True):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            loss = sum(tf.reduce_sum(reference(xs, r) ** 2) * (r + 1) for r in range(own.size()))
        expected = tape.gradient(loss, xs, unconnected_gradients="zero")[here]
        np.testing.assert_allclose(result, reference(xs, here), rtol=1e-12)
        np.testing.assert_allclose(gradient, expected, rtol=1e-12)


@modes("graph", "xla")
@pytest.mark.ranks(3, env=ENV)
def test_queries_are_read_as_the_graph_runs_and_a_graph_keeps_to_its_ranks(mode):
    import tensorflow as tf

    import distopt.tensorflow as hvd

    rank, pair = hvd.rank(), hvd.add_process_set([0, 2])
    number = pair.process_set_id

    @runner(mode)
    def place():
        sizes = [hvd.size_op(), hvd.local_size_op(), hvd.size_op(number, name="members")]
        return tf.stack([hvd.rank_op(), hvd.local_rank_op(), *sizes])

    @runner(mode)
    def total(x):
        return hvd.allreduce(x, op=hvd.Sum, process_set=pair)

    included = runner(mode)(lambda: hvd.process_set_included_op(number))
    guarded = runner(mode)(lambda x: tf.cond(included() == 1, lambda: total(x), lambda: -x))
    one = tf.constant(1.0)
    assert place().numpy().tolist() == [rank, rank, 3, 3, 2]
    assert guarded(one) == [2, -1, 2][rank]
    if rank == 1:
        with pytest.raises(tf.errors.InvalidArgumentError, match="Rank 1 is not in"):
            total(one)
    else:
        assert total(one) == 2

    hvd.remove_process_set(pair)
    assert included() == hvd.PROCESS_SET_ERROR_UNKNOWN_SET
    with pytest.raises(tf.errors.InvalidArgumentError, match="process_set_id must be one of"):
        place()
    assert hvd.add_process_set([1]).process_set_id == number
    assert place()[-1] == 1 and included() == int(rank == 1) == hvd.process_set_included_op(number)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"no process set of .*\[0, 2\]"):
        total(one)
    hvd.add_process_set([0, 2])
    assert rank == 1 or total(one) == 2


@modes("eager", "graph")
@pytest.mark.ranks(3, env=ENV)
def test_a_partial_tape_over_a_set_and_then_an_optimizer_over_all(mode):
    import keras
    import tensorflow as tf

    import distopt.tensorflow as hvd

    rank, pair = hvd.rank(), hvd.add_process_set([1, 2])
    shared, table = keras.Variable([0.0]), keras.Variable([0.0, 0.0, 0.0])
    layer = keras.layers.Dense(rank + 1, use_bias=False)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), None, False, broadcast=False)

    @runner(mode)
    def step(x):
        tape = hvd.PartialDistributedGradientTape(
            tf.GradientTape(), groups=2, process_set=pair, local_layers=layer
        )
        with tape:
            loss = tf.reduce_sum(layer(x[None])) + x * (shared + tf.gather(table.value, [rank]))
        local, others = tape.get_local_and_global_gradients(loss, [shared, layer.kernel, table])
        optimizer.apply_gradients([(others[0][1], shared)])
        return [gradient for _, gradient in local + others]

    kernel, dense, sparse = step(tf.constant([[3.0], [6.0], [12.0]][rank]))
    assert kernel.numpy().tolist() == [[[3], [3, 3], [6, 6, 6]][rank]]
    assert dense.numpy() == (9 if rank else 3)
    assert isinstance(sparse, tf.IndexedSlices)
    assert tf.convert_to_tensor(sparse).numpy().tolist() == ([0, 3, 6] if rank else [3, 0, 0])
    assert shared.numpy() == -(3 + 9 + 9) / 3


@pytest.mark.ranks(3, env=ENV)
def test_variables_and_objects_come_from_a_global_root():
    import tensorflow as tf

    import distopt.tensorflow as hvd

    rank, pair = hvd.rank(), distopt.add_process_set([1, 2])
    variable = tf.Variable(rank)
    with pytest.raises(ValueError, match="rank of the whole job"):
        hvd.broadcast_([variable], 0, process_set=pair)
    if rank == 0:
        with pytest.raises(ValueError, match="Rank 0 is not in"):
            hvd.allreduce(1.0, process_set=pair)
        return
    hvd.broadcast_variables([variable], 2, pair)
    assert variable.numpy() == 2
    assert hvd.broadcast_object(rank, 1, None, "name", pair) == 1
    assert hvd.broadcast_object_fn(2, process_set=pair)(rank) == 2
    assert hvd.allgather_object(rank, None, "name", pair) == [1, 2]
