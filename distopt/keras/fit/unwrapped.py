"""Refuses a model that has lost its distributed optimizer, by `compile` or by being loaded.

A rank may train such a model alone, and all may train it on the same data. Only if all begin from
one model with different data would they part in silence.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.keras import samples
from distopt.keras.families.conversion import family_of
from distopt.keras.models import pipelines_of
from distopt.keras.objects import is_keras_own
from distopt.keras.values import to_array
from distopt.traced.keras_library import inner_of, is_one_of_several
from distopt.traced.keras_variables import own_weights
from distopt.training.active import ActiveRanks
from distopt.world.process_sets import ProcessSet, global_process_set

# For ranks that neither come nor make another collective. One that comes later still refuses.
_PATIENCE_SECONDS = 5.0

_shared: weakref.WeakKeyDictionary[Any, ProcessSet] = weakref.WeakKeyDictionary()  # by layer
_loaded: weakref.WeakSet[Any] = weakref.WeakSet()


def around_compile(original: Any) -> Callable[..., Any]:
    def compile(self: Any, *args: Any, **kwargs: Any) -> Any:
        remember(self)
        return original(self, *args, **kwargs)

    return compile


def around_load(original: Any) -> Callable[..., Any]:
    def load_model(*args: Any, **kwargs: Any) -> Any:
        if hasattr(model := original(*args, **kwargs), "train_step"):
            _loaded.add(model)
        return model

    return load_model


def remember(model: Any) -> None:
    """Notes where the model's present optimizer came from."""
    if not is_one_of_several() or getattr(model, "optimizer", None) is None:
        return
    if pipelines := pipelines_of(model):
        _shared.update(dict.fromkeys(model._flatten_layers(), pipelines[0].ranks.process_set))
    elif model.train_function is None and _has_state(model):
        _loaded.add(model)


def check_for(model: Any) -> Callable[[int | None], None] | None:
    """What to call with the fingerprint of the data, if the model is in danger."""
    if not is_one_of_several():
        return None
    # A step of the user's own may exchange through a tape, unless an optimizer did that before.
    has_plain_step = is_keras_own(type(model).train_step)
    layers = (each for each in model._flatten_layers() if own_weights(each, "trainable"))
    known = (each for each in layers if each in _shared and (has_plain_step or each.trainable))
    ranks = next((_shared[layer] for layer in known), None)
    if ranks is not None:
        if ranks.process_set_id is None or not ranks.included() or ranks.size() == 1:
            return None
        return lambda data: _check(ranks, None, data, _RECOMPILED)
    if model not in _loaded or not has_plain_step:
        return None
    weights = _core.fingerprint([samples.fingerprint(to_array(w)) for w in model.trainable_weights])
    return lambda data: _check(global_process_set, weights, data, _LOADED)


def _has_state(model: Any) -> bool:
    """`evaluate` may build an optimizer too, but makes no update."""
    with contextlib.suppress(TypeError):  # no optimizer of Keras's
        optimizer = inner_of(model.optimizer)
        if family_of(optimizer)(optimizer).is_built():
            return model.test_function is None or bool(to_array(optimizer.iterations))
    return False


def _check(ranks: ProcessSet, weights: int | None, data: int | None, cause: str) -> None:
    own = (weights, data)
    met = (
        ActiveRanks(ranks, "training with a plain optimizer").try_gather_objects(
            own, _PATIENCE_SECONDS
        )
        or {}
    )
    if len(met) < len(ranks.ranks) or any(other != weights for other, _ in met.values()):
        return
    if data is None or any(other != own for other in met.values()):
        raise DistoptError(
            f"All {len(met)} ranks are about to train one model on different data, but its "
            f"optimizer is not distributed, so each would end with other weights. {cause} Nothing "
            "was trained. If each rank is meant to train a model of its own, give it a new one: "
            "clone_model(model), with set_weights(model.get_weights())."
        )


_RECOMPILED = (
    "It, or a part of it, has had a distributed one: pass DistributedOptimizer(optimizer) to every "
    "compile()."
)
_LOADED = (
    "It was loaded or copied without distopt: use distopt.keras.load_model, or wrap it by "
    "DistributedOptimizer(model.optimizer)."
)
