import importlib

import numpy as np
import pytest

import distopt
from keras_libraries import assert_same_weights, in_every_keras

X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
Y = (X[:, :1] + X[:, 1:2] ** 2 > 0.5).astype("float32")


def set_up(library):
    return importlib.import_module(library), importlib.import_module("distopt.keras.callbacks")


def model_of(keras, optimizer, seed=0, built=True, **details):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((3,))] * built + [keras.layers.Dense(1, "sigmoid")])
    model.compile(optimizer, "binary_crossentropy", **details)
    return model


def optimizer_modules(keras):
    return [keras.optimizers, *([keras.optimizers.legacy] if keras.__name__ == "tf_keras" else [])]


def fit(model, *callbacks, rows=slice(None), **details):
    details = {"batch_size": 24, "shuffle": False, "verbose": 0, **details}
    return model.fit(X[rows], Y[rows], callbacks=list(callbacks), **details).history


@in_every_keras(2)
def test_broadcast_resumes_from_the_only_rank_that_has_state(library):
    import distopt.keras as hvd

    keras, callbacks = set_up(library)
    for optimizers in optimizer_modules(keras):
        reference = model_of(keras, optimizers.Adam(0.1), seed=1)
        fit(reference)
        model = model_of(keras, optimizers.Adam(0.1), seed=distopt.rank())
        if distopt.rank() == 1:
            fit(model)
        wrapped = hvd.DistributedOptimizer(model.optimizer, broadcast=False)
        model.compile(wrapped, "binary_crossentropy")
        own = slice(distopt.rank(), None, 2)
        fit(model, callbacks.BroadcastGlobalVariablesCallback(1), rows=own, epochs=2)
        fit(reference, epochs=2)
        assert_same_weights(model, reference, 1e-5)


@in_every_keras(2)
def test_broadcast_of_a_model_without_weights_leaves_local_variables(library):
    keras, callbacks = set_up(library)
    for built in False, distopt.rank() == 0, True:
        model = model_of(keras, keras.optimizers.SGD(0.0), seed=distopt.rank(), built=built)
        callback = callbacks.BroadcastGlobalVariablesCallback(0)
        if is_local := distopt.allreduce(np.array(built), op=distopt.Min):
            callback.register_local_var(model.weights[0])
        fit(model, callback)
        first, second = distopt.allgather(model.get_weights()[0][None])
        assert np.array_equal(first, second) != is_local


@in_every_keras(2)
def test_a_custom_loop_may_call_the_older_batch_hooks(library):
    keras, callbacks = set_up(library)
    model = model_of(keras, keras.optimizers.SGD(0.0), seed=distopt.rank())
    broadcast = callbacks.BroadcastGlobalVariablesCallback(1)
    broadcast.set_model(model)
    broadcast.on_batch_end(0)
    assert_same_weights(model, model_of(keras, keras.optimizers.SGD(0.0), seed=1), 0)

    warmup = callbacks.LearningRateWarmupCallback(1.0, warmup_epochs=1, steps_per_epoch=2)
    warmup.set_model(model)
    warmup.on_train_begin()
    warmup.on_batch_begin(0)
    assert model.optimizer.learning_rate.numpy() == 0.75


@in_every_keras(2)
def test_metrics_count_each_sample_once_wherever_the_callback_stands(library):
    keras, callbacks = set_up(library)

    def run(rows, validation, *more):
        metrics = ["accuracy", keras.metrics.AUC(name="auc")]
        model = model_of(keras, keras.optimizers.SGD(0.0), metrics=metrics)
        return fit(model, *more, rows=rows, validation_data=(X[validation], Y[validation]))

    rank, seen = distopt.rank(), {}
    extra = {"custom": rank + 1.0, "text": f"rank {rank}"} | ({"rare": 7} if rank else {})

    class Average(callbacks.MetricAverageCallback):
        def on_epoch_end(self, epoch, logs):
            logs.update(extra)
            super().on_epoch_end(epoch, logs)

    earlier = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.update(logs))
    shares = [(slice(0, 5), slice(3, 20)), (slice(5, 24), slice(20, 24))]
    history = run(*shares[rank], earlier, Average())
    for key, [value] in run(slice(0, 24), slice(3, 24)).items():
        assert seen[key] == history[key][0] == pytest.approx(value, rel=1e-6)
    assert (seen["custom"], seen["rare"], seen.pop("text")) == (1.5, 7, f"rank {rank}")
    assert distopt.allgather_object(seen) == [seen, seen]


@in_every_keras(2)
def test_ranks_stop_and_lower_the_rate_alike_and_rank_0_saves_the_best(library, tmp_path):
    keras, callbacks = set_up(library)
    scores = [[5, 4, 3, 2, 1, 0, 0], [5, 2, 4, 6, 8, 9, 9]][distopt.rank()]

    class Average(callbacks.MetricAverageCallback):
        def on_epoch_end(self, epoch, logs):
            super().on_epoch_end(epoch, logs.update(score=scores[epoch]) or logs)

    model = model_of(keras, keras.optimizers.SGD(1.0))
    path = tmp_path / f"rank{distopt.rank()}-epoch{{epoch}}.keras"
    history = fit(
        model,
        keras.callbacks.EarlyStopping("score", mode="min", patience=2),
        keras.callbacks.ReduceLROnPlateau("score", mode="min", patience=1, factor=0.5),
        callbacks.BestModelCheckpoint("score", mode="min", filepath=path),
        Average(),
        epochs=7,
    )
    assert history["score"] == [5, 3, 3.5, 4] and model.optimizer.learning_rate.numpy() == 0.25
    distopt.barrier()
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["rank0-epoch1", "rank0-epoch2"]


@in_every_keras(2)
def test_warmup_then_schedule_with_momentum_that_follows_the_rate(library):
    keras, callbacks = set_up(library)
    expected = [0.25, 0.3, 0.35, 0.4, 0.4, 0.4, 0.4 / 3, 0.4 / 3, 0.4 / 4, 0.4 / 4.5, 0.04, 0.04]
    for optimizers in optimizer_modules(keras):
        model = model_of(keras, optimizers.SGD(1.0, momentum=0.9))
        kernel, bias = (weight.astype(float) for weight in model.get_weights())
        history = fit(
            model,
            callbacks.LearningRateWarmupCallback(0.4, warmup_epochs=2),
            callbacks.LearningRateScheduleCallback(0.4, lambda e: 1 / e, 3, 4),
            callbacks.LearningRateScheduleCallback(0.4, lambda e: 1 / e, 4, 5, staircase=False),
            callbacks.LearningRateScheduleCallback(0.4, 0.1, start_epoch=5),
            batch_size=12,
            epochs=6,
        )
        np.testing.assert_allclose(history["lr"], expected[1::2], rtol=1e-6)
        # The textbook's SGD, whose velocity holds no rates.
        weights, velocity = np.vstack([kernel, bias]), 0
        for step, rate in enumerate(expected):
            rows = slice(12 * (step % 2), 12 * (step % 2) + 12)
            x = np.hstack([X[rows], np.ones((12, 1))])
            velocity = 0.9 * velocity + x.T @ (1 / (1 + np.exp(-x @ weights)) - Y[rows]) / 12
            weights = weights - rate * velocity
        np.testing.assert_allclose(np.vstack(model.get_weights()), weights, atol=2e-6)


@in_every_keras(1)
def test_bad_arguments_name_the_remedy(library):
    keras, callbacks = set_up(library)
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5)

    def begin(callback, optimizer=None):
        callback.set_model(model_of(keras, optimizer or keras.optimizers.SGD()))
        callback.set_params({"steps": None})
        callback.on_train_begin()

    constant = callbacks.LearningRateScheduleCallback(0.1, 1)
    for text, call in [
        ("pass steps_per_epoch", lambda: begin(callbacks.LearningRateWarmupCallback(0.1))),
        ("from 0 to 0", lambda: begin(callbacks.BroadcastGlobalVariablesCallback(1))),
        ("set its filepath", lambda: begin(callbacks.BestModelCheckpoint())),
        ("pass filepath=", lambda: callbacks.BestModelCheckpoint("best.keras")),
        ("initial_lr must be finite", lambda: callbacks.LearningRateWarmupCallback(np.nan)),
        ("end_epoch", lambda: callbacks.LearningRateScheduleCallback(0.1, 1, 3, 2)),
        *(
            ("has a schedule", lambda kind=optimizers.SGD: begin(constant, kind(schedule)))
            for optimizers in optimizer_modules(keras)
        ),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
