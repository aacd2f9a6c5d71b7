"""Scripts that have nothing of distopt but `init()` and the wrap."""

import csv
import importlib
import zipfile
from unittest import mock

import numpy as np
import pytest

import distopt.keras as dist
from distopt.base.log import logger
from keras_kits import (
    ON_TENSORFLOW,
    assert_close,
    assert_in_step,
    assert_same_on_all_ranks,
    data,
    kit_of,
    sampled,
)
from keras_libraries import array
from keras_scripts import assert_same_logs, compiled, fit, plain

pytestmark = pytest.mark.ranks(2)


@sampled("torch", "legacy")
def test_each_file_has_one_writer(family, tmp_path):
    kit, rank, saves, heard = kit_of(family), dist.rank(), [], []
    callbacks, model = kit.keras.callbacks, compiled(kit)

    class Talkative(callbacks.CSVLogger):
        def on_epoch_end(self, epoch, logs=None):
            heard.append(dist.allgather_object(epoch))
            super().on_epoch_end(epoch, logs)

    best = callbacks.ModelCheckpoint(str(tmp_path / "best.keras"), "loss", save_best_only=True)
    listed = [
        best,
        callbacks.ModelCheckpoint(str(tmp_path / f"own{rank}.keras")),
        callbacks.CSVLogger(str(tmp_path / ("log.csv" if rank else "./log.csv")), append=True),
        talkative := Talkative(str(tmp_path / "talk.csv"), append=True),
    ]
    save = model.save
    vars(model)["save"] = lambda path, **how: (saves.append(path), save(path, **how))
    history = fit(model, *dist.split(data(8)), epochs=2, callbacks=listed)
    assert [path.endswith("best.keras") for path in saves].count(True) == (0 if rank else 2)
    assert best.best == pytest.approx(min(history["loss"]))
    assert heard == [[0, 0], [1, 1]] and talkative.filename == str(tmp_path / "talk.csv")
    for name in "log.csv", "talk.csv":
        rows = csv.DictReader((tmp_path / name).read_text().splitlines())
        assert [float(row["loss"]) for row in rows] == pytest.approx(history["loss"])
    assert {path.stem for path in tmp_path.iterdir()} == {"best", "own0", "own1", "log", "talk"}


@sampled("torch")
def test_ranks_that_all_save_leave_whole_files(family, tmp_path):
    kit, model = kit_of(family), compiled(kit_of(family), kit_of(family).model())
    for _ in range(5):
        dist.barrier()
        model.save(str(tmp_path / "model.keras"))
        model.save_weights(str(tmp_path / "model.weights.h5"))
        assert zipfile.ZipFile(tmp_path / "model.keras").testzip() is None
        (loaded := kit.model(1)).load_weights(str(tmp_path / "model.weights.h5"))
        assert_close(loaded.weights, model.weights, 0)
    dist.barrier()
    assert len(list(tmp_path.iterdir())) == 2


@sampled("torch", "tf_keras")
def test_all_resume_from_a_common_backup(family, tmp_path):
    kit, whole = kit_of(family), data(9)

    def crash(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    def run(*more):
        model = compiled(kit, broadcast=False)  # as under Horovod's names
        callbacks = [kit.keras.callbacks.BackupAndRestore(str(tmp_path / "backup")), *more]
        return model, fit(model, *dist.split(whole), batch_size=2, epochs=4, callbacks=callbacks)

    with pytest.raises(InterruptedError):
        run(kit.keras.callbacks.LambdaCallback(on_epoch_begin=crash))
    (model, history), expected = run(), plain(kit)
    losses = fit(expected, *whole, batch_size=4, epochs=4)["loss"]
    assert_same_logs(history, {"loss": losses[2:]})
    assert_in_step(model.weights, expected.weights, 1e-5)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]

    local = kit.model()
    local.compile(dist.PartialDistributedOptimizer(kit.adam(), local_layers=local.layers[1]), "mse")
    with pytest.raises(dist.DistoptError, match="a folder for each rank"):
        fit(local, *whole, callbacks=[kit.keras.callbacks.BackupAndRestore(str(tmp_path))])


@sampled("torch")
def test_a_checkpoint_within_a_window_holds_all_ranks_passes(family, tmp_path):
    kit, whole, path = kit_of(family), data(12), str(tmp_path / "{epoch}.h5")
    path = path if family == "legacy" else path.replace(".h5", ".keras")
    expected = plain(kit)
    fit(expected, *whole, batch_size=12)
    for frequency, batches in ("epoch", 2), (3, 5):
        model, share = compiled(kit, accumulate=6), dist.split(whole)
        saving = kit.keras.callbacks.ModelCheckpoint(path, save_freq=frequency)
        fit(model, *(part[:batches] for part in share), batch_size=1, callbacks=[saving])
        model, saved = dist.load_model(path.format(epoch=1)), min(batches, 3)
        fit(model, *(part[saved:] for part in share), batch_size=1)
        assert_in_step(model.weights, expected.weights, 1e-5)


def classifier(kit):
    """Two outputs, with metrics that are no means."""

    class Share(kit.keras.metrics.Metric):
        def __init__(self, **options):
            super().__init__(name="share", **options)
            self.parts = [kit.keras.metrics.TruePositives(), kit.keras.metrics.FalseNegatives()]

        def update_state(self, y_true, y_pred, sample_weight=None):
            for part in self.parts:
                part.update_state(y_true, y_pred)

        def reset_state(self):
            for part in self.parts:
                part.reset_state()

        def result(self):
            return self.parts[0].result() / (1 + self.parts[1].result())

    x, metrics = kit.keras.Input((4,)), kit.keras.metrics
    outputs = [kit.layers.Dense(1, "sigmoid", name=name)(x) for name in "ab"]
    listed = [[metrics.AUC(name="auc"), metrics.TruePositives(name="hits")], [Share()]]
    return kit.seeded(kit.keras.Model(x, outputs)), ["binary_crossentropy"] * 2, listed


def labelled(samples, seed):
    x, y = data(samples, seed)
    return x, [np.float32(y[:, :1] > 0), np.float32(y[:, 1:] > 0)]


@sampled("torch")
def test_callbacks_decide_by_the_metrics_of_one_process(family):
    kit, whole, held_out = kit_of(family), labelled(15, 0), labelled(9, 1)

    def run(model, training, validation, batch):
        seen, hits, callbacks = {}, [], kit.keras.callbacks
        count = lambda _: hits.append(float(model.get_metrics_result()["a_hits"]))  # noqa: E731
        listed = [
            callbacks.LambdaCallback(on_train_end=seen.update, on_test_begin=count),
            callbacks.ReduceLROnPlateau(patience=1, min_delta=0.01),
            callbacks.EarlyStopping(patience=2, min_delta=0.01, restore_best_weights=True),
        ]
        how = {"epochs": 9, "batch_size": batch, "validation_data": validation}
        history = fit(model, *training, callbacks=listed, **how)
        assert seen["val_loss"] == pytest.approx(history["val_loss"][-1])
        # On torch, Keras itself logs validation's count in place of training's.
        return history if hasattr(model.optimizer, "flush") else history | {"a_hits": hits}

    model, losses, metrics = classifier(kit)
    compiled(kit, model, losses, compile={"metrics": metrics})
    expected, losses, metrics = classifier(kit)
    plain(kit, expected, losses, metrics=metrics)
    theirs = run(expected, whole, held_out, 16)
    assert len(theirs["loss"]) < 9
    assert_same_logs(run(model, dist.split(whole), dist.split(held_out), 8), theirs)
    assert_in_step(model.weights, expected.weights, 1e-5)

    wanted = expected.evaluate(*held_out, verbose=0, return_dict=True)
    assert_same_logs(dist.evaluate(model, *dist.split(held_out), verbose=0), wanted)
    assert_same_logs(dist.evaluate(model, *held_out, verbose=0), wanted)
    if dist.rank() == 0:
        assert model.evaluate(*held_out, verbose=0, return_dict=True) == pytest.approx(wanted, 1e-4)
        model.predict(held_out[0], verbose=0)
        kit.seeded(model, 1)
    with pytest.raises(dist.MismatchError, match="different weights"):
        dist.evaluate(model, *held_out, verbose=0)


@sampled("torch", "legacy")
def test_a_metric_that_assigns_its_score_is_not_added_up(family):
    kit, whole = kit_of(family), labelled(16, 0)

    class Score(kit.keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="score")
            self.inner = kit.keras.metrics.MeanAbsoluteError()
            self.score = self.add_weight(name="score", shape=(), initializer="zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.score.assign(self.inner(y_true, y_pred))

        def result(self):
            return self.score.value if family == "jax" else self.score

    model, losses, _ = classifier(kit)
    compiled(kit, model, losses, compile={"metrics": [[Score()], []], "run_eagerly": True})
    wanted = model.evaluate(*whole, verbose=0, return_dict=True)["a_score"]
    assert fit(model, *dist.split(whole))["a_score"] == pytest.approx([wanted])


@sampled("torch")
def test_one_rank_may_resume_or_validate_for_all_with_kerass_own_list(family):
    kit, whole, held_out = kit_of(family), data(8), data(5, 1)
    model, history = compiled(kit), kit.keras.callbacks.History()
    listed = kit.keras.callbacks.CallbackList([history], model=model)
    validation = held_out if dist.rank() == 1 else None
    how = {"epochs": 5, "initial_epoch": 0 if dist.rank() else 3}
    fit(model, *dist.split(whole), validation_data=validation, callbacks=listed, **how)
    assert_same_logs(history.history, fit(plain(kit), *whole, epochs=2, validation_data=held_out))
    assert listed.callbacks == [history]


@sampled("torch", "tensorflow", "tf_keras")
def test_ranks_draw_noise_of_their_own_and_the_same_in_each_run(family):
    kit, ones, rank = kit_of(family), np.ones((2, 64), "f"), dist.rank()
    draw = kit.keras.random.normal if kit.is_keras3 else kit.tf.random.normal

    class Probe(kit.layers.Layer):
        """Keeps what its layer, which it creates late, has drawn."""

        def __init__(self, create):
            super().__init__()
            self.create = create

        def build(self, shape):
            self.inner = self.create()
            self.drawn = self.add_weight(shape=(2, 64), initializer="zeros", name="drawn")

        def call(self, x):
            return x + 0 * x * self.drawn[0, 0] + self.drawn * self.inner(ones, training=True)

    makers = [
        lambda: kit.layers.Dropout(0.5),
        lambda: kit.layers.Dropout(0.5, seed=3),
        lambda: kit.layers.GaussianNoise(1.0),
    ]
    if family != "jax":
        makers.append(lambda: lambda x, training: draw(x.shape))

    def run():
        kit.keras.utils.set_random_seed(1337)
        probes = [Probe(create) for create in makers]
        model = kit.keras.Sequential(probes)
        optimizer = dist.PartialDistributedOptimizer(kit.optimizers.SGD(), local_layers=probes)
        model.compile(optimizer, "mse")
        fit(model, ones, 0 * ones, epochs=2)
        later = [array(probe.inner(ones, training=True)) for probe in probes[:3]]
        return [probe.drawn.numpy() for probe in probes] + later

    first = run()
    for ours, theirs in zip(first, dist.allgather_object(first)[1 - rank], strict=True):
        assert not np.allclose(ours, theirs)
    assert len(set(dist.allgather_object(np.random.random()))) == 1
    if family in ON_TENSORFLOW:
        dist.split(kit.tf.data.Dataset.range(9).shuffle(9))  # which refuses different seeds
    if family == "torch":
        assert (
            len(set(dist.allgather_object(float(importlib.import_module("torch").rand(()))))) == 1
        )
    if family in ("torch", "jax"):
        np.testing.assert_array_equal(first, run())


@sampled("tensorflow", "tf_keras", of=ON_TENSORFLOW)
def test_kerass_synchronized_batch_normalization_covers_all_ranks(family, tmp_path):
    kit, whole = kit_of(family), data(9)

    def create():
        norm = kit.layers.BatchNormalization(momentum=0.5, synchronized=True)
        layers = [kit.keras.Input((4,)), kit.layers.Dense(3, "tanh"), norm, kit.layers.Dense(2)]
        model = kit.keras.Sequential(layers)
        kit.seeded(layers[1]), kit.seeded(layers[3])
        return model

    model, expected = compiled(kit, create()), plain(kit, create())
    fit(model, *dist.split(whole), batch_size=3, epochs=2)
    if dist.rank() == 0:
        fit(expected, *whole, batch_size=6, epochs=2)
        assert_close(model.weights, expected.weights, 1e-5)
        model.save(path := str(tmp_path / "model.keras"))
        assert b"SyncBatch" not in zipfile.ZipFile(path).read("config.json")
    assert_same_on_all_ranks(model.weights)

    layer = kit.layers.BatchNormalization(momentum=0.0, synchronized=True)
    x, mask = whole[0].reshape(9, 2, 2), whole[1] > 0
    layer(dist.split(x), training=True, mask=kit.tf.constant(dist.split(mask)))
    np.testing.assert_allclose(layer.get_weights()[2:], [x[mask].mean(0), x[mask].var(0)], 1e-5)


@sampled("jax", "legacy")
def test_a_model_that_has_lost_its_distributed_optimizer_is_refused(family, tmp_path):
    kit, whole, path = kit_of(family), data(8), str(tmp_path / "model.h5")
    path = path.replace(".h5", ".keras") if kit.is_keras3 else path
    model, share = compiled(kit), dist.split(whole)
    fit(model, *share)
    model.save(path)
    loaded, before = kit.keras.models.load_model(path), model.get_weights()
    plain(kit, model)
    for each, words in (model, "to every compile"), (loaded, "distopt.keras.load_model"):
        for train in (
            lambda each=each: fit(each, *share),
            lambda each=each: fit(each, (batch for batch in [tuple(share)] * 3)),
            lambda each=each: each.train_on_batch(*share),
        ):
            with pytest.raises(dist.DistoptError, match=words):
                train()
        np.testing.assert_array_equal(each.get_weights()[0], before[0])
    fit(model, *whole)
    assert_same_on_all_ranks(model.weights)
    if dist.rank() == 0:
        fit(model, *share)
    dist.barrier()

    model.trainable = False
    others = [compiled(kit), kit.keras.Sequential([model, kit.layers.Dense(2)])]
    if kit.is_keras3:
        others.append(kit.keras.models.load_model(path, compile=False))
    for other in others:
        with pytest.raises(dist.DistoptError, match="its optimizer is not distributed"):
            fit(plain(kit, other), *share)
    fit(plain(kit), *share)


@sampled("tf_keras", of=ON_TENSORFLOW)
def test_preprocessing_that_differs_between_ranks_is_refused(family):
    kit, rank = kit_of(family), dist.rank()
    layers, texts = kit.layers, ["good good bad", "bad bad good"]

    def adapted(layer, values):
        layer.adapt(values)
        return layer

    def train(layer, x):
        inputs = kit.keras.Input((1,), dtype=(x := kit.tf.constant(x)).dtype.name)
        model = kit.keras.Model(inputs, layers.Dense(1)(layer(inputs)))
        fit(compiled(kit, model), x, np.ones(len(x)))

    for words, layer, x in [
        ("vocabulary", adapted(layers.TextVectorization(output_mode="count"), [texts[rank]]), "a"),
        ("vocabulary", layers.IntegerLookup(vocabulary=[1, 2 + rank], output_mode="count"), 1),
        ("bin boundaries", layers.Discretization([0.0, 1.0 + rank], output_mode="count"), 1.0),
        ("mean", layers.Normalization(mean=float(rank), variance=1.0), 1.0),
    ]:
        with pytest.raises(dist.MismatchError, match=f"the {words} of the layer"):
            train(layer, [[x]])
    train(adapted(layers.TextVectorization(output_mode="tf_idf"), texts), [[texts[rank]]])


@sampled("tensorflow")
def test_a_vocabulary_outside_the_model_is_compared_too(family):
    kit, whole = kit_of(family), data(4)
    model, lookup = compiled(kit), kit.layers.IntegerLookup()
    lookup.adapt(np.array([1, 2, 1 + dist.rank()]))
    with pytest.raises(dist.MismatchError, match="the vocabulary of the layer"):
        fit(model, *dist.split(whole))
    lookup.set_vocabulary(dist.broadcast_object(lookup.get_vocabulary()))
    fit(model, *dist.split(whole))
    lookup = kit.layers.IntegerLookup(vocabulary=[1, 2 + dist.rank()])
    with pytest.raises(dist.MismatchError, match="the vocabulary of the layer"):
        fit(model, *dist.split(whole))


@sampled("torch", "tf_keras")
def test_the_same_data_on_all_ranks_gets_one_warning(family):
    kit, whole = kit_of(family), data(8)
    same_data = importlib.import_module("distopt.training.same_data")

    def warnings(*data, **options):
        same_data._warned.clear()
        layers = [kit.keras.Input((4,)), kit.layers.Dropout(0.5), kit.layers.Dense(2)]
        model = compiled(kit, kit.keras.Sequential(layers), compile={"run_eagerly": True})
        with mock.patch.object(logger, "warning") as warn:
            fit(model, *data, epochs=1, **options)
        assert kit.iterations(model.optimizer) == 2
        return sum(dist.allgather_object(sum("same data" in c[0][0] for c in warn.call_args_list)))

    assert warnings(*whole, batch_size=4, shuffle=True) == 1
    assert warnings(*dist.split(whole), batch_size=2) == 0
    assert warnings(batch for batch in [tuple(whole)] * 2) == 1
    assert warnings(batch for batch in [tuple(dist.split(whole))] * 2) == 0
