"""Which of Keras 3 and tf_keras a program, or an object, belongs to."""

import os
import sys
from typing import Any

from distopt.world import lifecycle

# What the module for each library is called, in `families` and in `layers`.
MODULES = {"keras": "keras3", "tf_keras": "tf_keras"}


def library_in_use() -> str:
    """The package's name. TensorFlow imports Keras 3 by itself, so only tf_keras is a sign."""
    keras = sys.modules.get("keras")
    if keras and keras.backend.backend() != "tensorflow":
        return "keras"
    is_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    return "tf_keras" if is_legacy or "tf_keras" in sys.modules else "keras"


def library_of(thing: Any) -> str | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(thing).__mro__}
    return next((name for name in MODULES if name in packages), None)


def backend_of(library: str | None) -> str:
    return str(sys.modules["keras"].backend.backend()) if library == "keras" else "tensorflow"


def inner_of(optimizer: Any) -> Any:
    """What a `LossScaleOptimizer` wraps, or any other optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def variables_of(thing: Any) -> list[Any]:
    """In tf_keras's legacy optimizers, `variables` is a method."""
    listed = getattr(thing, "variables", [])
    return list(listed() if callable(listed) else listed)


def is_one_of_several() -> bool:
    """Whether this process is a rank of a job that has others. It may be asked at any time."""
    is_rank = lifecycle.is_initialized() and not lifecycle.is_worker()
    return is_rank and lifecycle.current_place().size > 1
