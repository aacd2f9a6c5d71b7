"""An optimizer's part in `join()`."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from distopt.keras.frameworks.base import Variable, nothing
from distopt.keras.models import shared_weights
from distopt.traced.adapted import adapted_layers
from distopt.traced.learners import Learner

if TYPE_CHECKING:
    from distopt.keras.update.pipeline import Pipeline


class Joining(Learner):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.settings.process_set)
        self._pipeline = pipeline
        self.model: weakref.ref[Any] | None = None  # that `fit` trains

    def shared(self) -> list[Variable]:
        pipeline, start = self._pipeline, self._pipeline.start
        attached = [v for each in pipeline.replica.given(with_covered=False) for v in each]
        others = pipeline.variables.new_among(self._model_weights() + attached)
        weights = pipeline.variables.all + others
        variables = start.shared_weights(weights) + start.shared_state() + start.scales
        return variables if all(map(pipeline.framework.holds_value, variables)) else []

    def touched(self) -> list[Variable]:
        return self.shared() + self._pipeline.replica.observed() + self._pipeline.state()

    def broadcast(self, root_rank: int) -> None:
        pipeline = self._pipeline
        pipeline.ranks.broadcast(self.shared(), "join", root_rank=root_rank)
        pipeline.exchange.catch_up(root_rank)
        pipeline.replica.catch_up(root_rank)

    def after_join(self, is_paired: bool) -> None:
        replica = self._pipeline.replica
        if not is_paired:  # some rank will take its next pass for the first
            replica.has_met = self.model is not None or bool(replica.check.traced)

    def before_broadcast(self) -> None:
        self._pipeline.recover()
        self._pipeline.replica.check.make_due()

    def loaded(self) -> Any:
        return self._pipeline.resuming.loaded()

    def take_loaded(self, loaded: Any) -> None:
        self._pipeline.resuming.take_loaded(loaded)

    def trains_any(self, variables: Sequence[Variable]) -> bool:
        known = self._pipeline.variables
        return len(known.new_among(variables)) < len(set(map(id, variables)))

    def before_join(self) -> None:
        pipeline, framework = self._pipeline, self._pipeline.framework
        if pipeline.window.length > 1 and all(map(framework.holds_value, pipeline.state())):
            flush = framework.untraced(lambda: pipeline.flush(is_joining=True))
            framework.cond(pipeline.window.has_passes(), flush, nothing, pipeline.state)

    def _model_weights(self) -> list[Variable]:
        model = None if self.model is None else self.model()
        if model is None:
            return []
        fixed = {id(weight) for layer in adapted_layers(model) for weight in layer.weights}
        return shared_weights(model, [w for w in model.non_trainable_weights if id(w) not in fixed])
