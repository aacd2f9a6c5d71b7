"""Trains a classifier by the steps of Horovod's guide for Keras, and resumes it from a file."""

import horovod.tensorflow.keras as hvd
import pictures
from tensorflow import keras


def new_model():
    layers = [keras.Input((8, 8)), keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.Adam(rate), backward_passes_per_step=1, average_aggregated_gradients=True
    )
    model = keras.Sequential(layers)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def fit(model, epoch):
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(initial_lr=rate, warmup_epochs=1),
        hvd.callbacks.LearningRateScheduleCallback(initial_lr=rate, multiplier=0.5, start_epoch=1),
    ]
    if hvd.rank() == 0:
        callbacks.append(keras.callbacks.ModelCheckpoint("checkpoint-{epoch}.keras"))
    data = pictures.dataset(256, seed=1 + hvd.rank()).batch(16)
    return model.fit(data, epochs=epoch + 1, initial_epoch=epoch, callbacks=callbacks, verbose=0)


hvd.init()
keras.utils.set_random_seed(hvd.rank())
rate = 0.02 * hvd.size()
fit(new_model(), 0)

done = hvd.broadcast(1 if hvd.rank() == 0 else 0, 0, name="epochs done")
model = hvd.load_model(f"checkpoint-{done}.keras") if hvd.rank() == 0 else new_model()
accuracy = fit(model, done.numpy()).history["accuracy"][-1]
weights = model.get_weights()
