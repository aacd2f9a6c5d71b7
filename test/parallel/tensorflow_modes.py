"""The three ways in which TensorFlow runs a function."""

import functools

import pytest

ENV = {"KERAS_BACKEND": "tensorflow"}


def modes(*names):
    return pytest.mark.parametrize("mode", names)


def runner(mode):
    import tensorflow as tf

    if mode == "eager":
        return lambda function: function
    return functools.partial(tf.function, jit_compile=mode == "xla", autograph=False)
