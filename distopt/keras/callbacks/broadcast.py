"""Broadcasts a model with its optimizer, where only some ranks may have built them."""

from typing import Any

from distopt.base.checks import check_integer
from distopt.collectives.objects import allgather_object
from distopt.keras.fit.callback import Callback, Logs
from distopt.keras.frameworks import framework_named
from distopt.keras.models import pipelines_of, shared_weights
from distopt.keras.update.ranks import Ranks
from distopt.traced import adapted, keras_variables, learners
from distopt.traced.keras_library import backend_of, library_of, variables_of
from distopt.world.process_sets import ProcessSet, global_process_set, is_member, root_in

_NAME = "BroadcastGlobalVariablesCallback"


class BroadcastGlobalVariablesCallback(Callback):
    """Gives every rank the weights and optimizer state of `root_rank` when `fit` begins.

    If that rank's model has no weights yet, it happens after the first batch.
    """

    def __init__(
        self, root_rank: int, device: str = "", process_set: ProcessSet = global_process_set
    ) -> None:
        super().__init__(process_set)
        self.root_rank = check_integer("root_rank", root_rank, 0)
        self._local: list[Any] = []
        self._is_done = False

    def register_local_var(self, var: Any) -> None:
        """Leaves a variable as it is on each rank. The optimizer's local variables need no call."""
        if not keras_variables.is_variable(var):
            raise TypeError(f"A local variable must be a variable, not {type(var).__name__}.")
        self._local.append(var)
        keras_variables.keep_local(framework_named(backend_of(library_of(var))).inner(var))

    def on_train_begin(self, logs: Logs = None) -> None:
        if is_member(self.process_set):
            root_in(self.process_set, self.root_rank)
        self._is_done = self._size() == 1 or _build_alike(
            self.model, self.root_rank, self.process_set
        )
        if self._is_done:
            self._broadcast()

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        """The hook's older name, which Keras calls too, and custom loops may call alone."""
        if not self._is_done:
            self._is_done = True
            self._broadcast()

    def _broadcast(self) -> None:
        if self._size() > 1:
            _broadcast_model(self.model, self.root_rank, self.process_set, self._local)


def _build_alike(model: Any, root_rank: int, process_set: ProcessSet) -> bool:
    """Builds models as on `root_rank`, if that can be done. Returns whether all are now built."""
    config = _plain(model.get_build_config()) if model.built else None
    ranks = allgather_object((model.built, config), _NAME, process_set)
    if all(built for built, _ in ranks):
        return True
    if not (config := ranks[root_in(process_set, root_rank)][1]):
        return False
    if not model.built:
        model.build_from_config(config)
    return all(allgather_object(model.built, _NAME, process_set))


def _broadcast_model(model: Any, root_rank: int, process_set: ProcessSet, local: list[Any]) -> None:
    optimizer = model.optimizer
    # A rank that has loaded a checkpoint has slots that the others have yet to create.
    if len(set(allgather_object(len(variables_of(optimizer)), _NAME, process_set))) > 1:
        if not hasattr(optimizer, "build"):
            optimizer._create_all_weights(model.trainable_weights)
        elif not getattr(optimizer, "built", getattr(optimizer, "_built", False)):
            optimizer.build(model.trainable_weights)

    excluded = set(map(id, local))
    weights = [w for w in model.weights if hasattr(w, "assign") and id(w) not in excluded]
    weights = shared_weights(model, weights)
    state = [] if (pipelines := pipelines_of(model)) else variables_of(optimizer)
    for pipeline in pipelines:
        state += pipeline.shared_state() + pipeline.scales()
    framework = framework_named(backend_of(library_of(model)))
    learners.prepare_broadcast(weights, root_rank, process_set)
    Ranks(framework, process_set).broadcast(weights + state, _NAME, root_rank=root_rank)
    adapted.refresh(model)


def _plain(value: Any) -> Any:
    """Without Keras's tracked containers, which a loaded model has and pickling breaks."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return value
