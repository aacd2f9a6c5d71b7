"""A stand-in for MNIST: ten noisy patterns of 8 x 8 pixels."""

import numpy as np


def load(count, seed):
    patterns = np.random.default_rng(0).normal(size=(10, 8, 8))
    random = np.random.default_rng(seed)
    labels = random.integers(10, size=count)
    images = patterns[labels] + 0.5 * random.normal(size=(count, 8, 8))
    return images.astype(np.float32), labels


def dataset(count, seed):
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False  # whose thread can hold up the end of an epoch for seconds
    return tf.data.Dataset.from_tensor_slices(load(count, seed)).with_options(options)
