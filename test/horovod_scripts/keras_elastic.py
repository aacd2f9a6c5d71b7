"""Elastic scripts with Horovod's names alone: `fit`, or a tape. Each kills one of its ranks, and
waits for the next."""

import os
import signal
import time

import horovod.tensorflow as hvd_tf
import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

EPOCHS, STEPS, RATE = 4, 5, 0.01

hvd.init()
x = np.random.RandomState(hvd.rank()).randn(8, 3).astype("f")
dataset = tf.data.Dataset.from_tensors((x, x.sum(1, keepdims=True))).repeat()
layers = [tf.keras.Input([3]), tf.keras.layers.BatchNormalization(), tf.keras.layers.Dense(1)]
model = tf.keras.Sequential(layers)
optimizer = tf.keras.optimizers.Adam(RATE * hvd.size())


def disturb(state):
    if (state.epoch, state.batch, hvd.rank(), hvd.size()) == (1, 2, 0, 3):
        os.kill(os.getpid(), signal.SIGKILL)
    while state.epoch == 3 and hvd.size() < 3:
        time.sleep(0.05)
        state.check_host_updates()


@hvd.elastic.run
def by_fit(state):
    callbacks = [
        hvd.elastic.CommitStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        tf.keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: disturb(state)),
    ]
    print(f"from epoch {state.epoch}, batch {state.batch}, on {hvd.size()} ranks")
    epochs = EPOCHS - state.epoch
    model.fit(dataset, steps_per_epoch=STEPS, epochs=epochs, callbacks=callbacks, verbose=0)


@tf.function
def step(inputs, targets, allreduce=True):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(inputs, training=True) - targets))
    tape = hvd_tf.DistributedGradientTape(tape) if allreduce else tape
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


@hvd_tf.elastic.run
def by_tape(state):
    print(f"from epoch {state.epoch}, batch {state.batch}, on {hvd.size()} ranks")
    while state.epoch < EPOCHS:
        disturb(state)
        step(*next(iter(dataset)))
        state.epoch, state.batch = divmod(state.epoch * STEPS + state.batch + 1, STEPS)
        state.commit()


if os.environ["WAY"] == "fit":
    model.compile(hvd.DistributedOptimizer(optimizer), "mse")
    model.fit(dataset, steps_per_epoch=1, epochs=1, verbose=0)
    state, train = hvd.elastic.KerasState(model, batch=0, epoch=0), by_fit
else:
    step(*next(iter(dataset)), allreduce=False)
    state = hvd_tf.elastic.TensorFlowKerasState(model, optimizer, batch=0, epoch=0)
    train = by_tape
state.register_reset_callbacks([lambda: optimizer.learning_rate.assign(RATE * hvd.size())])
train(state)
weights = hvd.allgather_object([each.tolist() for each in model.get_weights()])
if weights == weights[:1] * 3:
    print(f"alike after {state.epoch} epochs")
