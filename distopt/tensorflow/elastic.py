"""Elastic training for TensorFlow."""

import functools
import pkgutil
from collections.abc import Iterable
from typing import Any

from tensorflow.python.eager.polymorphic_function import function_context

from distopt.base.not_offered import SESSIONS, NotOfferedError
from distopt.elastic import HostsUpdatedInterrupt, ObjectState, State, export_weights, run
from distopt.elastic.parts import Part, plain_part_of
from distopt.tensorflow import replica
from distopt.traced.keras_variables import is_variable
from distopt.traced.variable_parts import Variables
from distopt.world import generations

__all__ = [
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "TensorFlowKerasState",  # noqa: F822
    "TensorFlowState",
    "export_weights",
    "run",
]


class TensorFlowState(ObjectState):
    """An `ObjectState` that also restores variables: give those of the optimizer too."""

    def __init__(
        self, variables: Iterable[Any] | None = None, session: None = None, **values: Any
    ) -> None:
        if variables is None or session is not None:
            raise NotOfferedError(f"Give the variables. distopt does not offer {SESSIONS}")
        super().__init__(variables=list(variables), **values)

    def _find_part(self, value: Any) -> Part | None:
        if isinstance(value, list) and value and all(map(is_variable, value)):
            return Variables(value)
        return Variables([value]) if is_variable(value) else plain_part_of(value)


@generations.on_start
def _trace_anew() -> None:
    """TensorFlow cannot clear all functions' traces, but keeps them apart by this context."""
    plain = getattr(make := function_context.make_function_context, "__wrapped__", make)
    generation = object()

    @functools.wraps(plain)
    def make_function_context(*args: Any, **kwargs: Any) -> Any:
        found = plain(*args, **kwargs)
        return found._replace(context=(found.context, generation))

    function_context.make_function_context = make_function_context


generations.on_start(replica.observe)
generations.on_start(replica.separated.clear)  # a state's variables may include the seeds


def __getattr__(name: str) -> Any:
    """Horovod has this name here. Nothing in this package uses it."""
    if name != "TensorFlowKerasState":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name("distopt.keras.elastic:KerasState")
