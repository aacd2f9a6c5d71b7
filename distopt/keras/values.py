"""Horovod's collectives for Keras. They run at once, on values: numbers, arrays, eager tensors or
variables of any backend, and return NumPy arrays. `distopt.tensorflow` has those for graphs."""

import importlib
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

import distopt
from distopt.collectives.arguments import Average, ReduceOp, check_integer
from distopt.collectives.compression import Compressor, NoCompression
from distopt.errors import DistoptError
from distopt.keras.frameworks import framework_named
from distopt.keras.library import backend_of, library_in_use, library_of
from distopt.keras.update import start


def init(comm: Any = None) -> None:
    """`distopt.init`, which also shares a host's cores among its ranks if Keras is imported."""
    library = library_in_use()
    backend = backend_of(library) if library in sys.modules else None
    has_adapter = backend in ("tensorflow", "torch")
    importlib.import_module(f"distopt.{backend}" if has_adapter else "distopt").init(comm)


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: ReduceOp | None = None,
    compression: Compressor = NoCompression,
) -> Any:
    """Combines all ranks' values element by element: their mean, unless `op` is given."""
    factors = (prescale_factor, postscale_factor)
    return distopt.allreduce(_array(value), average, name, compression, op, *factors)


def allgather(value: Any, name: str | None = None) -> Any:
    """Joins all ranks' values along the first dimension."""
    return distopt.allgather(_array(value), name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """The value of `root_rank`."""
    return distopt.broadcast(_array(value), root_rank, name)


def reducescatter(value: Any, name: str | None = None, op: ReduceOp = Average) -> Any:
    """This rank's share of the rows of an `allreduce`."""
    return distopt.reducescatter(_array(value), name, op=op)


def broadcast_variables(variables: Iterable[Any], root_rank: int) -> None:
    """Gives every rank's variables, such as `model.weights`, the values of `root_rank`."""
    root_rank = check_integer("root_rank", root_rank, 0, distopt.size() - 1)
    if not (variables := list(variables)):
        return
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise TypeError(f"variables must be variables, not {type(variable).__name__}.")
    framework = framework_named(backend_of(library_of(variables[0])))
    start.broadcast(framework, variables, "broadcast_variables", root_rank=root_rank)


def broadcast_global_variables(root_rank: int) -> None:
    """Refuses, as in Horovod under eager execution: only TensorFlow 1 has global variables."""
    raise DistoptError(
        "There are no global variables outside TensorFlow 1. DistributedOptimizer broadcasts by "
        "itself; otherwise call broadcast_variables(model.weights, root_rank)."
    )


def _array(value: Any) -> Any:
    keras = sys.modules.get("keras")
    if keras and (isinstance(value, keras.Variable) or keras.ops.is_tensor(value)):
        return keras.ops.convert_to_numpy(value)
    return np.asarray(value)
