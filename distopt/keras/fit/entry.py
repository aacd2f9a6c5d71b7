"""The way into `fit` and `train_on_batch`."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from distopt.keras import samples, splitting
from distopt.keras.batch_norm import synchronized
from distopt.keras.fit import start, unwrapped
from distopt.keras.models import pipelines_of
from distopt.keras.objects import is_keras_own, leaves, shadow
from distopt.keras.update.pipeline import Pipeline
from distopt.traced import keras_seeds
from distopt.training.active import ActiveRanks

# The plain optimizers that `train_on_batch` has let pass.
_checked: weakref.WeakSet[Any] = weakref.WeakSet()


def around_fit(original: Any) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Not before now, since it derives from the callbacks of whichever Keras is in use.
        from distopt.keras.fit import agreement, callback

        call = signature.bind(self, *args, **kwargs)
        given, data = call.arguments.get("callbacks"), [call.arguments.get(n) for n in "xy"]
        for each in (data[0], call.arguments.get("validation_data")):
            splitting.check_options(each)
        is_listed = hasattr(given, "_add_default_callbacks")  # a CallbackList
        own = list(leaves(given.callbacks if is_listed else given))  # type: ignore[union-attr]
        with contextlib.ExitStack() as undo:
            unwrapped.remember(self)
            if pipelines := _enter(self, undo):
                first = call.arguments.get("initial_epoch", 0)
                run = agreement.Fit(self, pipelines, _agreeing(pipelines), data, first, undo)
                chosen = run.callbacks(own)
                call.arguments["initial_epoch"] = run.initial_epoch
            else:
                check = unwrapped.check_for(self)
                guards = [agreement.Guard(check, data, undo)] if check else []
                chosen = callback.in_order(own) + guards
            if is_listed:
                _replace(given, chosen, self, undo)
            else:
                call.arguments["callbacks"] = chosen
            return original(*call.args, **call.kwargs)

    return fit


def around_batch(original: Any) -> Callable[..., Any]:
    def train_on_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as undo:
            if pipelines := _enter(self, undo):
                start.drop_unfit_function(self, pipelines)
                if start.is_new(self, pipelines):
                    _begin_when_built(self, pipelines, undo)
            elif (optimizer := getattr(self, "optimizer", None)) and optimizer not in _checked:
                unwrapped.remember(self)
                if check := unwrapped.check_for(self):
                    check(samples.fingerprint([args, kwargs]))
                _checked.add(optimizer)
            return original(self, *args, **kwargs)

    return train_on_batch


def _enter(model: Any, undo: contextlib.ExitStack) -> list[Pipeline]:
    pipelines = pipelines_of(model)
    sets = {pipeline.inner.process_set for pipeline in pipelines}
    if len(sets) == 1 or (not sets and is_keras_own(type(model).train_step)):
        undo.enter_context(synchronized.over(next(iter(sets), None)))
    if any(pipeline.ranks.size() > 1 for pipeline in pipelines):
        undo.enter_context(keras_seeds.own_streams(model))
        undo.enter_context(_recovering(pipelines))
        if pipelines[0].framework.is_functional:
            undo.enter_context(_showing_model(model, pipelines))
    return pipelines


@contextlib.contextmanager
def _recovering(pipelines: list[Pipeline]) -> Iterator[None]:
    try:
        yield
    except Exception as caught:
        errors = [error for pipeline in pipelines if (error := pipeline.replica.recover())]
        if errors and isinstance(caught, ValueError):  # as JAX refuses a failed step's results
            raise errors[0] from caught
        raise
    for pipeline in pipelines:
        if error := pipeline.replica.recover():  # which Keras can swallow, as it reads JAX's logs
            raise error


@contextlib.contextmanager
def _showing_model(model: Any, pipelines: list[Pipeline]) -> Iterator[None]:
    """Under JAX, only a step that is made in here shows the optimizer all of the model."""
    if not hasattr(model.train_function, "_distopt_shows_model"):
        model.train_function = None
    from distopt.keras.fit import stateless  # which imports Keras 3

    restore = shadow(
        model, "train_step", stateless.showing_model(pipelines, model, model.train_step)
    )
    try:
        yield
    finally:
        restore()
        if model.train_function is not None:
            model.train_function._distopt_shows_model = True


def _agreeing(pipelines: list[Pipeline]) -> ActiveRanks | None:
    """None if the optimizers have different process sets, since no set may decide for the model."""
    sets = {pipeline.ranks.process_set for pipeline in pipelines}
    return (
        ActiveRanks(sets.pop(), "fit") if len(sets) == 1 and pipelines[0].ranks.size() > 1 else None
    )


def _begin_when_built(model: Any, pipelines: list[Pipeline], undo: contextlib.ExitStack) -> None:
    """Keras builds what it can, and then asks for the function."""
    ranks = _agreeing(pipelines)
    broadcasting = [pipeline for pipeline in pipelines if pipeline.settings.broadcast]

    def make_train_function(*args: Any, **kwargs: Any) -> Any:
        restore()
        unwrapped.remember(model)
        start.begin(model, pipelines, ranks, broadcasting)
        if ranks and pipelines[0].framework.builds_in_first_step:
            undo.callback(keras_seeds.separate, model)
        return model.make_train_function(*args, **kwargs)

    restore = shadow(model, "make_train_function", make_train_function)
    undo.callback(restore)


def _replace(listed: Any, chosen: list[Any], model: Any, undo: contextlib.ExitStack) -> None:
    """Keras takes a `CallbackList` as it is, and tells its callbacks nothing."""
    for each in chosen:
        if not any(each is known for known in listed.callbacks):
            each.set_model(model)
            each.set_params(getattr(listed, "params", None))
    undo.callback(shadow(listed, "callbacks", chosen))
