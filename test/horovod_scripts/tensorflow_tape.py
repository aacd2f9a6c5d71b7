"""Trains a classifier by the steps of Horovod's guide for TensorFlow 2."""

import horovod.tensorflow as hvd
import pictures
import tensorflow as tf

hvd.init()
tf.keras.utils.set_random_seed(hvd.rank())
data = pictures.dataset(512, seed=1)
model = tf.keras.Sequential([tf.keras.layers.Flatten(), tf.keras.layers.Dense(10)])
loss_of = tf.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer = tf.optimizers.Adam(0.02 * hvd.size())


@tf.function
def train_on(images, labels, is_first):
    with tf.GradientTape() as tape:
        loss = loss_of(labels, model(images, training=True))
    tape = hvd.DistributedGradientTape(tape, compression=hvd.Compression.fp16)
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    if is_first:
        hvd.broadcast_variables(model.variables, root_rank=0)
        hvd.broadcast_variables(optimizer.variables, root_rank=0)


for step, (images, labels) in enumerate(data.shard(hvd.size(), hvd.rank()).batch(16)):
    train_on(images, labels, step == 0)

images, labels = pictures.load(64, seed=2 + hvd.rank())
hits = tf.cast(tf.argmax(model(images), 1) == labels, tf.float32)
accuracy = float(hvd.allreduce(tf.reduce_mean(hits)))
weights = model.get_weights()
