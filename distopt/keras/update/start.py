"""Gives every rank the weights and the optimizer's state of the first, before they train."""

import functools
from collections.abc import Sequence
from typing import Any

from distopt.base.identity import distinct
from distopt.base.log import logger
from distopt.keras.frameworks.base import Moment, Truth, Variable, negated, nothing
from distopt.keras.update.gradients import Gradient
from distopt.keras.update.replica import Replica
from distopt.keras.update.state import State


class Start:
    """It happens in Python where that can be, so that no later step pays for a branch."""

    def __init__(self, state: State, replica: Replica) -> None:
        self._state, self._replica = state, replica
        self._framework, self._ranks, self._variables = (
            state.framework,
            state.ranks,
            state.variables,
        )
        self.is_done = not state.settings.broadcast
        self._models: list[Any] = []

    def reset(self) -> None:
        """For variables that the optimizer has not met before."""
        self.is_done = False
        with self._framework.outside_graph():
            self._state.has_started.assign(0)

    def postpone(self, model: Any) -> None:
        """Leaves a model that has no weights yet to the first pass."""
        self.reset()
        self._models.append(model)

    def share_state(self) -> None:
        """For a caller that has broadcast the weights itself."""
        attached = self._replica.given(with_covered=False)
        variables = (
            self._state.shared_state()
            + self._state.scales()
            + attached.weights
            + attached.statistics
        )
        self._ranks.broadcast(variables, "optimizer state")
        self.is_done, self._models = True, []

    def before_pass(self, gradients: Sequence[Gradient]) -> None:
        if self._moment(gradients) is Moment.BEFORE_FORWARD:
            with self._framework.outside_graph():
                self._run()
            self.is_done, self._models = True, []

    def before_update(self, gradients: Sequence[Gradient]) -> Truth:
        """Whether the gradients were computed from the weights that the ranks now share."""
        framework, moment = self._framework, self._moment(gradients)
        if moment is None:
            return True
        if moment is Moment.AFTER_BACKWARD:
            differed = not framework.read(self._state.has_started) and bool(self._run())
            self.is_done, self._models = True, []
            if differed and self._ranks.is_first():
                logger.warning(_REPLACED, self._ranks.first())
            return not differed

        def run() -> None:
            self._state.has_started.assign(1 + framework.tensor(self._run(), "int32"))

        def changed() -> list[Variable]:
            variables = [
                *self._state.all_variables(),
                *(v for each in self._replica.given() for v in each),
            ]
            return distinct(variables)

        framework.cond(framework.read(self._state.has_started) == 0, run, nothing, changed)
        differed = framework.read(self._state.has_started) == 2
        self._state.has_started.assign(1)
        return negated(differed)

    def _moment(self, gradients: Sequence[Gradient]) -> Moment | None:
        if self.is_done or self._ranks.size() == 1:
            return None
        variables = [*self._variables.all, *self._state.shared_state()]
        return self._framework.moment(variables, [g.values for g in gradients])

    def _run(self) -> Truth:
        ranks, trained = self._ranks, self._variables.all
        weights, statistics = self._replica.given()
        compared = self._replica.shared_weights(trained) + weights + self._state.scales()
        differed = ranks.broadcast(compared, "initial weights", compare=True)
        # The first batches have moved these, and a valid update is about to average them.
        share = functools.partial(ranks.broadcast, statistics, "initial statistics")
        if statistics:
            self._framework.cond(differed, share, nothing, lambda: statistics)
        others = self._variables.new_among([w for model in self._models for w in model.weights])
        known = set(map(id, weights + statistics))
        others = [weight for weight in others if id(weight) not in known]
        ranks.broadcast(
            self._replica.shared_weights(others) + self._state.shared_state(), "optimizer state"
        )
        return differed


_REPLACED = (
    "the ranks' weights differed, so all took those of rank %d in place of the first update. To "
    "keep that update, seed the ranks alike or call broadcast_variables(model.weights, 0) first. "
    "Every rank must list the same variables, with None for a gradient that it lacks."
)
