"""Notices which Keras layers a script calls, for one that does not say what its model is.

Keras has no hook for that, so `Layer.__call__` is wrapped: for an optimizer until its first pass,
and for tapes as long as the job lasts. Nothing here communicates, since one rank may call a model
alone.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple


class _Call(NamedTuple):
    layer: "weakref.ref[Any]"
    time: int
    training_time: int  # of the last call that was differentiated, or found the layer frozen


_clock = itertools.count()
_calls: dict[int, _Call] = {}  # the last of each layer, by its id
_wrapped: dict[Any, tuple[Any, Any]] = {}  # by class, the original and its wrapper
_waiting: weakref.WeakSet[Any] = weakref.WeakSet()


def start(library: Any, is_differentiating: Callable[[], bool], waiter: Any = None) -> int:
    """Until every `waiter` has called `stop`, and at least until one call. Returns the time."""
    if (kind := library.layers.Layer) not in _wrapped:
        _wrapped[kind] = (kind.__call__, _noting(kind.__call__, is_differentiating))
        kind.__call__ = _wrapped[kind][1]
    if waiter is not None:
        _waiting.add(waiter)
    return next(_clock)


def stop(waiter: Any) -> None:
    """What was observed stays known, for the other optimizers and tapes of the same step."""
    _waiting.discard(waiter)
    for kind, (original, wrapper) in () if _waiting else list(_wrapped.items()):
        if kind.__call__ is wrapper:
            kind.__call__ = original
            del _wrapped[kind]


def now() -> int:
    return next(_clock)


def models_since(start: int, time: int) -> list[tuple[Any, bool]]:
    """The outermost layers since `start`, the latest first; and whether each was differentiated, or
    ran frozen, after `time`."""
    calls = sorted((call for call in list(_calls.values()) if call.time > start), key=_lateness)
    models = [(layer, c.training_time > time) for c in calls if (layer := c.layer()) is not None]
    inner = {id(part) for layer, _ in models for part in layer._flatten_layers(include_self=False)}
    return [each for each in models if id(each[0]) not in inner]


def _lateness(call: _Call) -> int:
    return -call.time


def _noting(original: Any, is_differentiating: Callable[[], bool]) -> Any:
    @functools.wraps(original)
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        key, time = id(self), next(_clock)
        known = _calls.get(key) or _Call(weakref.ref(self, lambda _: _calls.pop(key, None)), 0, 0)
        trains = is_differentiating() or not self.trainable
        _calls[key] = _Call(known.layer, time, time if trains else known.training_time)
        return original(self, *args, **kwargs)

    return __call__
