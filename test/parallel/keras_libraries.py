"""Runs a test for Keras 3 on each backend, and for tf_keras."""

import importlib

import numpy as np
import pytest


def in_every_keras(*sizes):
    """Returns a decorator that puts a test in its module once per backend. It takes `library`."""

    def decorate(test):
        for backend in "tensorflow", "torch", "jax":
            libraries = ["keras", "tf_keras"] if backend == "tensorflow" else ["keras"]
            copy = type(test)(test.__code__, test.__globals__, f"{test.__name__}_on_{backend}")
            copy.pytestmark = list(getattr(test, "pytestmark", ()))
            copy = pytest.mark.parametrize("library", libraries)(copy)
            copy = pytest.mark.ranks(*sizes, env={"KERAS_BACKEND": backend})(copy)
            test.__globals__[copy.__name__] = copy

    return decorate


def keras_and_layers(library):
    module = "keras3" if library == "keras" else library
    return importlib.import_module(library), importlib.import_module(
        f"distopt.keras.layers.{module}"
    )


def array(tensor):
    return np.array(tensor.detach() if hasattr(tensor, "detach") else tensor)


def assert_same_weights(model, reference, tolerance=2e-6):
    for own, expected in zip(model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(own, expected, rtol=tolerance, atol=tolerance)
