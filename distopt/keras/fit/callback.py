"""What distopt's callbacks share."""

import importlib
import math
from typing import Any, ClassVar

from distopt.traced.graph_calls import ranks_together
from distopt.traced.keras_library import library_in_use
from distopt.world.process_sets import ProcessSet, check_process_set, global_process_set, is_member

Logs = dict[str, Any] | None
_Base: Any = importlib.import_module(library_in_use()).callbacks.Callback


class Callback(_Base):  # type: ignore[misc]
    """Has what either Keras asks of a callback, whichever of them its base class is from."""

    _model: Any = None
    _supports_tf_logs = False

    def __init__(self, process_set: ProcessSet = global_process_set) -> None:
        super().__init__()
        self.process_set = check_process_set(process_set)

    @property
    def model(self) -> Any:
        # While JAX trains, the variables' values are outside the model.
        if sync := getattr(self._model, "state_sync", getattr(self._model, "jax_state_sync", None)):
            sync()
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model

    def _size(self) -> int:
        return ranks_together(self.process_set)

    def _is_first(self) -> bool:
        return is_member(self.process_set) and self.process_set.rank() == 0

    def _implements_train_batch_hooks(self) -> bool:
        hooks = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
        return self._overrides(*hooks)

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides("on_test_batch_begin", "on_test_batch_end")

    def _implements_predict_batch_hooks(self) -> bool:
        return self._overrides("on_predict_batch_begin", "on_predict_batch_end")

    def _overrides(self, *hooks: str) -> bool:
        return any(getattr(type(self), hook) is not getattr(_Base, hook) for hook in hooks)


class EarlyCallback(Callback):
    """`fit` moves it ahead of all other callbacks. Among these, the lower `_place` leads."""

    _place: ClassVar[int]


def in_order(callbacks: list[Any]) -> list[Any]:
    return sorted(callbacks, key=_place_of)


def _place_of(callback: Any) -> float:
    return callback._place if isinstance(callback, EarlyCallback) else math.inf
