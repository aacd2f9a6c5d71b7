"""What must be equal on the ranks of a tape: its variables, and the models around them."""

import dataclasses
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import could_possibly_record, stop_recording

from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Average, Sum
from distopt.tensorflow import gradients, native, order, variables, xla
from distopt.tensorflow.variables import backend_variable, peek, when
from distopt.traced import (
    graph_calls,
    keras_hyperparameters,
    keras_models,
    keras_observer,
    keras_seeds,
    keras_variables,
)
from distopt.traced.checks import Check, Item, Probe, Variable
from distopt.traced.graph_calls import GraphCall
from distopt.traced.keras_models import Listing, Models
from distopt.traced.keras_statistics import LABEL, Mean
from distopt.traced.learners import Learner
from distopt.traced.naming import label_of
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, global_process_set, group_of

_REPLICAS = "_distopt_replicas"
_MOST_REPLICAS = 16  # of one variable, among those that no graph uses

# By job, when the search for its models began, and when a tape last took gradients.
_observed_since: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()
_last_gradients: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()
separated: weakref.WeakSet[Any] = weakref.WeakSet()


def observe(has_tape: bool = False) -> None:
    """A script may wrap its tape only after the forward pass, and go on to another model at any
    time. So this lasts for the job, unless an optimizer's first pass comes before any tape."""
    if graph_calls.ranks_together(global_process_set) > 1:
        job = group_of(global_process_set)
        keras, tf_keras = map(sys.modules.get, ("keras", "tf_keras"))
        is_ours = keras and keras.backend.backend() == "tensorflow"
        for library in filter(None, (is_ours and keras, tf_keras)):
            time = keras_observer.start(library, could_possibly_record, job if has_tape else None)
            _observed_since.setdefault(job, time)


def separate_noise(things: Sequence[Any]) -> None:
    """Gives each rank's models dropout of their own, once."""
    for model in filter(keras_variables.is_layer, things):
        if model not in separated and model.built and global_process_set.size() > 1:
            separated.add(model)
            with tf.init_scope():
                keras_seeds.separate(model, may_be_tracing=True)
                keras_variables.note_own_seeds(model, backend_variable)


def replica_of(sources: Sequence[Any], process_set: ProcessSet) -> "Replica | None":
    """A tape lasts for one step, so the first of its variables keeps what outlasts it."""
    trained = [source for source in sources if isinstance(backend_variable(source), tf.Variable)]
    if not trained or process_set.size() == 1 or order.is_being_saved():
        return None
    known = vars(backend_variable(trained[0])).setdefault(_REPLICAS, {})
    key = (group_of(process_set), *(id(backend_variable(variable)) for variable in trained))
    replica: Replica = known.pop(key, None) or Replica(trained, process_set)
    known[key] = replica
    untraced = [each for each, replica in known.items() if not replica.check.traced]
    for each in {*untraced[:-_MOST_REPLICAS], *(k for k in known if k[0].engine.has_lost_a_rank)}:
        del known[each]
    return replica


class Replica(Learner):
    """It never broadcasts by itself, since a tape cannot take back the step that it is in."""

    def __init__(self, trained: list[Variable], process_set: ProcessSet) -> None:
        super().__init__(process_set)
        within = "" if process_set is global_process_set else ", process_set"
        call = f"broadcast_variables(variables, {process_set.ranks[0]}{within})"
        remedy = (
            f"set hyper-parameters alike on all ranks, and call {call} with all of the model's and "
            "the optimizer's that are not local"
        )
        self.check = Check(process_set, variables, remedy)
        self.has_met = False
        self._trained = trained
        self._names: Sequence[str] = ()
        self._optimizers: list[Any] = []
        self._models = Models(process_set, backend_variable, self._is_local)
        self._listing: tuple[Any, Listing] | None = None  # and what it was made for

    def describe(self, attached: list[Any], local_names: Sequence[str], has_local: bool) -> None:
        """Takes the arguments of the present tape."""
        self._optimizers = [each for each in attached if hasattr(each, "apply_gradients")]
        if has_local:  # whose slots a plain optimizer does not tell from the others
            attached = [each for each in attached if not hasattr(each, "apply_gradients")]
        self._models.attached, self._names = attached, local_names

    def agree_on_models(self, local_sources: Sequence[Any]) -> None:
        """All ranks call this when it is new to any of them."""
        models, job = self._models, group_of(global_process_set)
        if not (self.has_met or models.has_model()) and job in _observed_since:
            models.observe(_observed_since[job], self._trained, _last_gradients.get(job, 0))
        labels = [*map(label_of, [*self._trained, *local_sources]), *models.names([])]
        keras_variables.check_names(self._names, labels)
        models.agree(self.check.ranks)
        separate_noise([*models.attached, *(model for _, model in models.observed)])
        self.has_met, self._listing = True, None

    def exchange(self, call: GraphCall, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Reduces the dense gradients, and the count of ranks that follows them."""
        _last_gradients[group_of(global_process_set)] = keras_observer.now()
        listing = self._listed()
        if self._models.attached or self._models.observed:
            self.number()
        probe = self._probe(listing)
        plain = call.plain(ALLREDUCE, "the replica", op=Average)
        is_recorded = could_possibly_record()
        with stop_recording():
            statistics = Mean(variables, listing.statistics) if listing.statistics else None
            if is_recorded:  # the check has no gradient
                self._carry(plain, [], statistics, probe)
        if is_recorded:
            return gradients.allreduce(call, tensors)
        *sent, counter = tensors
        probe.gradients = len(sent)
        riding = statistics if call.op in (Average, Sum) and not call.wire else None
        results = self._carry(call, sent, riding, probe, [counter])
        if statistics and not riding:
            statistics.assign(native.exchange(plain, [statistics.sent])[0])
        return results

    def shared(self) -> list[Any]:
        """The tape's own variables catch up one by one, so the first only helps to pair this up."""
        listing = self._list()
        _, scalars = keras_hyperparameters.hyperparameters(self._optimizers, False)
        around = [item for item in listing.items if item.key[0] != "weight"]
        others = self._models.settled(self._models.comparable(around + scalars))
        return [self._trained[0], *others, *listing.statistics]

    def broadcast(self, root_rank: int) -> None:
        self._take_from(root_rank, "join", self.shared())

    def _carry(
        self,
        call: GraphCall,
        sent: list[tf.Tensor],
        statistics: Mean | None,
        probe: Probe,
        last: Sequence[tf.Tensor] = (),
    ) -> list[tf.Tensor]:
        answer = [tf.constant(0)] if probe.is_compiled else []
        tensors = [*sent, *([statistics.sent] if statistics else ()), *last, *answer]
        call = dataclasses.replace(call, labels=(*call.labels, LABEL), probe=probe)
        results = native.exchange(call, tensors)
        if statistics:
            statistics.assign(results.pop(len(sent)))
        if probe.is_compiled:
            needs_repair, first = results.pop() > 0, self.process_set.ranks[0]
            repaired = self._models.settled(probe.items())
            when(needs_repair, lambda: self._take_from(first, "repair", repaired))
        return results

    def _take_from(self, root_rank: int, name: str, chosen: list[Variable]) -> None:
        call = graph_calls.broadcast(root_rank, name, self.process_set)
        values = native.exchange(call, list(map(peek, chosen)))
        for variable, value in zip(chosen, values, strict=True):
            backend_variable(variable).assign(value)

    def _probe(self, listing: Listing) -> Probe:
        plain, scalars = keras_hyperparameters.hyperparameters(self._optimizers, False)
        is_traced = not tf.executing_eagerly()
        probe = self._models.probe(
            self.check, plain, scalars, listing, None if is_traced else self._list
        )
        if is_traced:
            probe.is_compiled = xla.is_compiling()
            probe.watch([item.variable for item in listing.items])
        return probe

    def _listed(self) -> Listing:
        """Eager steps keep the list from one look to the next."""
        if not tf.executing_eagerly():
            return self._list()
        purpose = (self.check.looks, self._names, *map(id, self._models.attached))
        if self._listing is None or self._listing[0] != purpose:
            self._listing = (purpose, self._list())
        return self._listing[1]

    def _list(self) -> Listing:
        models = self._models
        contents = models.contents(self._trained, [], False)
        weights = models.claim(self._trained, False)
        is_optimizer = {
            i for i, each in enumerate(models.attached) if hasattr(each, "apply_gradients")
        }
        state: list[Item] = [item for item in contents.items if item.key[1] in is_optimizer]
        weights += [item for item in contents.items if item.key[1] not in is_optimizer]
        return keras_models.listing(weights, state, contents.statistics)

    def _is_local(self, variable: Variable) -> bool:
        return bool(self._names) and keras_variables.is_named(label_of(variable), self._names)
