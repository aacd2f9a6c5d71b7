"""Makes the ranks alike in what must be equal, and unlike in their noise, before they train."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from distopt.base.log import logger
from distopt.keras.fit import preprocessing
from distopt.keras.models import shared_weights
from distopt.keras.update.exchange import Exchange
from distopt.keras.update.pipeline import Pipeline
from distopt.traced import adapted, keras_seeds
from distopt.traced.keras_variables import is_marked_local
from distopt.training.active import ActiveRanks
from distopt.world.queries import rank

# The models that each optimizer has begun to train, by its exchange, which lasts for a generation.
_begun: weakref.WeakKeyDictionary[Exchange, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def begin(
    model: Any, pipelines: list[Pipeline], ranks: ActiveRanks | None, broadcasting: list[Pipeline]
) -> None:
    """It may leave the model without a `train_function`. `ranks` are those that agree, if any."""
    drop_unfit_function(model, pipelines)
    is_one_set = len({pipeline.ranks.process_set for pipeline in pipelines}) == 1
    inner = pipelines[0].framework.inner
    list_weights = functools.partial(_other_weights, weakref.ref(model), inner, is_one_set)
    for pipeline in pipelines:
        pipeline.variables.notice_local_layers()
        pipeline.cover(model if is_one_set else None, list_weights)
    if ranks:
        preprocessing.check(model, ranks)
        if broadcasting:
            _share(model, broadcasting, ranks, has_begun=not is_new(model, pipelines))
    if any(pipeline.ranks.size() > 1 for pipeline in pipelines):
        keras_seeds.separate(model)
    for pipeline in pipelines:
        _begun.setdefault(pipeline.exchange, weakref.WeakSet()).add(model)


def is_new(model: Any, pipelines: list[Pipeline]) -> bool:
    return any(model not in _begun.get(pipeline.exchange, ()) for pipeline in pipelines)


def drop_unfit_function(model: Any, pipelines: list[Pipeline]) -> None:
    # One that was traced before the optimizer was wrapped does not exchange.
    if is_new(model, pipelines) and any(pipeline.was_built for pipeline in pipelines):
        model.train_function = None
    exchanges = any(pipeline.ranks.size() > 1 for pipeline in pipelines)
    if exchanges and model.jit_compile and not pipelines[0].framework.collectives.can_compile():
        if rank() == 0:
            logger.warning("XLA cannot run the exchange here, so training has jit_compile=False.")
        model.jit_compile, model.train_function = False, None


def _share(model: Any, pipelines: list[Pipeline], together: ActiveRanks, has_begun: bool) -> None:
    """What some rank has not built yet is left to the first pass."""
    framework, ranks = pipelines[0].framework, pipelines[0].ranks
    has_weights = has_begun or not framework.builds_in_first_step or _is_built(model)
    layers = adapted.adapted_layers(model)
    own = [has_weights, has_begun, *(bool(pipeline.variables.all) for pipeline in pipelines)]
    counts, *flags = zip(
        *together.gather_objects([len(layers), *own], "what is built").values(), strict=True
    )
    has_weights, has_begun, *are_built = map(all, flags)
    if layers and len(set(counts)) == 1:
        weights = shared_weights(model, [weight for layer in layers for weight in layer.weights])
        if ranks.broadcast(weights, "adapted statistics", compare=True) or not has_begun:
            model.train_function = None
            adapted.refresh(model)
    if not has_weights:
        for pipeline in pipelines:
            pipeline.start.postpone(model)
        return
    ranks.broadcast(shared_weights(model, model.weights), "initial weights")
    for pipeline, is_built in zip(pipelines, are_built, strict=True):
        if is_built:
            pipeline.start.share_state()
        else:
            pipeline.start.reset()


def _other_weights(reference: Callable[[], Any], inner: Any, is_one_set: bool) -> list[Any]:
    """A weight average is trainable too. So is what an optimizer of other ranks trains."""
    if (model := reference()) is None:
        return []
    fixed = {id(weight) for layer in adapted.adapted_layers(model) for weight in layer.weights}
    weights = model.weights if is_one_set else model.non_trainable_weights
    return shared_weights(
        model, [w for w in weights if id(w) not in fixed and not is_marked_local(inner(w))]
    )


def _is_built(model: Any) -> bool:
    """A layer without a `build` of its own has had its weights from the start."""
    return all(
        layer.built or type(layer).build.__qualname__ in ("Layer.build", "Model.build")
        for layer in model._flatten_layers()
    )
