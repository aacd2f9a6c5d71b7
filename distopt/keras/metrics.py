"""A model's metrics over all ranks' samples.

A mean of the ranks' results is wrong for unequal shares of the data, and for metrics such as AUC.
But a metric's variables say how they combine, as they must for `tf.distribute`: usually as sums.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distopt.graph_calls import ranks_together
from distopt.keras.values import to_array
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
    logs: dict[str, Any] = model.evaluate(*args, **kwargs | {"return_dict": True})
    if is_shared:
        ranks = ActiveRanks(process_set, "evaluate")
        pool(model, ranks)[0].replace_in(logs)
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
    variables = list({id(v): v for metric in metrics for v in metric.variables}.values())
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
    with contextlib.ExitStack() as undo:
        for variable, value, parts in zip(variables, own, zip(*states, strict=True), strict=True):
            how = getattr(variable.aggregation, "name", variable.aggregation).lower()
            if how in ("sum", "mean") and value.dtype.kind in "iuf":
                undo.callback(variable.assign, value)
                total = np.sum(parts, 0) if how == "sum" else np.mean(parts, 0)
                variable.assign(np.asarray(total, value.dtype))
        return Results(before, _results(metrics)), notes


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
