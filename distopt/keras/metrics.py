"""A model's metrics over all ranks' samples.

A mean of the ranks' results is wrong for unequal shares of the data, and for metrics such as AUC.
But a metric's variables say how they combine, as they must for `tf.distribute`: usually as sums.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distopt.base.errors import MismatchError
from distopt.base.identity import distinct
from distopt.keras import samples, splitting
from distopt.keras.models import shared_weights
from distopt.keras.objects import is_keras_own
from distopt.keras.values import to_array
from distopt.traced.graph_calls import ranks_together
from distopt.training.active import ActiveRanks
from distopt.world.process_sets import ProcessSet, global_process_set

Array = NDArray[Any]


def evaluate(
    model: Any, *args: Any, process_set: ProcessSet = global_process_set, **kwargs: Any
) -> dict[str, Any]:
    """`model.evaluate` on each rank's share of the data. Returns the metrics of the whole, by name.

    Every rank calls it, and gets the same. Keras's own method never communicates.

    >>> evaluate(model, *split((x, y)), batch_size=256)
    """
    is_shared = ranks_together(process_set) > 1
    splitting.check_options(args[0] if args else kwargs.get("x"))
    logs: dict[str, Any] = model.evaluate(*args, **kwargs | {"return_dict": True})
    if is_shared:
        ranks = ActiveRanks(process_set, "evaluate")
        weights = shared_weights(model, model.trainable_weights)
        own = [samples.fingerprint(np.ravel(to_array(weight))) for weight in weights]
        results, everyone = pool(model, ranks, own)
        if any(other != own for other in everyone):
            raise MismatchError(
                "The ranks have different weights, so no one model has these results. After "
                "loading on one rank, call broadcast_variables(model.weights, 0)."
            )
        results.replace_in(logs)
        logs.update(average(logs, ranks))
    return logs


class Results(NamedTuple):
    own: dict[str, Array]
    pooled: dict[str, Array]

    def replace_in(self, logs: dict[str, Any], prefix: str = "") -> None:
        """A custom step may log anything under a metric's name, so the value must fit too."""
        for name, own in self.own.items():
            logged = _numbers(logs.get(prefix + name))
            if logged is None or logged.shape != own.shape or name not in self.pooled:
                continue
            if np.allclose(logged, own, rtol=1e-5, atol=0, equal_nan=True):
                logs[prefix + name] = _plain(self.pooled[name])


def pool(model: Any, ranks: ActiveRanks, note: Any = None) -> tuple[Results, list[Any]]:
    """Also returns every rank's `note`. A rank with no model contributes nothing."""
    metrics = list(getattr(model, "metrics", ()))
    variables = distinct(v for metric in metrics for v in metric.variables)
    own = [np.array(to_array(variable)) for variable in variables]
    reports = ranks.gather_objects((own, note), "the metrics").values()
    states, notes = [state for state, _ in reports if state], [note for _, note in reports]
    # Ranks whose states are the same have all gone through the same data, which counts once.
    if (
        not own
        or any([a.shape for a in state] != [a.shape for a in own] for state in states)
        or all(all(map(np.array_equal, state, own)) for state in states)
    ):
        return Results({}, {}), notes
    before = _results(metrics)
    by_rank = dict(zip(map(id, variables), zip(*states, strict=True), strict=True))
    with contextlib.ExitStack() as undo:
        for variable, value, parts in zip(variables, own, by_rank.values(), strict=True):
            undo.callback(variable.assign, value)
            how = getattr(variable.aggregation, "name", variable.aggregation).lower()
            if how in ("sum", "mean") and value.dtype.kind in "iuf":
                total = np.sum(parts, 0) if how == "sum" else np.mean(parts, 0)
                variable.assign(np.asarray(total, value.dtype))
        for metric in _users_own(metrics):
            _average_if_assigned(metric, by_rank)
        return Results(before, _results(metrics)), notes


def _users_own(metrics: list[Any]) -> Iterator[Any]:
    for metric in metrics:
        if type(metric).__name__ in ("CompileMetrics", "MetricsList"):
            yield from _users_own(metric.metrics)
        elif not is_keras_own(type(metric).result):
            yield metric


def _average_if_assigned(metric: Any, by_rank: dict[int, tuple[Array, ...]]) -> None:
    """Keras calls every variable a sum, also one that is assigned a score or a maximum.

    Sums are right for a result that does not grow in proportion to them, and for counts.
    """
    held = vars(metric).get("_variables", vars(metric).get("_non_trainable_weights", ()))
    variables = [v for v in held if id(v) in by_rank and by_rank[id(v)][0].dtype.kind == "f"]
    numbers = np.concatenate([[], *(np.ravel(by_rank[id(v)]) for v in variables)])
    if not variables or ((numbers == numbers.round()).all() and numbers.max(initial=0) > 1):
        return
    totals, pooled = [np.array(to_array(v)) for v in variables], _results([metric])
    for variable, total in zip(variables, totals, strict=True):
        variable.assign(2 * total)
    doubles = any(np.allclose(x, 2 * pooled[name]) for name, x in _results([metric]).items())
    for variable, total in zip(variables, totals, strict=True):
        variable.assign(np.mean(by_rank[id(variable)], 0) if doubles else total)


def average(logs: dict[str, Any], ranks: ActiveRanks) -> dict[str, Any]:
    """Each number's mean over the ranks that have it."""
    own = {key: array for key, value in logs.items() if (array := _numbers(value)) is not None}
    everyone, means = ranks.gather_objects(own, "the logs").values(), {}
    for key in dict.fromkeys(key for each in everyone for key in each):
        values = [each[key] for each in everyone if key in each]
        if len({value.shape for value in values}) > 1:  # such as a loss for each sample
            continue
        are_equal = all(np.array_equal(value, values[0]) for value in values)
        means[key] = _plain(np.asarray(values[0] if are_equal else np.mean(values, 0, np.float64)))
    return means


def _results(metrics: list[Any]) -> dict[str, Array]:
    """Not `get_metrics_result`, which communicates where `torch.distributed` is set up."""
    results: dict[str, Any] = {}
    for metric in metrics:
        if getattr(metric, "built", True) or type(metric).__name__ != "CompileMetrics":
            result = metric.result()
            results |= result if isinstance(result, dict) else {metric.name: result}
    return {name: array for name, x in results.items() if (array := _numbers(x)) is not None}


def _numbers(value: Any) -> Array | None:
    try:
        array = np.array(to_array(value))
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in "iuf" else None


def _plain(array: Array) -> Any:
    return array.item() if array.ndim == 0 else array
