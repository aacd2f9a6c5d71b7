"""Gives every rank the weights and the optimizer's state of the first, before they train."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from distopt.base.log import logger
from distopt.keras.families.base import Family
from distopt.keras.frameworks.base import Moment, Truth, Variable, negated, nothing
from distopt.keras.update.gradients import Gradient, Variables
from distopt.keras.update.ranks import Ranks
from distopt.keras.update.replica import Replica


class Start:
    """It happens in Python where that can be, so that no later step pays for a branch."""

    def __init__(
        self,
        family: Family,
        ranks: Ranks,
        variables: Variables,
        unshared: Callable[[], list[Variable]],
        replica: Replica,
    ) -> None:
        self._family, self._framework = family, family.framework
        self._ranks, self._variables = ranks, variables
        self._unshared, self._replica = unshared, replica
        self.is_done = False
        # 0 before a graph has done it; then 1, or for a moment 2 if the weights differed.
        self.done_in_graph = self._framework.cell("has_started", (), "int32")
        self.scales: list[Variable] = []
        self._models: list[Any] = []

    def reset(self) -> None:
        """For variables that the optimizer has not met before."""
        self.is_done = False
        with self._framework.outside_graph():
            self.done_in_graph.assign(0)

    def postpone(self, model: Any) -> None:
        """Leaves a model that has no weights yet to the first pass."""
        self.reset()
        self._models.append(model)

    def shared_state(self) -> list[Variable]:
        """The optimizer's variables that must be the same on every rank."""
        unshared = self._unshared()
        for variable in filter(self._variables.is_local, self._variables.all):
            unshared += self._family.slots_of(variable)
        excluded = set(map(id, unshared))
        return [variable for variable in self._family.state() if id(variable) not in excluded]

    def shared_weights(self, weights: Sequence[Variable]) -> list[Variable]:
        carried = set(map(id, self._replica.carried()))
        return [
            weight
            for weight in weights
            if hasattr(weight, "assign")
            and id(weight) not in carried
            and self._framework.dtype(weight) not in ("string", "variant", "resource")
            and None not in tuple(weight.shape)
            and not self._variables.is_local(weight)
        ]

    def share_state(self) -> None:
        """For a caller that has broadcast the weights itself."""
        attached = self._replica.given(with_covered=False)
        variables = self.shared_state() + self.scales + attached.weights + attached.statistics
        self._ranks.broadcast(variables, "optimizer state")
        self.is_done, self._models = True, []

    def before_pass(self, gradients: Sequence[Gradient]) -> None:
        if self._moment(gradients) is Moment.BEFORE_FORWARD:
            with self._framework.outside_graph():
                self._run()
            self.is_done, self._models = True, []

    def before_update(self, gradients: Sequence[Gradient], state: Callable[[], Any]) -> Truth:
        """Whether the gradients were computed from the weights that the ranks now share."""
        framework, moment = self._framework, self._moment(gradients)
        if moment is None:
            return True
        if moment is Moment.AFTER_BACKWARD:
            differed = not framework.read(self.done_in_graph) and bool(self._run())
            self.is_done, self._models = True, []
            if differed and self._ranks.is_first():
                logger.warning(_REPLACED, self._ranks.first())
            return not differed

        def run() -> None:
            self.done_in_graph.assign(1 + framework.tensor(self._run(), "int32"))

        def changed() -> list[Variable]:
            variables = [*state(), *(v for each in self._replica.given() for v in each)]
            return list({id(variable): variable for variable in variables}.values())

        framework.cond(framework.read(self.done_in_graph) == 0, run, nothing, changed)
        differed = framework.read(self.done_in_graph) == 2
        self.done_in_graph.assign(1)
        return negated(differed)

    def _moment(self, gradients: Sequence[Gradient]) -> Moment | None:
        if self.is_done or self._ranks.size() == 1:
            return None
        variables = [*self._variables.all, *self.shared_state()]
        return self._framework.moment(variables, [g.values for g in gradients])

    def _run(self) -> Truth:
        ranks, trained = self._ranks, self._variables.all
        weights, statistics = self._replica.given()
        compared = self.shared_weights(trained) + weights + self.scales
        differed = ranks.broadcast(compared, "initial weights", compare=True)
        # The first batches have moved these, and a valid update is about to average them.
        share = functools.partial(ranks.broadcast, statistics, "initial statistics")
        if statistics:
            self._framework.cond(differed, share, nothing, lambda: statistics)
        others = self._variables.new_among([w for model in self._models for w in model.weights])
        known = set(map(id, weights + statistics))
        others = [weight for weight in others if id(weight) not in known]
        ranks.broadcast(self.shared_weights(others) + self.shared_state(), "optimizer state")
        return differed


_REPLACED = (
    "the ranks' weights differed, so all took those of rank %d in place of the first update. To "
    "keep that update, seed the ranks alike or call broadcast_variables(model.weights, 0) first. "
    "Every rank must list the same variables, with None for a gradient that it lacks."
)
