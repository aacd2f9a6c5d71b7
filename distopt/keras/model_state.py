"""Broadcasts a model with its optimizer, where only some ranks may have built them."""

from typing import Any

from distopt import adapted
from distopt.collectives.objects import allgather_object
from distopt.keras.frameworks import framework_named
from distopt.keras.library import backend_of, library_of
from distopt.keras.optimizers import pipelines_of
from distopt.keras.update.ranks import Ranks
from distopt.world.process_sets import ProcessSet, root_in

_NAME = "BroadcastGlobalVariablesCallback"


def build_alike(model: Any, root_rank: int, process_set: ProcessSet) -> bool:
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


def broadcast(model: Any, root_rank: int, process_set: ProcessSet, local: list[Any]) -> None:
    optimizer = model.optimizer
    # A rank that has loaded a checkpoint has slots that the others have yet to create.
    if len(set(allgather_object(len(_state_of(optimizer)), _NAME, process_set))) > 1:
        if not hasattr(optimizer, "build"):
            optimizer._create_all_weights(model.trainable_weights)
        elif not getattr(optimizer, "built", getattr(optimizer, "_built", False)):
            optimizer.build(model.trainable_weights)

    excluded = set(map(id, local))
    weights = [w for w in model.weights if hasattr(w, "assign") and id(w) not in excluded]
    state = [] if (pipelines := pipelines_of(model)) else _state_of(optimizer)
    for pipeline in pipelines:
        weights = pipeline.start.shared_weights(weights)
        state += pipeline.start.shared_state() + pipeline.start.scales
    framework = framework_named(backend_of(library_of(model)))
    Ranks(framework, process_set).broadcast(weights + state, _NAME, root_rank=root_rank)
    adapted.refresh(model)


def _plain(value: Any) -> Any:
    """Without Keras's tracked containers, which a loaded model has and pickling breaks."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return value


def _state_of(optimizer: Any) -> list[Any]:
    variables = getattr(optimizer, "variables", [])
    return list(variables if isinstance(variables, list) else variables())
