"""Horovod's collectives for Keras. They run at once, on values: numbers, arrays, eager tensors or
variables of any backend, and return NumPy arrays. `distopt.tensorflow` has those for graphs."""

import sys
from typing import Any

import numpy as np

import distopt
from distopt.collectives.arguments import Average, ReduceOp
from distopt.collectives.compression import Compressor, NoCompression
from distopt.keras.frameworks import framework_named
from distopt.keras.update.ranks import Ranks
from distopt.traced import adapted, learners
from distopt.traced.keras_library import backend_of, library_of
from distopt.world.process_sets import ProcessSet, global_process_set, root_in


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: ReduceOp | None = None,
    compression: Compressor = NoCompression,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Combines all ranks' values element by element: their mean, unless `op` is given."""
    factors = (prescale_factor, postscale_factor)
    return distopt.allreduce(to_array(value), average, name, compression, op, *factors, process_set)


def allgather(
    value: Any, name: str | None = None, *, process_set: ProcessSet = global_process_set
) -> Any:
    """Joins all ranks' values along the first dimension."""
    return distopt.allgather(to_array(value), name, process_set)


def broadcast(
    value: Any,
    root_rank: int,
    name: str | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The value of `root_rank`."""
    return distopt.broadcast(to_array(value), root_rank, name, process_set)


def reducescatter(
    value: Any,
    name: str | None = None,
    op: ReduceOp = Average,
    *,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """This rank's share of the rows of an `allreduce`."""
    return distopt.reducescatter(to_array(value), name, op=op, process_set=process_set)


def broadcast_variables(
    variables: Any, root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Gives a list of variables, or the weights of a model, the values of `root_rank`."""
    root_in(process_set, root_rank)
    model, variables = adapted.model_and_variables(variables)
    if not variables:
        return
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise TypeError(f"variables must be variables, not {type(variable).__name__}.")
    framework = framework_named(backend_of(library_of(variables[0])))
    with adapted.refreshing(model, variables, process_set):
        learners.prepare_broadcast(variables, root_rank, process_set)
        ranks = Ranks(framework, process_set)
        ranks.broadcast(variables, "broadcast_variables", root_rank=root_rank)


def to_array(value: Any) -> Any:
    tf, keras = sys.modules.get("tensorflow"), sys.modules.get("keras")
    if tf and tf.is_symbolic_tensor(value):
        raise TypeError(
            "value is a tensor of a graph, but Keras's collectives run at once. Inside a "
            "tf.function or a train_step, use those of distopt.tensorflow."
        )
    if keras and isinstance(value, keras.Variable):
        value = value.value  # Keras 3.16 cannot convert a variable under NumPy 1
    if keras and keras.ops.is_tensor(value):
        return keras.ops.convert_to_numpy(value)
    return np.asarray(value)
