"""A step of fit in Keras 3 on TensorFlow, with Adam and 16 samples a rank."""

from collections.abc import Iterator

import keras

import distopt.keras as dist
from benchmarks.rows import Row
from benchmarks.suites._keras_steps import against_no_exchange, tensorflow_step

ENVIRONMENT = {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "2"}


def run() -> Iterator[Row]:
    dist.init()
    yield from against_no_exchange(keras, "TensorFlow", tensorflow_step)
