"""Horovod's collectives for Keras. They run at once, on values: numbers, arrays, eager tensors or
variables of any backend, and return NumPy arrays. `distopt.tensorflow` has those for graphs."""

import importlib
import os
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

import distopt
from distopt.collectives.arguments import Average, ReduceOp
from distopt.collectives.compression import Compressor, NoCompression
from distopt.keras.frameworks import framework_named
from distopt.keras.library import backend_of, is_one_of_several, library_in_use, library_of
from distopt.keras.update.ranks import Ranks
from distopt.traced import adapted, learners
from distopt.world.lifecycle import current_place
from distopt.world.process_sets import ProcessSet, global_process_set, root_in


def init(comm: Any = None, process_sets: Any = None) -> None:
    """`distopt.init`, which also shares a host's cores among its ranks if Keras is imported."""
    library = library_in_use()
    backend = backend_of(library) if library in sys.modules else None
    has_adapter = backend in ("tensorflow", "torch")
    adapter = importlib.import_module(f"distopt.{backend}" if has_adapter else "distopt")
    adapter.init(comm, process_sets)
    if not has_adapter and "NPROC" not in os.environ and (place := current_place()).size > 1:
        # JAX reads this at its first operation, and would start a thread for every core.
        os.environ.setdefault("PJRT_NPROC", str(max(1, int(place.cores))))
    if is_one_of_several():  # a model may be loaded and trained before any optimizer is wrapped
        importlib.import_module("distopt.keras.fit.hooks").install_where_imported()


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
    variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Gives every rank's variables, such as `model.weights`, the values of `root_rank`."""
    root_in(process_set, root_rank)
    if not (variables := list(variables)):
        return
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise TypeError(f"variables must be variables, not {type(variable).__name__}.")
    framework = framework_named(backend_of(library_of(variables[0])))
    learners.prepare_broadcast(variables, root_rank, process_set)
    Ranks(framework, process_set).broadcast(variables, "broadcast_variables", root_rank=root_rank)
    adapted.refresh_owners(variables)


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
