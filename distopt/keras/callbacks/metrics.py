"""Combines the ranks' logs of an epoch.

A mean of the ranks' results is wrong for unequal shares of the data, and for metrics such as AUC.
But the state of Keras's own metrics is a set of sums, which can be added up across ranks.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distopt.collectives.objects import allgather_object
from distopt.keras.callbacks.base import EarlyCallback, Logs
from distopt.world.process_sets import ProcessSet, global_process_set

State = list[NDArray[Any]]


class Entry(NamedTuple):
    value: NDArray[Any]
    metric: int | None = None  # its position, if `state` explains `value`
    state: State | None = None


Snapshot = list[tuple[str, Entry]]


class MetricAverageCallback(EarlyCallback):
    """Replaces each epoch's logs by their values over all ranks, before other callbacks see them.

    Keras's own metrics are computed from all ranks' samples, so each sample counts once. Any other
    number is averaged over the ranks that have it.
    """

    _place = 1

    def __init__(self, device: str = "", *, process_set: ProcessSet = global_process_set) -> None:
        super().__init__(process_set)
        self._before_validation: Snapshot | None = None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._before_validation = None

    def on_test_begin(self, logs: Logs = None) -> None:
        if self._size() > 1:
            self._before_validation = _snapshot(self.model)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._size() > 1:
            logs = {} if logs is None else logs
            _combine(self.model, logs, self._before_validation, self.process_set)


def _snapshot(model: Any) -> Snapshot:
    return [
        (metric.name, Entry(_array(metric.result()), position, list(map(_array, metric.variables))))
        for position, metric in enumerate(_additive_metrics(model))
        if metric.variables
    ]


def _combine(
    model: Any, logs: dict[str, Any], before_validation: Snapshot | None, ranks: ProcessSet
) -> None:
    """Changes `logs` in place, to the same numbers on every rank."""
    latest, own = _snapshot(model), {}
    for key, value in logs.items():
        if (array := _array(value)).dtype.kind in "iuf":
            is_earlier = before_validation is not None and not key.startswith("val_")
            own[key] = _explain(key, array, (before_validation or []) if is_earlier else latest)
    all_ranks = allgather_object(own, "distopt.metrics", ranks)
    for key in dict.fromkeys(key for entries in all_ranks for key in entries):
        entries = [entries[key] for entries in all_ranks if key in entries]
        value = _value_over_ranks(model, key, entries)
        logs[key] = value.item() if value.ndim == 0 else value


def _explain(key: str, value: NDArray[Any], candidates: Snapshot) -> Entry:
    """A custom step may log anything under a metric's name, so the value must fit too."""
    for name, entry in candidates:
        is_named = key.removeprefix("val_") in (name, f"weighted_{name}") or key == name
        if is_named and np.array_equal(entry.value, value, equal_nan=True):
            return entry
    return Entry(value)


def _value_over_ranks(model: Any, key: str, entries: list[Entry]) -> NDArray[Any]:
    values, position = [entry.value for entry in entries], entries[0].metric
    if len({value.shape for value in values}) > 1:
        shapes = [value.shape for value in values]
        raise ValueError(f"The log {key!r} cannot be averaged, as its shapes are {shapes}.")
    if position is not None and all(entry.metric == position for entry in entries):
        states = zip(*(entry.state or () for entry in entries), strict=True)
        totals = [np.sum(parts, 0, parts[0].dtype) for parts in states]
        return _result_for(_additive_metrics(model)[position], totals)
    if all(np.array_equal(value, values[0]) for value in values):
        return values[0]
    return np.asarray(np.mean(values, 0, np.float64))


def _result_for(metric: Any, state: State) -> NDArray[Any]:
    with contextlib.ExitStack() as undo:
        for variable, value in zip(metric.variables, state, strict=True):
            undo.callback(variable.assign, _array(variable))
            variable.assign(value)
        return _array(metric.result())


def _additive_metrics(model: Any) -> list[Any]:
    found, pending = [], list(getattr(model, "metrics", ()))
    while pending:
        metric = pending.pop(0)
        if type(metric).__name__ in ("CompileMetrics", "MetricsList"):
            pending += metric.metrics
        elif type(metric).result.__module__.partition(".")[0] in ("keras", "tf_keras"):
            found.append(metric)
    return found


def _array(value: Any) -> NDArray[Any]:
    """A copy. What is no number becomes an array that holds none."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        return np.array(value.numpy() if hasattr(value, "numpy") else value)
    except (TypeError, ValueError):
        return np.array(None)
