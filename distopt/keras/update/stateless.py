"""Shows a model's non-trainable variables to its optimizers, within a step of `fit` under JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from distopt.keras.update.pipeline import Pipeline

Step = Callable[[Any, Any], tuple[Any, Any]]


def carrying(pipelines: Sequence[Pipeline], model: Any, train_step: Step) -> Step:
    """`train_step`, with those variables checked, and with moving statistics averaged."""

    def run(state: Any, data: Any) -> tuple[Any, Any]:
        groups = (
            *(model.trainable_variables, model.non_trainable_variables),
            *(model.optimizer.variables if model.optimizer else [], model.metrics_variables),
        )
        carried = set(map(id, groups[2]))
        replicas = [
            pipeline.replica
            for pipeline in pipelines
            if pipeline.ranks.size() > 1 and id(pipeline.stepped) in carried
        ]
        if not replicas:
            return train_step(state, data)
        try:
            for replica in replicas:
                replica.lent = list(zip(groups[1], state[1], strict=True))
            logs, state = train_step(state, data)
        finally:
            for replica in replicas:
                replica.lent = None
        mapping = [pair for i in range(3) for pair in zip(groups[i], state[i], strict=True)]
        with keras.StatelessScope(mapping) as scope:
            for replica in replicas:
                replica.end_lent_step()
        return logs, (*(list(map(scope.get_current_value, g)) for g in groups[:3]), *state[3:])

    def step(state: Any, data: Any) -> tuple[Any, Any]:
        results: tuple[Any, Any] = pipelines[0].framework.as_one_step(run, state, data)
        return results

    return step
