"""Losses that are means over different items, against one process on the whole batch."""

import functools
import importlib
import json

import numpy as np
import pytest

import distopt.keras as dist
from keras_kits import KERAS3, ON_TENSORFLOW, assert_in_step, data, kit_of, sampled
from keras_scripts import assert_same_logs, compiled, fit, plain

pytestmark = pytest.mark.ranks(2)

TOKENS, LABELS = np.random.default_rng(0).integers(1, 5, (2, 7, 5))
TOKENS[np.arange(5) >= np.array([5, 1, 4, 2, 3, 1, 5])[:, None]] = 0
SOME_LABELS = np.where(np.arange(5) < np.array([1, 1, 2, 2, 1, 1, 4])[:, None], LABELS, -1)


def tagger(kit, heads, pooled=False, base=None, **options):
    inputs = kit.keras.Input((5,), dtype="int32")
    hidden = kit.layers.Embedding(5, 3, mask_zero=True)(inputs)
    outputs = [kit.layers.Dense(5, name=f"head{i}", **options)(hidden) for i in range(heads)]
    if pooled:
        mean = kit.layers.GlobalAveragePooling1D()(hidden)
        outputs.append(kit.layers.Dense(1, name="pooled")(mean))
    return kit.seeded((base or kit.keras.Model)(inputs, outputs))


def entropy(kit):
    return kit.keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1)


def compare(kit, create, losses, targets, passes=1, **options):
    model = compiled(
        kit, create(), losses, kit.optimizers.SGD(0.5), accumulate=passes, compile=options
    )
    expected = plain(kit, create(), losses, kit.optimizers.SGD(0.5), **options)
    ours = fit(model, *dist.split((TOKENS, targets)), batch_size=4 // passes, epochs=2)
    theirs = fit(expected, TOKENS, targets, epochs=2)
    assert_in_step(model.weights, expected.weights, 1e-5)
    return ours, theirs


@sampled("torch", "jax", "tf_keras")
def test_outputs_with_different_masks_beside_regularizers(family):
    kit = kit_of(family)
    penalties = {"activity_regularizer": "l2", "kernel_regularizer": "l1"}
    losses, targets = [entropy(kit), entropy(kit), "mse"], [LABELS, SOME_LABELS, LABELS[:, :1] / 4]
    create = lambda: tagger(kit, 2, True, **penalties)  # noqa: E731
    assert_same_logs(*compare(kit, create, losses, targets, loss_weights=[1.0, 0.3, 0.2]))


@sampled("torch")
def test_a_compute_loss_of_ones_own(family):
    kit = kit_of(family)
    loss = entropy(kit)

    class Own(kit.keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            first = super().compute_loss(x, y, y_pred, sample_weight)
            return first + 2 * loss(y[1], y_pred[0])

    compare(kit, lambda: tagger(kit, 2, base=Own), [entropy(kit)] * 2, [LABELS, SOME_LABELS])


@sampled("torch")
def test_a_window_weighs_outputs_with_equal_masks_and_refuses_others(family):
    kit = kit_of(family)
    losses = [entropy(kit), entropy(kit)]
    compare(kit, lambda: tagger(kit, 2, kernel_regularizer="l2"), losses, [SOME_LABELS] * 2, 2)
    for options, other in ({"activity_regularizer": "l2"}, LABELS), ({}, SOME_LABELS):
        model = compiled(kit, tagger(kit, 2, **options), losses, accumulate=2)
        with pytest.raises(Exception, match="means over different items"):
            fit(model, TOKENS, [LABELS, other])


@sampled("torch")
def test_a_loss_of_any_name_counts_its_positions(family):
    kit, (x, y) = kit_of(family), data(8)

    def create():
        return kit.seeded(kit.keras.Sequential([kit.keras.Input((None, 4)), kit.layers.Dense(2)]))

    def per_sample_crossentropy(y_true, y_pred):
        return kit.keras.losses.log_cosh(y_true[:, 0], y_pred[:, 0])

    part = [slice(2), slice(2, 8)][dist.rank()]
    for loss, rows in ("huber", slice(None)), (per_sample_crossentropy, np.array([[0], [2]])):
        model = compiled(kit, create(), loss, kit.optimizers.SGD(0.5))
        expected = plain(kit, create(), loss, kit.optimizers.SGD(0.5))
        fit(model, x[None, part], y[None, part])
        fit(expected, *(whole[rows].reshape(-1, *whole[rows].shape[-2:]) for whole in (x, y)))
        assert_in_step(model.weights, expected.weights)


@sampled("torch", of=KERAS3)
def test_the_parts_of_a_multi_optimizer_may_be_wrapped_one_by_one(family):
    kit, whole = kit_of(family), data(5)

    def train(wrap, samples):
        model, optimizers = kit.model(), kit.optimizers
        parts = optimizers.OptimizerMap(wrap(optimizers.SGD(0.5)), {".*bias": wrap(kit.adam())})
        fit(plain(kit, model, optimizer=optimizers.MultiOptimizer(parts)), *samples)
        return model.weights

    assert_in_step(train(dist.DistributedOptimizer, dist.split(whole)), train(lambda o: o, whole))


@sampled("torch", "jax", "tensorflow")
def test_one_masked_output_counts_each_token_once(family):
    kit = kit_of(family)
    create = lambda: tagger(kit, 1, kernel_regularizer="l2")  # noqa: E731
    compare(kit, create, entropy(kit), SOME_LABELS)


@sampled("torch", "jax", "tf_keras")
def test_a_step_of_equal_batches_is_one_collective(family, tmp_path):
    kit, path = kit_of(family), tmp_path / "trace.json"
    model, (x, y) = compiled(kit), dist.split(data(24))
    fit(model, x, y, batch_size=3)
    dist.start_timeline(path)
    fit(model, x, y, batch_size=3)
    dist.allgather_object(None)
    dist.stop_timeline()
    if dist.rank() == 0:
        events = [e for e in json.loads(path.read_text()) if e["name"] == "NEGOTIATE_ALLREDUCE"]
        names = [event["args"]["tensor"] for event in events if event["pid"] == 0]
        assert names.count("allreduce.gradients") == 4
        assert "allreduce.batch sizes" not in names


@sampled("torch", "tf_keras", of=("torch", "tensorflow", "tf_keras"))
def test_a_layer_of_the_scripts_own_may_mix_the_ranks_of_uneven_batches(family):
    kit, (x, y) = kit_of(family), data(7)
    adapter = importlib.import_module(f"distopt.{'torch' if family == 'torch' else 'tensorflow'}")
    ops = kit.keras.ops if kit.is_keras3 else kit.keras.backend

    def create(add_up):
        class AddTotal(kit.layers.Layer):
            def call(self, inputs, training=False):
                total = ops.sum(inputs, axis=0)
                return inputs + (add_up(total) if training else total) / 7

        layers = [kit.layers.Dense(3), AddTotal(), kit.layers.Dense(2)]
        return kit.seeded(kit.keras.Sequential([kit.keras.Input((4,)), *layers]))

    add_up = functools.partial(adapter.allreduce, op=dist.Sum)
    if family != "torch":  # whose trace then hides the collective from later steps
        add_up = kit.tf.function(add_up)
    model = compiled(kit, create(add_up), compile={"run_eagerly": True})
    expected = plain(kit, create(lambda total: total))
    fit(model, *dist.split((x, y)), batch_size=4, epochs=2)
    fit(expected, x, y, epochs=2)
    assert_in_step(model.weights, expected.weights, 1e-5)


@sampled("torch", "jax", "tensorflow")
@pytest.mark.parametrize("passes", [1, 2])
def test_a_rank_without_items_may_have_nan_gradients(family, passes):
    kit, rank = kit_of(family), dist.rank()
    variables = [kit.variable(np.zeros((2, 1)), "float32", name) for name in "ab"]
    optimizer = dist.DistributedOptimizer(kit.optimizers.SGD(1.0), accumulate=passes)
    gradients = [np.full((2, 1), np.nan if rank else 3, "f")] * 2
    if hasattr(kit, "tf"):
        gradients[1] = kit.tf.IndexedSlices(*map(kit.tf.constant, (gradients[1], [0, 1], [2, 1])))
    step = kit.stepper(optimizer, variables, "graph")
    for _ in range(passes):
        step(gradients, weight=0 if rank else 4)
    assert [variable.numpy().tolist() for variable in variables] == [[[-3], [-3]]] * 2


@sampled("torch", "tf_keras", of=["torch", *ON_TENSORFLOW])  # JAX cannot select by a mask
def test_a_loss_over_some_of_the_samples(family):
    kit, (x, y) = kit_of(family), data(8)
    y[[0, 2, 4]] = 0

    def of_the_labelled(true, predicted):
        return ((true - predicted) ** 2)[true != 0]

    model = compiled(kit, kit.model(), of_the_labelled, kit.optimizers.SGD(0.5))
    expected = plain(kit, kit.model(), of_the_labelled, kit.optimizers.SGD(0.5))
    fit(model, *dist.split((x, y)), batch_size=4)
    fit(expected, x, y, batch_size=8)
    assert_in_step(model.weights, expected.weights, 1e-5)
