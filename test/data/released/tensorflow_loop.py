"""Trains a small convolutional network on handwritten digits, in a custom TensorFlow loop.

    mpirun -n 2 python examples/tensorflow_loop.py

The data are the UCI optical digits (Alpaydin and Kaynak), which come with scikit-learn.
"""

import argparse

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import distopt.tensorflow as dist


def build_model() -> tf.keras.Model:
    layers = tf.keras.layers
    return tf.keras.Sequential(
        [
            tf.keras.Input((8, 8, 1)),
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPool2D(),
            layers.Flatten(),
            layers.Dense(10),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch", type=int, default=48, help="samples per step, over all ranks")
    args = parser.parse_args()

    dist.init()
    rank, size = dist.rank(), dist.size()
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype("float32")
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
    )
    tf.keras.utils.set_random_seed(0)
    model = build_model()
    optimizer = tf.keras.optimizers.Adam(5e-3)
    dist.broadcast_variables(model.weights, root_rank=0)

    @tf.function(reduce_retracing=True)
    def step(images: tf.Tensor, labels: tf.Tensor, whole_batch: tf.Tensor) -> tf.Tensor:
        # Summed over the ranks, this is the batch's mean even where the parts are uneven.
        with dist.DistributedGradientTape(tf.GradientTape(), op=dist.Sum) as tape:
            logits = model(images, training=True)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            loss = tf.reduce_sum(losses) / whole_batch
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return tf.reduce_sum(losses)

    for epoch in range(args.epochs):
        # Every rank draws the same batches, and takes its own part of each.
        order = np.random.default_rng(epoch).permutation(len(train_labels))
        total = 0.0
        for first in range(0, len(order), args.batch):
            batch = order[first : first + args.batch]
            part = batch[rank::size]
            total += step(train_images[part], train_labels[part], np.float32(len(batch)))
        loss = dist.allreduce(total, op=dist.Sum) / len(order)
        if rank == 0:
            print(f"Epoch {epoch + 1}: loss {loss:.4f}")

    hits = np.argmax(model(test_images[rank::size]), 1) == test_labels[rank::size]
    accuracy = dist.allreduce(hits.sum(), op=dist.Sum).numpy() / len(test_labels)
    if rank == 0:
        print(f"Held-out accuracy on {size} ranks: {accuracy:.1%}")


if __name__ == "__main__":
    main()
