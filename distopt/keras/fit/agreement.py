"""Keeps the ranks of a `fit` alike: when it begins, and after callbacks have made decisions."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

import distopt
from distopt import adapted
from distopt.keras.models import pipelines_of, shared_weights
from distopt.keras.update.pipeline import Pipeline
from distopt.log import logger
from distopt.world.queries import rank

# Ranks that are still exchanging gradients see this name in the error.
_END_OF_EPOCH = "the end of an epoch (every rank needs the same number of batches, none cut short)"
_RESUMING = "the epoch at which fit resumes"

# The models that each optimizer has begun to train.
_begun: weakref.WeakKeyDictionary[Pipeline, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()
_running: dict[int, str] = {}  # by the id of a model, its method that is training it
_warned: weakref.WeakSet[Any] = weakref.WeakSet()


def around(method: str, original: Any) -> Callable[..., Any]:
    """A loop of the user's own may drive callbacks on one rank only, and is left alone."""

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        _running[id(self)] = method
        try:
            return original(self, *args, **kwargs)
        finally:
            _running.pop(id(self), None)

    return run


def begin_fit(callbacks: Any) -> None:
    """After the callbacks have begun, since one of them may load a backup on rank 0."""
    model = callbacks.model
    if _running.get(id(model)) == "fit" and (pipelines := pipelines_of(model)):
        _drop_unfit_function(model, pipelines)
        _begin(model, pipelines)
        if model.train_function is None:
            model.make_train_function()
        if hasattr(model, "_initial_epoch") and (pipelines := _broadcasting(model)):  # Keras 3
            [[epoch], *_] = _of_all_ranks(pipelines, [model._initial_epoch or 0], _RESUMING)
            model._initial_epoch = int(epoch) or None


def around_resuming(original: Any) -> Callable[..., Any]:
    """tf_keras asks for the epoch and the step of a backup, which only rank 0 may have."""

    def counters(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = original(self, *args, **kwargs)
        if not (pipelines := _broadcasting(self)):
            return own
        return tuple(map(int, _of_all_ranks(pipelines, list(own), _RESUMING)[0]))

    return counters


def begin_batch(model: Any) -> None:
    """Before `train_on_batch` makes its function, when Keras has built what it can."""
    if _running.get(id(model)) == "train_on_batch" and (pipelines := pipelines_of(model)):
        _drop_unfit_function(model, pipelines)
        if _is_new(model, pipelines):
            _begin(model, pipelines)


def begin_epoch(callbacks: Any) -> None:
    _agree(callbacks.model, "the start of an epoch")


def end_batch(callbacks: Any) -> None:
    """`TerminateOnNaN` judges by its own rank's loss. Only a fit that has it pays for this."""
    kinds = (kind for callback in callbacks.callbacks for kind in type(callback).__mro__)
    if any(kind.__name__ == "TerminateOnNaN" for kind in kinds):
        model = callbacks.model
        if pipelines := _broadcasting(model):
            stops = np.array(bool(model.stop_training))
            where = pipelines[0].ranks.process_set
            stops = distopt.allreduce(
                stops, name="TerminateOnNaN", op=distopt.Max, process_set=where
            )
            model.stop_training = bool(stops)


def end_epoch(callbacks: Any) -> None:
    _agree(callbacks.model, _END_OF_EPOCH)


def end_fit(callbacks: Any) -> None:
    """Each rank's `EarlyStopping` may have restored the weights of another epoch."""
    if pipelines := _broadcasting(callbacks.model):
        restores = any(getattr(c, "restore_best_weights", False) for c in callbacks.callbacks)
        if _of_all_ranks(pipelines, [restores], "the end of fit").any():
            weights = shared_weights(callbacks.model, callbacks.model.weights)
            pipelines[0].ranks.broadcast(weights, "restored weights")


def _is_new(model: Any, pipelines: list[Pipeline]) -> bool:
    return any(model not in _begun.get(pipeline, ()) for pipeline in pipelines)


def _drop_unfit_function(model: Any, pipelines: list[Pipeline]) -> None:
    # One that was traced before the optimizer was wrapped does not exchange.
    if _is_new(model, pipelines) and any(pipeline.was_built for pipeline in pipelines):
        model.train_function = None
    exchanges = any(pipeline.ranks.size() > 1 for pipeline in pipelines)
    if exchanges and model.jit_compile and not pipelines[0].framework.collectives.can_compile():
        if rank() == 0:
            logger.warning("XLA cannot run the exchange here, so training has jit_compile=False.")
        model.jit_compile, model.train_function = False, None


def _begin(model: Any, pipelines: list[Pipeline]) -> None:
    for pipeline in pipelines:
        pipeline.variables.notice_local_layers()
        pipeline.joining.cover(model)
    if broadcasting := _broadcasting(model):
        _share(model, broadcasting, has_begun=not _is_new(model, pipelines))
    for pipeline in pipelines:
        _begun.setdefault(pipeline, weakref.WeakSet()).add(model)


def _share(model: Any, pipelines: list[Pipeline], has_begun: bool) -> None:
    """What some rank has not built yet is left to the first pass."""
    framework, ranks = pipelines[0].framework, pipelines[0].ranks
    has_weights = has_begun or not framework.builds_in_first_step or _is_built(model)
    layers = adapted.adapted_layers(model)
    own = [has_weights, has_begun, *(bool(pipeline.variables.all) for pipeline in pipelines)]
    everyone = _of_all_ranks(pipelines, [len(layers), *own], "the start of fit")
    has_weights, has_begun, *are_built = everyone[:, 1:].all(axis=0)
    if layers and (everyone[:, 0] == len(layers)).all():
        _share_normalizations(model, layers, pipelines, has_begun)
    if not has_weights:
        for pipeline in pipelines:
            pipeline.start.postpone(model)
        return
    trainable = shared_weights(model, model.trainable_weights)
    differed = ranks.broadcast(trainable, "initial weights", compare=has_begun)
    # While training merely goes on, each rank keeps its statistics and recurrent states.
    others = model.non_trainable_weights if differed or not has_begun else _frozen(model)
    if others := shared_weights(model, others):
        ranks.broadcast(others, "initial weights")
    for pipeline, is_built in zip(pipelines, are_built, strict=True):
        if is_built:
            pipeline.start.share_state()


def _share_normalizations(
    model: Any, layers: list[Any], pipelines: list[Pipeline], has_begun: bool
) -> None:
    weights = shared_weights(model, [weight for layer in layers for weight in layer.weights])
    differed = pipelines[0].ranks.broadcast(weights, "adapted statistics", compare=True)
    if differed or not has_begun:
        model.train_function = None  # whose maker may be the caller
        adapted.refresh(model)


def _frozen(model: Any) -> list[Any]:
    """The weights of frozen layers, but not of those that carry a state from batch to batch."""
    layers = list(model._flatten_layers())
    stateful = [layer for layer in layers if vars(layer).get("stateful")]
    chosen = {id(w) for layer in layers if not layer.trainable for w in layer.weights}
    chosen -= {id(w) for layer in stateful for w in layer.weights}
    return [weight for weight in model.non_trainable_weights if id(weight) in chosen]


def _is_built(model: Any) -> bool:
    """A layer without a `build` of its own has had its weights from the start."""
    return all(
        layer.built or type(layer).build.__qualname__ in ("Layer.build", "Model.build")
        for layer in model._flatten_layers()
    )


def _agree(model: Any, name: str) -> None:
    """All stop if any rank wants to, and all take the learning rates of the first."""
    if not (pipelines := _broadcasting(model)):
        return
    rates = [rate for pipeline in pipelines for rate in pipeline.family.rates()]
    own = [bool(model.stop_training), *(float(rate.numpy()) for rate in rates)]
    decisions = _of_all_ranks(pipelines, own, name)
    if (decisions == decisions[0]).all():
        return
    model.stop_training = bool(decisions[:, 0].any())
    for rate, value in zip(rates, decisions[0, 1:], strict=True):
        rate.assign(float(value))
    if pipelines[0].ranks.is_first() and model not in _warned:
        _warned.add(model)
        logger.warning(
            "the ranks' callbacks decided differently, so all take the learning rate of rank %d, "
            "and stop if one does. To decide on all ranks' data, add MetricAverageCallback.",
            rank(),
        )


def _broadcasting(model: Any) -> list[Pipeline]:
    """None if they have different process sets, since no set may then decide for the model."""
    pipelines = pipelines_of(model) if id(model) in _running else []
    chosen = [pipeline for pipeline in pipelines if pipeline.settings.broadcast]
    is_one_set = len({pipeline.ranks.process_set for pipeline in pipelines}) == 1
    return chosen if chosen and is_one_set and chosen[0].ranks.size() > 1 else []


def _of_all_ranks(pipelines: list[Pipeline], numbers: list[Any], name: str) -> Any:
    return distopt.allgather(np.array([numbers], np.float64), name, pipelines[0].ranks.process_set)
