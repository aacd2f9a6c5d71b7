"""An optimizer's part in `join()`."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from distopt.adapted import adapted_layers
from distopt.keras.frameworks.base import Variable, nothing
from distopt.keras.models import shared_weights
from distopt.rejoining import Learner

if TYPE_CHECKING:
    from distopt.keras.update.pipeline import Pipeline


class Joining(Learner):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.settings.process_set)
        self._pipeline = pipeline
        self._model: weakref.ref[Any] | None = None

    def cover(self, model: Any) -> None:
        """Adds the weights that the model changes by itself, such as moving statistics."""
        self._model = weakref.ref(model)

    def shared(self) -> list[Variable]:
        pipeline, start = self._pipeline, self._pipeline.start
        weights = pipeline.variables.all + pipeline.variables.new_among(self._model_weights())
        variables = start.shared_weights(weights) + start.shared_state() + start.scales
        return variables if all(map(pipeline.framework.holds_value, variables)) else []

    def touched(self) -> list[Variable]:
        return self.shared() + self._pipeline.state()

    def broadcast(self, root_rank: int) -> None:
        self._pipeline.ranks.broadcast(self.shared(), "join", root_rank=root_rank)
        self._pipeline.exchange.catch_up(root_rank)

    def finish(self) -> None:
        pipeline, framework = self._pipeline, self._pipeline.framework
        if pipeline.window.length > 1 and all(map(framework.holds_value, pipeline.state())):
            flush = framework.untraced(lambda: pipeline.flush(is_joining=True))
            framework.cond(pipeline.window.has_passes(), flush, nothing, pipeline.state)

    def _model_weights(self) -> list[Variable]:
        model = None if self._model is None else self._model()
        if model is None:
            return []
        fixed = {id(weight) for layer in adapted_layers(model) for weight in layer.weights}
        return shared_weights(model, [w for w in model.non_trainable_weights if id(w) not in fixed])
