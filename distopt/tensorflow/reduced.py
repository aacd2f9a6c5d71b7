"""Tells gradients that a `DistributedGradientTape` has reduced from those that are still local.

A program may clip or unscale gradients on their way to the optimizer. A graph shows where they came
from. Eager code and the border between two functions do not.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from distopt.base.errors import DistoptError
from distopt.collectives.arguments import Average, ReduceOp
from distopt.tensorflow import native
from distopt.tensorflow.variables import backend_variable
from distopt.traced import graph_calls, naming
from distopt.traced.learners import Learner
from distopt.world.process_sets import ProcessSet, global_process_set

_ONLY_REDUCED = frozenset({"reduced"})
_RANDOM_OPS = ("Random", "StatelessRandom", "TruncatedNormal", "StatelessTruncatedNormal")

# Both are by id(), since tensors and variables cannot be hashed.
_results: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()
_sources: dict[int, "_Source"] = {}


class _Source(Learner):
    """A variable that a tape has handled. `op` is None if the tape keeps it local."""

    def __init__(self, variable: tf.Variable, process_set: ProcessSet) -> None:
        super().__init__(process_set)
        self._variable = weakref.ref(variable)
        self.op: ReduceOp | None = None

    def shared(self) -> list[Any]:
        return [] if (variable := self._variable()) is None else [variable]

    def broadcast(self, root_rank: int) -> None:
        for variable in self.shared():
            call = graph_calls.broadcast(root_rank, "join", self.process_set)
            variable.assign(native.exchange(call, native.dense([variable]))[0])


def remember(gradient: Any, source: Any, op: ReduceOp | None, process_set: ProcessSet) -> None:
    """`op` is None for a source that the tape keeps local."""
    if gradient is not None:
        _results[id(_values(gradient))] = _values(gradient)
    if isinstance(source := backend_variable(source), tf.Variable):
        if (known := _sources.get(id(source))) is None:
            weakref.finalize(source, _sources.pop, id(source))
        if known is None or known.process_set is not process_set:
            known = _sources[id(source)] = _Source(source, process_set)
        known.op = op
        if op is not None:
            known.number()


@native.entry_point
def is_reduced(
    gradients: Sequence[Any],
    variables: Sequence[Any],
    process_set: ProcessSet = global_process_set,
    op: ReduceOp = Average,
) -> list[bool]:
    """For each gradient, whether it is known to come from a tape over `process_set`.

    Where that cannot be known, it is reduced by `op` once more, if that changes nothing.
    """
    if not _sources:
        return [False] * len(gradients)
    sources = [_sources.get(id(backend_variable(variable))) for variable in variables]
    handled = {
        i: source
        for i, source in enumerate(sources)
        if source and source.process_set is process_set and gradients[i] is not None
    }
    known: dict[int, frozenset[str]] = {}
    origins = {
        i: _origins(_values(gradients[i]), known) for i in handled if handled[i].op is not None
    }
    is_from_tape = any(each == _ONLY_REDUCED for each in origins.values())
    unknown = [
        i
        for i, each in origins.items()
        if each != _ONLY_REDUCED and ("reduced" in each or "local" not in each)
    ]
    local = handled.keys() - origins.keys()
    if unknown and (op is not Average or (local and not is_from_tape)):
        cause = "local sources" if op is Average else f"op={op.name}"
        raise DistoptError(
            "A DistributedGradientTape has reduced the gradient of "
            f"{naming.label_of(variables[unknown[0]])!r} before, and the optimizer cannot "
            f"tell how much of this one comes from there. With {cause}, a second reduction would "
            "change it. Give such variables a plain optimizer or only plain tapes, or compute and "
            "apply their gradients in one tf.function, with nothing local added."
        )
    # The tape's local gradients differ on purpose, and count as reduced along with its others.
    return [
        origins.get(i) == _ONLY_REDUCED
        or (i in local and (is_from_tape or _is_result(_values(gradients[i]))))
        for i in range(len(gradients))
    ]


def _values(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _is_result(tensor: Any) -> bool:
    return tensor is not None and _results.get(id(tensor)) is tensor


def _origins(tensor: Any, known: dict[int, frozenset[str]]) -> frozenset[str]:
    """Which of "reduced", "local" and "unknown" values flow into a tensor of a graph.

    Constants and variables count as none of them. `known` saves work over several calls.
    """
    stack = [tensor]
    while stack:  # graphs are too deep for recursion
        top = stack[-1]
        known_at_once, inputs = _one_step_back(top)
        if missing := [t for t in inputs if id(t) not in known]:
            known.setdefault(id(top), frozenset())  # the loops of TensorFlow 1 are cycles
            stack += missing
        else:
            known[id(stack.pop())] = frozenset(known_at_once).union(*(known[id(t)] for t in inputs))
    return known[id(tensor)]


def _one_step_back(tensor: Any) -> tuple[list[str], list[Any]]:
    if _is_result(tensor):
        return ["reduced"], []
    if not tf.is_symbolic_tensor(tensor):
        return ["unknown"], []
    if tensor.dtype == tf.resource:
        return [], []
    op = tensor.op
    if "gradient_tape/" in op.name or op.type.startswith(_RANDOM_OPS):
        return ["local"], []
    if op.type == "Placeholder":
        outer = [t for t, inner in getattr(op.graph, "captures", ()) if inner is tensor]
        return [] if outer else ["unknown"], outer
    # Functions and iterators can make anything of their resources.
    opaque = op.op_def is None or (op.op_def.is_stateful and op.type != "ReadVariableOp")
    return ["unknown"] if opaque else [], list(op.inputs)
