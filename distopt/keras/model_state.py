"""Broadcasts a model with its optimizer, where only some ranks may have built them."""

from typing import Any

from distopt.collectives.objects import allgather_object
from distopt.keras.frameworks import framework_named
from distopt.keras.library import backend_of, library_of
from distopt.keras.optimizers import pipelines_of
from distopt.keras.update import start

_NAME = "BroadcastGlobalVariablesCallback"


def build_alike(model: Any, root_rank: int) -> bool:
    """Builds models as on `root_rank`, if that can be done. Returns whether all are now built."""
    config = model.get_build_config() if model.built else None
    ranks = allgather_object((model.built, config), name=_NAME)
    if all(built for built, _ in ranks):
        return True
    if not (config := ranks[root_rank][1]):
        return False
    if not model.built:
        model.build_from_config(config)
    return all(allgather_object(model.built, name=_NAME))


def broadcast(model: Any, root_rank: int, local: list[Any]) -> None:
    optimizer = model.optimizer
    # A rank that has loaded a checkpoint has slots that the others have yet to create.
    if len(set(allgather_object(len(_state_of(optimizer)), name=_NAME))) > 1:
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
    start.broadcast(framework, weights + state, _NAME, root_rank=root_rank)


def _state_of(optimizer: Any) -> list[Any]:
    variables = getattr(optimizer, "variables", [])
    return list(variables if isinstance(variables, list) else variables())
