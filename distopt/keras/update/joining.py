"""An optimizer's part in `join()`."""

from collections.abc import Callable, Sequence
from typing import Any

from distopt.keras.frameworks.base import Variable, nothing
from distopt.keras.update.replica import Replica
from distopt.keras.update.resuming import Resuming
from distopt.keras.update.state import State
from distopt.traced.learners import Learner


class Joining(Learner):
    def __init__(
        self, state: State, replica: Replica, resuming: Resuming, flush: Callable[[], None]
    ) -> None:
        super().__init__(state.settings.process_set)
        self._state = state
        self._replica, self._resuming, self._flush = replica, resuming, flush
        self.list_weights: Callable[[], list[Variable]] | None = None  # of the model in `fit`

    def shared(self) -> list[Variable]:
        state = self._state
        attached = [v for each in self._replica.given(with_covered=False) for v in each]
        others = state.variables.new_among((self.list_weights or list)() + attached)
        weights = state.variables.all + others
        variables = self._replica.shared_weights(weights) + state.shared_state() + state.scales()
        return variables if all(map(state.framework.holds_value, variables)) else []

    def touched(self) -> list[Variable]:
        return self.shared() + self._replica.observed() + self._state.all_variables()

    def broadcast(self, root_rank: int) -> None:
        state = self._state
        state.ranks.broadcast(self.shared(), "join", root_rank=root_rank)
        state.exchange.catch_up(root_rank)
        self._replica.catch_up(root_rank)

    def after_join(self, is_paired: bool) -> None:
        replica = self._replica
        if not is_paired:  # some rank will take its next pass for the first
            replica.has_met = self.list_weights is not None or bool(replica.check.traced)

    def before_broadcast(self) -> None:
        self._replica.recover()
        self._replica.check.make_due()

    def loaded(self) -> Any:
        return self._resuming.loaded()

    def take_loaded(self, loaded: Any) -> None:
        self._resuming.take_loaded(loaded)

    def trains_any(self, variables: Sequence[Variable]) -> bool:
        known = self._state.variables
        return len(known.new_among(variables)) < len(set(map(id, variables)))

    def before_join(self) -> None:
        state, framework = self._state, self._state.framework
        if state.window.length > 1 and all(map(framework.holds_value, state.all_variables())):
            flush = framework.untraced(self._flush)
            framework.cond(state.window.has_passes(), flush, nothing, state.all_variables)
        if state.outer_steps:
            self._replica.merge()  # which raises unless all have made the same number of updates
