"""Calls the ops of csrc/bindings/tensorflow_ops.cpp, eagerly or in a graph, without gradients."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_library

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLGATHER, ALLTOALL, REDUCESCATTER
from distopt.tensorflow import dlpack, errors, order, xla
from distopt.tensorflow.variables import backend_variable, watched_by
from distopt.traced import graph_calls
from distopt.traced.graph_calls import GraphCall

Function = TypeVar("Function", bound=Callable[..., Any])

_core.register_tensorflow_ops()

_ROW_KINDS = {ALLGATHER: "allgather", REDUCESCATTER: "reducescatter", ALLTOALL: "alltoall"}


def entry_point(function: Function) -> Function:
    """Keeps AutoGraph from rewriting distopt's code, and makes its errors TensorFlow's too."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (DistoptError, ValueError) as error:
            if twin := errors.twin_of(error):
                raise twin from error.__cause__
            vars(error)["ag_pass_through"] = True
            raise

    return cast(Function, tf.autograph.experimental.do_not_convert(wrapper))


def dense(tensors: Sequence[Any]) -> list[tf.Tensor]:
    """Converts variables, arrays and numbers, and refuses what the core cannot send."""
    results = []
    for tensor in tensors:
        if not isinstance(tensor, tf.Tensor):
            if tensor is None or isinstance(tensor, tf.SparseTensor | tf.RaggedTensor):
                raise TypeError(f"tensor must be a dense tensor, not {type(tensor).__name__}.")
            tensor = tf.convert_to_tensor(tensor)
        if tensor.dtype not in xla.ELEMENT_TYPES:
            raise TypeError(f"tensor must hold numbers or bools, not {tensor.dtype.name}.")
        results.append(tensor)
    return results


def exchange(call: GraphCall, tensors: list[tf.Tensor], compiled: bool = False) -> list[tf.Tensor]:
    """An allreduce or a broadcast. `compiled` is for XLA graphs that do not show it."""
    if not tf.executing_eagerly() and (compiled or xla.is_compiling()):
        return xla.exchange(call, tensors)
    watched = call.probe.hashed + call.probe.others if call.probe else []
    if dlpack.carries(call, tensors):
        results = _after_writes(watched, lambda: dlpack.exchange(call, tensors))
        if not tf.executing_eagerly():
            outcome = _by_the_core(graph_calls.question("error"), [tf.constant(0)], [])
            with tf.control_dependencies(outcome):
                results = list(map(tf.identity, results))
    else:
        results = _by_the_core(call, tensors, watched)
    if not tf.executing_eagerly():
        for result, tensor in zip(results, tensors, strict=True):
            result.set_shape(tensor.shape)
    return results


def exchange_rows(call: GraphCall, tensors: list[tf.Tensor], splits: Any = ()) -> list[tf.Tensor]:
    """Any other collective. After the results comes a matrix of their rows, by tensor and rank."""
    if xla.is_compiling():
        raise DistoptError(
            f"XLA cannot compile {_ROW_KINDS[call.kind]}, because the other ranks decide the shape "
            "of its result. Call it outside the function that has jit_compile=True."
        )
    splits = tf.convert_to_tensor(splits, tf.int64)
    results = _run(
        "DistoptExchangeRows", len(tensors) + 1, tensors, call=call.encode(), splits=splits
    )
    if not tf.executing_eagerly():
        for result, tensor in zip(results, tensors, strict=False):
            if tensor.shape.rank is not None:
                result.set_shape([None, *tensor.shape[1:]])
        results[-1].set_shape([len(tensors), None])
    return results


def _by_the_core(call: GraphCall, tensors: list[tf.Tensor], watched: list[Any]) -> list[tf.Tensor]:
    inputs: dict[str, Any] = {"call": call.encode(), "watched": watched_by(call.probe)}
    run = functools.partial(_run, "DistoptExchange", len(tensors), tensors, **inputs)
    if tf.executing_eagerly() or _has_gpus():  # an op must be where the variables that it names are
        return _after_writes(watched, run)
    # To name a variable orders an op with its other uses, and costs less than a further op.
    return run(handles=[backend_variable(variable).handle for variable in watched])


def _after_writes(variables: list[Any], add_op: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
    """For an op in which Python reads these variables, behind the graph's back."""
    if tf.executing_eagerly():
        return add_op()
    handles = [backend_variable(variable).handle for variable in variables]
    with tf.control_dependencies([tf.raw_ops.VarIsInitializedOp(resource=h) for h in handles]):
        return add_op()


def _run(
    op: str, outputs: int, tensors: list[tf.Tensor], handles: Sequence[Any] = (), **others: Any
) -> list[tf.Tensor]:
    with tf.device("CPU:0"):
        if tf.executing_eagerly():
            return _run_now(op, outputs, tensors, others)
        token = order.token()
        handles = [] if token is None else [token, *handles]
        _, _, _, results = op_def_library._apply_op_helper(
            op, tensors=tensors, order=handles, **others
        )
    return list(results)


def _run_now(
    op: str, outputs: int, tensors: list[tf.Tensor], others: dict[str, Any]
) -> list[tf.Tensor]:
    attributes: tuple[Any, ...] = ("T", _types_of(tensors), "N", 0)
    if (watched := others.pop("watched", None)) is not None:
        attributes += ("W", _types_of(watched))
    inputs = [*tensors, *map(tf.convert_to_tensor, others.values()), *(watched or ())]
    try:
        results = execute.execute(op, outputs, inputs, attributes, context.context())
    except tf.errors.OpError as error:
        if twin := errors.twin_of(error):
            raise twin from None
        raise
    return list(results or ())


def _types_of(tensors: list[tf.Tensor]) -> list[int]:
    return [tensor.dtype.as_datatype_enum for tensor in tensors]


def _has_gpus() -> bool:
    return dlpack.cuda_index() is not None
