"""`split` gives every element to one rank."""

import collections
import functools
import importlib
import pickle
import time

import numpy as np
import pytest

import distopt.keras as dist
from keras_kits import ON_TENSORFLOW, assert_in_step, data, families, kit_of, sampled
from keras_scripts import compiled, fit, plain

pytestmark = pytest.mark.ranks(3)
Pair = collections.namedtuple("Pair", "x y")


def together(share):
    return sorted(int(element) for part in dist.allgather_object(list(share)) for element in part)


@families("torch")
def test_arrays_keep_their_structure(family):
    torch, rows = importlib.import_module("torch"), np.arange(8)
    whole = {"a": Pair([rows, torch.arange(8)], None), "b": list(range(8))}
    share = dist.split(whole)
    assert share["a"].y is None
    for part in (*share["a"].x, share["b"], dist.split(iter(range(8)))):
        assert list(part) == list(range(dist.rank(), 8, 3))
    dataset = torch.utils.data.TensorDataset(torch.arange(8))
    assert together(row for [row] in dist.split(dataset)) == list(rows)
    pair = dist.add_process_set([0, 2])
    assert len(dist.split(rows, process_set=pair)) == [4, 8, 4][dist.rank()]

    with pytest.raises(ValueError, match=r"different lengths, \[8, 7\]"):
        dist.split((rows, rows[1:]))
    with pytest.raises(dist.MismatchError, match="different arrays"):
        dist.split(np.roll(rows, dist.rank()))
    for wrong in "text", 3, torch.utils.data.DataLoader(dataset):
        with pytest.raises(TypeError, match=f"not {type(wrong).__name__}"):
            dist.split(wrong)


@families("tensorflow")
def test_a_dataset_must_have_one_order_on_all_ranks(family):
    tf = kit_of(family).tf
    tf.random.set_seed(None)
    share = dist.split(tf.data.Dataset.range(10).shuffle(10, seed=5))
    epochs = [list(share.as_numpy_iterator()) for _ in range(2)]
    assert epochs[0] != epochs[1] and list(map(together, epochs)) == [list(range(10))] * 2
    with pytest.raises(ValueError, match="without a seed"):
        dist.split(tf.data.Dataset.range(10).shuffle(10).batch(2))
    nested = lambda seed: lambda _: tf.data.Dataset.range(4).shuffle(4, seed)  # noqa: E731
    dist.split(tf.data.Dataset.range(2).flat_map(nested(1)))
    with pytest.raises(ValueError, match="without a seed"):
        dist.split(tf.data.Dataset.range(2).flat_map(nested(None)))
    with pytest.raises(dist.MismatchError, match="different seeds"):
        dist.split(tf.data.Dataset.range(10).shuffle(10, seed=dist.rank() + 1))


@families("tensorflow")
def test_fit_refuses_a_shuffle_that_is_out_of_step_and_a_rank_without_samples(family):
    kit, whole = kit_of(family), data(7)
    create = lambda: kit.tf.data.Dataset.from_tensor_slices(tuple(whole)).shuffle(7, 1)  # noqa: E731
    model, expected = compiled(kit, compile={"run_eagerly": True}), plain(kit)
    share, dataset = dist.split(create()).batch(1), create().batch(3)
    assert len(share) == [3, 2, 2][dist.rank()]
    for _ in range(2):
        fit(model, share, epochs=2)
        fit(expected, dataset, epochs=2)
    assert_in_step(model.weights, expected.weights, 1e-5)
    if dist.rank() == 0:
        next(iter(share))
    with pytest.raises(dist.MismatchError, match="more often than others"):
        fit(model, share)
    with pytest.raises(dist.DistoptError, match="Rank 2 has no samples"):
        fit(model, *dist.split(data(2)))


@sampled("tf_keras", of=ON_TENSORFLOW)
def test_fit_on_a_dataset_of_unknown_length(family):
    kit, whole = kit_of(family), data(13)
    model, expected = compiled(kit), plain(kit)
    dataset = kit.tf.data.Dataset.from_tensor_slices(tuple(whole)).filter(lambda *_: True)
    fit(model, dist.split(dataset).batch(2), epochs=2)
    fit(expected, *whole, batch_size=6, epochs=2)
    assert_in_step(model.weights, expected.weights, 1e-5)


@sampled("torch")
def test_fit_on_a_pydataset(family):
    kit, (x, y), ends = kit_of(family), data(7), []

    class Batches(kit.keras.utils.Sequence):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return x[2 * index : 2 * index + 2], y[2 * index : 2 * index + 2]

        def on_epoch_end(self):
            ends.append(np.random.random())

    model, expected, share = compiled(kit), plain(kit), dist.split(Batches())
    np.random.seed(dist.rank())
    fit(model, share, epochs=2)
    fit(expected, x, y, batch_size=6, epochs=2)
    assert_in_step(model.weights, expected.weights, 1e-5)
    assert dist.allgather_object(ends) == [ends] * 3
    assert len(set(ends)) >= 2 and len(share) == [2, 1, 1][dist.rank()]
    if kit.is_keras3:
        whole = kit.keras.utils.PyDataset(workers=3)
        assert pickle.loads(pickle.dumps(dist.split(whole))).workers == 3


@families("tensorflow")
def test_a_dataset_that_gives_its_elements_as_they_are_done(family):
    tf = kit_of(family).tf
    rows, (options := tf.data.Options()).deterministic = tf.data.Dataset.range(12), False

    def slowly(row):
        tf.numpy_function(lambda row: time.sleep(0.02 * (row % 4 == dist.rank())), [row], [])
        return row

    share = dist.split(rows.with_options(options).map(slowly, 4))
    assert together(share) == list(range(12))
    with pytest.raises(ValueError, match="deterministic=False"):
        dist.split(rows.map(slowly, 4, deterministic=False))
    mixed = functools.partial(rows.interleave, tf.data.Dataset.from_tensors, num_parallel_calls=2)
    assert together(dist.split(mixed())) == list(range(12))
    with pytest.raises(ValueError, match="deterministic=False"):
        dist.split(mixed(deterministic=False))

    kit, (x, y) = kit_of(family), data(12)
    batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(2)
    with pytest.raises(ValueError, match="An option sets deterministic=False"):
        fit(compiled(kit), dist.split(batches.map(lambda *pair: pair, 4)).with_options(options))
    with pytest.raises(ValueError, match="An option sets deterministic=False"):
        dist.evaluate(compiled(kit), dist.split(mixed()).with_options(options))
    model, expected = compiled(kit), plain(kit)
    in_order = batches.interleave(lambda *pair: batches.from_tensors(pair), 1, 1, 1, True)
    fit(model, dist.split(in_order).with_options(options))
    fit(expected, x, y, batch_size=2 * dist.size())
    assert_in_step(model.weights, expected.weights, 1e-5)


@families("torch")
def test_ranks_shuffle_equally_often_whatever_their_last_execution(family):
    kit, (x, y), ends = kit_of(family), data(7), []

    class Rows(kit.keras.utils.PyDataset):
        num_batches = 7

        def __getitem__(self, index):
            return x[index : index + 1], y[index : index + 1]

        def on_epoch_end(self):
            ends.append((np.random.random(), importlib.import_module("torch").rand(()).item()))

    model = compiled(kit, compile={"steps_per_execution": 2})
    stop = kit.keras.callbacks.TerminateOnNaN()
    model.fit(dist.split(Rows()), epochs=2, verbose=0, callbacks=[stop])
    assert ends and dist.allgather_object(ends) == [ends] * 3
