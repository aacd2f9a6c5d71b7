"""Where `horovod.tensorflow` differs from `distopt.tensorflow`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import check_list, check_op
from distopt.horovod.gradients import RESCALED, Scale, rescaled
from distopt.horovod.ops import takes_op, with_op_numbers
from distopt.horovod.signatures import without_broadcast
from distopt.tensorflow import native, slices, tape
from distopt.tensorflow.collectives import check_devices
from distopt.traced import graph_calls


def adjusted(original: Any, name: str, module: str) -> Any:
    if name == "DistributedGradientTape":
        return DistributedGradientTape
    if name == "DistributedOptimizer":
        return with_op_numbers(without_broadcast(original))
    function = original
    if name in RESCALED:
        function = rescaled(function, name, _scaling_gradient)
    if name in ("allreduce", "grouped_allreduce"):
        function = _gathering_integer_slices(function)
    if takes_op(original):
        function = with_op_numbers(function)
    return original if function is original else native.entry_point(function)


class DistributedGradientTape(tape.DistributedGradientTape):
    __doc__ = tape.DistributedGradientTape.__doc__
    __slots__ = ()
    __init__ = native.entry_point(with_op_numbers(tape.DistributedGradientTape.__init__))


def _scaling_gradient(tensor: Any, scale: Scale) -> tf.Tensor:
    [tensor] = native.dense([tensor])
    if not (tensor.dtype.is_floating or tensor.dtype.is_complex):
        return tensor
    return tf.custom_gradient(lambda values: (tf.identity(values), scale))(tensor)


def _gathering_integer_slices(allreduce: Callable[..., Any]) -> Callable[..., Any]:
    """distopt's own `allreduce` makes them dense."""
    signature = inspect.signature(allreduce)

    @functools.wraps(allreduce)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        tensors = [given["tensor"]] if "tensor" in given else check_list(given["tensors"])
        if not any(isinstance(each, tf.IndexedSlices) for each in tensors):
            return allreduce(*args, **kwargs)
        check_devices(given["device_dense"], given["device_sparse"])
        op = check_op(given["op"], given["average"])
        how = (given["name"], op, given["prescale_factor"], given["postscale_factor"])
        call = graph_calls.reduction(ALLREDUCE, *how, process_set=given["process_set"])
        results, _ = slices.allreduce_mixed(call, tensors, given["compression"], with_integers=True)
        return results[0] if "tensor" in given else results

    return wrapper
