"""An update in TensorFlow, for Keras 3 and tf_keras: eager, in a graph, or compiled by XLA."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import tensorflow as tf
from tensorflow.python.eager.record import could_possibly_record
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from distopt.base.errors import DistoptError
from distopt.collectives.arguments import ReduceOp
from distopt.keras.collectives import tensorflow as collectives
from distopt.keras.frameworks.base import (
    Action,
    Framework,
    Function,
    Moment,
    Tensor,
    Truth,
    Variable,
    nothing,
    widened,
)
from distopt.tensorflow.reduced import is_reduced
from distopt.tensorflow.variables import backend_variable, pack, to_array, unpack, when
from distopt.tensorflow.xla import is_compiling
from distopt.world.process_sets import ProcessSet


class TensorFlow(Framework):
    collectives = collectives
    has_sparse_gradients = builds_in_first_step = can_overlap = True
    abs = staticmethod(tf.abs)
    any = staticmethod(tf.reduce_any)
    stack = staticmethod(tf.stack)
    zeros = staticmethod(tf.zeros)
    sum = staticmethod(tf.reduce_sum)
    max = staticmethod(tf.reduce_max)
    maximum = staticmethod(tf.maximum)
    where = staticmethod(tf.where)
    to_array = staticmethod(to_array)
    pack = staticmethod(pack)
    unpack = staticmethod(unpack)
    is_compiling = staticmethod(is_compiling)
    is_differentiating = staticmethod(could_possibly_record)

    def cell(self, name: str, shape: Sequence[int], dtype: str, fill: float = 0) -> Variable:
        # A tf.Variable would make a tf.function trace twice, and is refused in its later traces.
        with tf.init_scope():
            value = tf.fill(tf.constant(shape, tf.int64), tf.cast(fill, dtype))
            return ResourceVariable(value, trainable=False, name=name)

    def read(self, variable: Variable) -> Tensor:
        return _inner(variable).read_value()

    def peek(self, variable: Variable) -> Tensor:
        return _inner(variable).value()

    def add_to(self, variable: Variable, values: Tensor) -> None:
        _inner(variable).assign_add(values, read_value=False)

    def tensor(self, value: Any, dtype: str) -> Tensor:
        if isinstance(value, tf.Tensor) and value.dtype == dtype:
            return value
        return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)

    def clamp(self, values: Tensor, limit: float) -> Tensor:
        return tf.clip_by_value(values, -limit, limit)

    def is_finite(self, values: Tensor) -> Tensor:
        return tf.reduce_all(tf.math.is_finite(values))

    def rows_of(self, values: Tensor) -> Any:
        if isinstance(values, tf.RaggedTensor):
            return values.nrows()
        return tf.shape(values)[0] if tf.TensorShape(values.shape).rank != 0 else 1

    def size_of(self, values: Tensor) -> Any:
        return tf.size(values, tf.int64)

    def is_traced(self, value: Any) -> bool:
        return not tf.executing_eagerly() and tf.is_tensor(value)

    def is_compatible(self, shape: Any, other: Any) -> bool:
        return bool(shape.is_compatible_with(other))

    def inner(self, variable: Variable) -> Variable:
        return _inner(variable)

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def seldom(self, truth: Truth, action: Action, state: Sequence[Variable]) -> None:
        when(truth, action)

    def weigh(self, tensors: Sequence[Tensor], weight: Tensor) -> list[Tensor]:
        weighed = []
        for tensor in tensors:
            wide = widened(dtype := self.dtype(tensor))
            product = tf.math.multiply_no_nan(self.tensor(tensor, wide), self.tensor(weight, wide))
            weighed.append(self.tensor(product, dtype))
        return weighed

    def split(self, gradient: Any, dtype: str) -> tuple[Tensor, Tensor | None]:
        if isinstance(gradient, tf.IndexedSlices):
            return self.tensor(gradient.values, dtype), gradient.indices
        return super().split(gradient, dtype)

    def cond(self, truth: Truth, yes: Action, no: Action, state: Callable[[], list[Any]]) -> None:
        if self.is_traced(truth):
            tf.cond(truth, _without_result(yes), _without_result(no))
        else:
            super().cond(truth, yes, no, state)

    def fail_if(self, truth: Truth, message: str) -> None:
        if not self.is_traced(truth):
            super().fail_if(truth, message)
        elif is_compiling() and collectives.can_compile():  # XLA drops an Assert
            tf.cond(truth, lambda: collectives.fail(message), nothing)
        else:
            tf.debugging.Assert(~truth, [f"DistoptError: {message}"])

    def moment(self, weights: Sequence[Variable], gradients: Sequence[Tensor]) -> Moment:
        if tf.executing_eagerly():
            return Moment.AFTER_BACKWARD
        used: set[int] = set()
        graph = tf.compat.v1.get_default_graph()
        while graph is not None:
            captures = getattr(graph, "captures", ())
            used.update(id(outer) for outer, inner in captures if inner.consumers())
            graph = getattr(graph, "outer_graph", None)
        variables = list(map(_inner, weights))
        with tf.init_scope():
            # Variables that this very trace has created get their values after it.
            if all(variable.is_initialized() for variable in variables) and any(
                id(variable.handle) in used for variable in variables
            ):
                return Moment.BEFORE_FORWARD
        return Moment.UNKNOWN

    def after(self, gradients: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
        # Weight decay, or an early bucket's update, would run even in a step whose exchange fails.
        scope: contextlib.AbstractContextManager[Any] = tf.control_dependencies(
            [tf.group(*gradients)]
        )
        return scope

    def outside_graph(self) -> contextlib.AbstractContextManager[Any]:
        scope: contextlib.AbstractContextManager[Any] = tf.init_scope()
        return scope

    def untraced(self, function: Function) -> Function:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except DistoptError as error:
                vars(error)["ag_pass_through"] = True  # or it would become a StagingError
                raise

        # Unlike do_not_convert, this mark leaves AutoGraph on for whatever `traced` calls.
        vars(wrapper)["autograph_info__"] = None
        return cast(Function, wrapper)

    def traced(self, function: Function) -> Function:
        if tf.executing_eagerly():
            return function
        autograph = tf.__internal__.autograph
        status = autograph.control_status_ctx()
        converted: Function = autograph.tf_convert(function, status, convert_by_default=False)
        return converted

    def already_reduced(
        self, gradients: Sequence[Any], variables: Sequence[Any], ranks: ProcessSet, op: ReduceOp
    ) -> list[bool]:
        return is_reduced(gradients, variables, ranks, op)

    def obstacle(self) -> str | None:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return "TensorFlow 1's graph mode is on. Remove disable_eager_execution()"
        if tf.distribute.has_strategy():
            return "a tf.distribute strategy is active, and distopt takes its place. Remove it"
        return None


def _inner(variable: Variable) -> tf.Variable:
    """Keras 3 wraps TensorFlow's variables, and so does tf_keras under mixed precision."""
    return backend_variable(getattr(variable, "_value", variable))


def _without_result(action: Action) -> Callable[[], None]:
    def branch() -> None:
        action()

    return branch


FRAMEWORK = TensorFlow()
