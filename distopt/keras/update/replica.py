"""What must be equal on all of an optimizer's ranks, and its part in each update."""

import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from distopt.base.errors import DistoptError, MismatchError
from distopt.collectives.arguments import Adasum
from distopt.collectives.objects import broadcast_object
from distopt.keras.frameworks.base import Tensor, Variable, nothing
from distopt.keras.update.exchange import Rider
from distopt.keras.update.resuming import Resuming
from distopt.keras.update.state import State
from distopt.traced import (
    adapted,
    checks,
    keras_hyperparameters,
    keras_models,
    keras_observer,
    keras_seeds,
    keras_variables,
)
from distopt.traced.checks import Check, Item, Probe
from distopt.traced.keras_library import backend_of
from distopt.traced.keras_models import Contents, Listing, Models
from distopt.traced.keras_statistics import Mean
from distopt.traced.naming import label_of
from distopt.training import merging
from distopt.training.active import ActiveRanks

_REMEDY = "call optimizer.broadcast_replica() on all ranks"


class Shared(NamedTuple):
    weights: list[Variable]
    statistics: list[Variable]


class Replica:
    """The trained variables, the optimizer's state, and the models around them."""

    def __init__(self, state: State, resuming: Resuming, attached: Sequence[Any]) -> None:
        self._resuming = resuming
        self._state, self._framework = state, state.framework
        framework, process_set = state.framework, state.settings.process_set
        self.models = Models(process_set, framework.inner, state.variables.is_local)
        self._everyone = ActiveRanks(process_set, "the replica")
        self._begin_checks()
        self.has_met = False
        # Under JAX, the model's non-trainable variables and their values as a step of fit() began.
        self.lent: list[tuple[Variable, Tensor]] | None = None
        self._covered: weakref.ref[Any] | None = None
        self._listing: tuple[int, Listing] | None = None  # and the looks that came before it
        self._observed_since = 0
        self.attach(attached)
        if self._state.ranks.size() > 1:
            keras_models.unstarted().add(self)
            if not self.models.has_model():
                library = sys.modules[self._state.family.library]
                is_differentiating = self._framework.is_differentiating
                self._observed_since = keras_observer.start(library, is_differentiating, self)

    def attach(self, things: Sequence[Any]) -> None:
        if self.check.traced:
            raise DistoptError(
                "Nothing can be attached once a step has been traced, because that graph would "
                "leave it out. Attach it earlier."
            )
        self.models.attached += things
        self._separate_noise(things)
        self.changed()

    def restart(self, model: Any) -> None:
        """For a new generation. `model` is attached, unless one is."""
        self._begin_checks()
        self.has_met, self.lent, self.models.observed = False, None, []
        self.attach([] if self.models.has_model() else [model])

    def cover(self, model: Any | None) -> None:
        """The model that `fit` trains, or None if no one set of ranks may speak for it."""
        keras_observer.stop(self)
        self._covered = None if model is None else weakref.ref(model)
        self.models.observed, self.has_met = [], True
        self.changed()

    def changed(self) -> None:
        self._listing = None
        self.check.make_due()

    def agree_on_models(self) -> None:
        """At the first pass, which all ranks make or trace together."""
        state, models = self._state, self.models
        keras_observer.stop(self)
        if not self.has_met and not models.has_model():
            models.observe(self._observed_since, state.variables.all)
        if names := state.variables.names_to_check:
            labels = [*map(label_of, state.variables.all), *models.names(self._also())]
            keras_variables.check_names(names, labels)
        # JAX may trace on one rank alone, and its step shows no observed variable anyway.
        if not self.has_met and not self._framework.is_functional:
            with self._framework.outside_graph():
                models.agree(self._everyone)
                self._resuming.agree()
                self._take_in_latecomers()
                self._separate_noise([*models.attached, *(each for _, each in models.observed)])
        self.has_met = True
        if self._framework.is_tracing():
            self._note_unseen()

    def catch_up(self, root_rank: int) -> None:
        """After `join()`: the plain hyper-parameters, and the models that were observed."""
        # A stateless loop holds the values of those itself.
        self._take_from(root_rank, "join", [] if self._framework.is_functional else self.observed())

    def broadcast(self, root_rank: int) -> None:
        """All that the check compares, and so nothing that is local. All ranks call this."""
        state, where = self._state, self._state.ranks.process_set
        self.recover()
        loaded = self._resuming.loaded()
        theirs = broadcast_object(loaded, root_rank, "what is loaded", where)
        if theirs is not loaded:
            self._resuming.take_loaded(theirs)
        state.variables.notice_local_layers()
        listing, (_, scalars) = self._list(), self._hyperparameters()
        items = scalars + self.models.comparable(listing.items)
        variables = [item.variable for item in items] + listing.statistics
        state.ranks.broadcast(variables, "broadcast_replica", root_rank=root_rank)
        self._take_from(root_rank, "broadcast_replica", [])
        models = [*self.models.attached, *self._also(), *(each for _, each in self.models.observed)]
        for model in filter(keras_variables.is_layer, models):
            adapted.refresh(model)

    def merge(self) -> None:
        state, framework = self._state, self._framework
        if not state.memory.kinds or state.ranks.size() == 1:
            return
        if framework.is_tracing():
            raise DistoptError("merge() cannot be traced. Call it between two steps.")
        for counter in filter(framework.holds_value, state.family.counters()):
            framework.to_array(framework.peek(counter))  # waits for the steps that JAX has queued
        weight = merging.merge_memory(state.memory.arrays, state.ranks.process_set)
        if not state.outer_steps:
            return
        contents = self._contents(self._also())
        others = self.models.comparable(contents.items)
        weights = self.shared_weights(
            [*state.variables.all, *(i.variable for i in others), *contents.statistics]
        )
        counts = [each for each in weights if "float" not in framework.dtype(each)]
        state.ranks.average([each for each in weights if "float" in framework.dtype(each)], weight)
        scale = state.present_scale()
        state.ranks.broadcast(counts + state.shared_state() + state.scales(), "merge")
        state.follow_scale(scale)
        if state.scaler:
            state.scaler.update_mirrors()

    def _take_from(self, root_rank: int, name: str, observed: list[Variable]) -> None:
        """The plain hyper-parameters, and those variables if all ranks have them."""
        state, parts = self._state, self._state.family.parts()
        own = (
            list(map(keras_hyperparameters.plain_attributes, parts)),
            len(observed),
            self.has_met,
        )
        by_rank = self._everyone.gather_objects(own, name)
        settings, _, self.has_met = by_rank[root_rank]
        for part, values, present in zip(parts, settings, own[0], strict=True):
            for key in present.keys() & values.keys():
                if values[key] != present[key]:
                    setattr(part, key, values[key])
        if observed and {count for _, count, _ in by_rank.values()} == {len(observed)}:
            state.ranks.broadcast(observed, name, root_rank=root_rank)
        with merging.keeping_residuals(state.memory):
            merging.broadcast_memory(state.memory, root_rank, state.ranks.process_set)
        self.changed()

    def given(self, with_covered: bool = True) -> Shared:
        """What the script has named, and a step can reach."""
        also = self._also() if with_covered else []
        return _shared(self._reachable(self._contents(also, with_observed=False)))

    def observed(self) -> list[Variable]:
        """What `join()` may overwrite of the models that the script has not named."""
        contents = self._contents(self._also())
        named = {id(variable) for each in self.given() for variable in each}
        named.update(map(id, contents.adapted))
        variables = self.models.settled(contents.items) + contents.statistics
        return [variable for variable in variables if id(variable) not in named]

    def shared_weights(self, weights: Sequence[Variable]) -> list[Variable]:
        """Those that a broadcast may overwrite."""
        own = {id(v) for model in self._also() for v in keras_variables.batch_state(model)}
        return [
            weight
            for weight in weights
            if keras_variables.is_numeric(weight)
            and id(weight) not in own
            and not self._state.variables.is_local(weight)
        ]

    def begin_pass(self) -> None:
        self._state.statistics = [] if self.lent is not None else self._listed().statistics

    def rider(self, weight: Tensor, abstains: bool) -> Rider | None:
        if not self.check.looks:
            keras_models.unstarted().discard(self)
        if self._state.inner.size() == 1:
            return None
        statistics = (
            Mean(self._framework, self._state.statistics, weight)
            if self._state.statistics
            else None
        )
        return Rider(self._probe(abstains), statistics, self._state.needs_repair)

    def _hyperparameters(self) -> tuple[dict[str, Any], list[Item]]:
        state, is_synced = self._state, self._state.settings.broadcast
        plain, scalars = keras_hyperparameters.hyperparameters(state.family.parts(), is_synced)
        named = zip(("the loss scale", "its streak"), state.scales(), strict=False)
        scalars += [checks.setting(label, variable, is_synced) for label, variable in named]
        scalars.append(checks.setting("iterations", state.family.counters()[0], is_synced))
        return plain, scalars

    def _probe(self, abstains: bool) -> Probe:
        framework, state, listing = self._framework, self._state, self._listed()
        plain, scalars = self._hyperparameters()
        is_traced = framework.is_tracing()
        list_again = None if is_traced else self._list
        probe = self.models.probe(self.check, plain, scalars, listing, list_again)
        probe.abstains = abstains
        if is_traced:
            probe.is_compiled, probe.rescues = framework.is_compiling(), self.lent is not None
            others = [item.variable for item in listing.items]
            if probe.rescues:
                others += [variable for variable, _ in self.lent or ()] + self._rescued_state()
            elif not probe.is_compiled:  # so that an error finds the window emptied
                others += state.window.cells() + state.window.sums()
            probe.watch(others)
        return probe

    def end_lent_step(self) -> None:
        """In the scope of the step's results, of which the optimizer has seen only its own."""
        state, framework = self._state, self._framework
        if statistics := self._list().statistics:
            framework.cond(
                state.window.length == 1 or framework.read(state.stepped),
                lambda: state.exchange.average(Mean(framework, statistics)),
                nothing,
                lambda: statistics,
            )
        self.repair()

    def repair(self) -> None:
        """XLA lets the check only read. So after the update, all take the first rank's result."""
        framework, ranks = self._framework, self._state.inner
        if ranks.size() == 1 or self.lent is not None or not framework.is_compiling():
            return
        variables = self.models.settled(self._listed().items) + self._state.scales()

        def run() -> None:
            values = framework.collectives.broadcast(
                list(map(framework.peek, variables)), ranks.first(), "repair", ranks.process_set
            )
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
            flag.assign(False)

        flag = self._state.needs_repair
        framework.seldom(framework.read(flag), run, [flag, *variables])

    def recover(self) -> MismatchError | None:
        """Cleans up after a compiled step that the check has failed, and returns its error."""
        check, state = self.check, self._state
        error, rescued, check.failure, check.rescued = check.failure, check.rescued, None, []
        if error:
            self._framework.forget_failure()
            for variable, values in rescued:
                variable.assign(values)
            for buffer in state.exchange.buffers.values() if rescued else ():
                buffer.assign(self._framework.zeros_like(buffer))
            if all(map(self._framework.holds_value, state.family.counters())):
                state.window.clear()
        return error

    def _take_in_latecomers(self) -> None:
        """`join()` could give no optimizer state to a rank that had not built its optimizer."""
        state = self._state
        by_rank = self._everyone.gather_objects(state.has_passes, "who has trained")
        trained = [rank for rank, has_passes in by_rank.items() if has_passes]
        if 0 < len(trained) < len(by_rank) == state.ranks.size():
            shared = state.shared_state() + state.scales()
            state.ranks.broadcast(shared, "optimizer state", root_rank=trained[0])

    def _separate_noise(self, things: Sequence[Any]) -> None:
        """Not on PyTorch, where the script's loop may divide its data by the same generator."""
        if self._state.ranks.size() > 1 and backend_of(self._state.family.library) != "torch":
            with self._framework.outside_graph():
                for model in filter(keras_variables.is_layer, things):
                    keras_seeds.separate(model, may_be_tracing=True)
                    keras_variables.note_own_seeds(model, self._framework.inner)

    def _begin_checks(self) -> None:
        self.check = Check(self._state.inner.process_set, self._framework, _REMEDY)
        self.check.on_failure = self._fail

    def _fail(self, probe: Probe) -> None:
        if not probe.is_compiled:
            self.check.failure = None
            self._state.window.clear()
            self._state.stepped.assign(False)

    def _also(self) -> list[Any]:
        model = self._covered and self._covered()
        return [] if model is None else [model]

    def _contents(self, also: list[Any], with_observed: bool = True) -> Contents:
        state = self._state
        trained = state.variables.all + state.family.state()
        return self.models.contents(trained, also, state.settings.broadcast, with_observed)

    def _reachable(self, contents: Contents) -> Contents:
        reaches = self._state.family.reaches
        items = [item for item in contents.items if reaches(item.variable)]
        return Contents(items, list(filter(reaches, contents.statistics)), contents.adapted)

    def _listed(self) -> Listing:
        """Eager steps keep the list from one look to the next."""
        if self._framework.is_tracing() or self._state.family.is_stateless():
            return self._list()
        if self._listing is None or self._listing[0] != self.check.looks:
            self._listing = (self.check.looks, self._list())
        return self._listing[1]

    def _list(self) -> Listing:
        state = self._state
        is_synced, trained = state.settings.broadcast, state.variables.all
        weights = self.models.claim(trained, is_synced)
        contents = self._reachable(self._contents(self._also()))
        # A tape may keep variables local, and under Adasum all slots are each rank's own.
        local = filter(self.models.is_kept_local, trained)
        own = {id(slot) for variable in local for slot in state.family.slots_of(variable)}
        shared = [] if state.settings.op is Adasum else state.shared_state()
        slots = [
            Item(("state", i), f"the optimizer's {label_of(variable)!r}", variable, is_synced)
            for i, variable in enumerate(v for v in shared if id(v) not in own)
        ]
        return keras_models.listing(weights + contents.items, slots, contents.statistics)

    def _rescued_state(self) -> list[Variable]:
        window = self._state.window
        emptied = set(map(id, window.cells() + window.sums()))
        return [variable for variable in self._state.all_variables() if id(variable) not in emptied]

    def _note_unseen(self) -> None:
        """A stateless step is not given these, so they are compared as the script has read them."""
        framework, reaches = self._framework, self._state.family.reaches
        for item in self._contents(self._also()).items if not self.check.traced else ():
            variable = item.variable
            if not (reaches(variable) or variable.trainable) and framework.holds_value(variable):
                self.check.unseen[item.key] = checks.unseen(item, framework.stored(variable))


def _shared(contents: Contents) -> Shared:
    """A layer would not notice new values in its adapted weights, so those are only compared."""
    copied = set(map(id, contents.adapted))
    weights = [item.variable for item in contents.items if id(item.variable) not in copied]
    return Shared(weights, contents.statistics)
