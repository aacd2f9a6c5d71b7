"""What an update needs of TensorFlow, PyTorch or JAX. Each module imports only its own."""

import functools
import importlib

from distopt.base.errors import DistoptError
from distopt.keras.frameworks.base import Framework

_NAMES = ("tensorflow", "torch", "jax")


@functools.cache
def framework_named(name: str) -> Framework:
    if name not in _NAMES:
        raise DistoptError(
            f"distopt cannot train on Keras's {name!r} backend. Set KERAS_BACKEND to one of "
            f"{', '.join(_NAMES)}."
        )
    framework: Framework = importlib.import_module(f"{__name__}.{name}").FRAMEWORK
    return framework
