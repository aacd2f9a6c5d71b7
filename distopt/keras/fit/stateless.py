"""Shows a model's non-trainable variables to its optimizers, within a step of `fit` under JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from distopt.keras.update.pipeline import Pipeline

Step = Callable[[Any, Any], tuple[Any, Any]]


def showing_model(pipelines: Sequence[Pipeline], model: Any, train_step: Step) -> Step:
    """`train_step`, with those variables checked, and with moving statistics averaged."""

    def step(state: Any, data: Any) -> tuple[Any, Any]:
        groups = (
            *(model.trainable_variables, model.non_trainable_variables),
            *(model.optimizer.variables if model.optimizer else [], model.metrics_variables),
        )
        in_state = set(map(id, groups[2]))
        replicas = [
            pipeline.replica
            for pipeline in pipelines
            if pipeline.ranks.size() > 1 and id(pipeline.stepped) in in_state
        ]
        if not replicas:
            return train_step(state, data)
        given = keras.StatelessScope(list(zip(groups[2], state[2], strict=True)))
        # A failed check rescues what it is lent, so also what a LossScaleOptimizer holds.
        scalars = [pair for pair in zip(groups[2], state[2], strict=True) if not pair[0].shape]
        try:
            for replica in replicas:
                replica.lent = [*zip(groups[1], state[1], strict=True), *scalars]
            extended = model.optimizer.variables  # by the verdicts of the checks
            with given:
                values = [variable.value for variable in extended]
            # Older Keras looks up a sharding for each value. The first is that of a scalar too.
            if shardings := getattr(model, "_optimizer_variable_shardings", None):
                shardings += shardings[:1] * (len(values) - len(shardings))
            logs, state = train_step((*state[:2], values, *state[3:]), data)
        finally:
            for replica in replicas:
                replica.lent = None
        listed = zip((*groups[:2], extended), state, strict=False)
        with keras.StatelessScope([p for each in listed for p in zip(*each, strict=True)]) as scope:
            for replica in replicas:
                replica.end_lent_step()
        return logs, (*(list(map(scope.get_current_value, g)) for g in groups[:3]), *state[3:])

    return step
