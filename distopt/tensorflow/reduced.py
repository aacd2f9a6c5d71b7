"""Tells gradients that a `DistributedGradientTape` has reduced from those that are still local.

A program may clip or unscale gradients on their way to the optimizer, so it is not enough to
remember the tape's own results. A second Average only costs time, but a second Sum is wrong.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Average, Max, ReduceOp
from distopt.tensorflow import native
from distopt.tensorflow.variables import backend_variable
from distopt.traced import graph_calls
from distopt.traced.learners import Learner
from distopt.world.process_sets import ProcessSet, global_process_set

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
    gradients: Sequence[Any], variables: Sequence[Any], process_set: ProcessSet = global_process_set
) -> list[bool]:
    """For each gradient, whether it comes from a `DistributedGradientTape`, directly or not.

    Only a tape over `process_set` counts, and None is never reduced. Every rank of the set must
    call this, because it may compare their values.
    """
    if not _sources:
        return [False] * len(gradients)
    keys = [id(backend_variable(variable)) for variable in variables]
    sources = {key: _sources[key] for key in keys if key in _sources}
    ops = {key: source.op for key, source in sources.items() if source.process_set is process_set}
    values = [_values(g) if key in ops else None for g, key in zip(gradients, keys, strict=True)]
    answers = [_is_result(tensor) for tensor in values]
    unsure = [i for i, key in enumerate(keys) if ops.get(key) is not None and not answers[i]]
    if unsure and not tf.executing_eagerly():
        tensors = [values[i] for i in unsure]
        traced = _judge_by_origin(tensors, [ops[keys[i]] for i in unsure], process_set)
        for i, answer in zip(unsure, traced, strict=True):
            answers[i] = answer
    elif unsure and (any(values[i] is not None for i in unsure) or not any(answers)):
        alike = bool(_same_on_all_ranks([values[i] for i in unsure], process_set))
        for i in unsure:
            answers[i] = alike and values[i] is not None
    # The tape's local gradients differ on purpose, and count as reduced along with its others.
    is_from_tape = any(answers)
    return [
        answer or (is_from_tape and tensor is not None and ops[key] is None)
        for answer, tensor, key in zip(answers, values, keys, strict=True)
    ]


def _judge_by_origin(
    tensors: list[Any], ops: list[ReduceOp | None], process_set: ProcessSet
) -> list[bool]:
    known: dict[int, frozenset[str]] = {}
    answers, assumed = [], []
    for tensor, op in zip(tensors, ops, strict=True):
        origins = {"local"} if tensor is None else _origins(tensor, known)
        answers.append(origins == {"reduced"})
        if not answers[-1] and "local" not in origins and op is not Average:
            answers[-1] = True
            assumed.append(tensor)
    if assumed:
        complaint = (
            "These variables' gradients came from a DistributedGradientTape before, but now differ "
            "between ranks. Compute and apply them in one tf.function, or use only a plain tape."
        )
        failure = graph_calls.failure(complaint)
        alike = _same_on_all_ranks(assumed, process_set)
        tf.cond(alike, lambda: [], lambda: native.exchange(failure, []))
    return answers


def _values(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _is_result(tensor: Any) -> bool:
    return tensor is not None and _results.get(id(tensor)) is tensor


def _same_on_all_ranks(tensors: list[Any], process_set: ProcessSet) -> tf.Tensor:
    """Compares a checksum of each tensor's bits, which no order of summation changes."""
    sums = tf.stack([tf.constant(0) if t is None else _checksum(t) for t in tensors])
    call = graph_calls.reduction(ALLREDUCE, "distopt.checksums", Max, process_set=process_set)
    [highest] = native.exchange(call, [tf.stack([sums, tf.bitwise.invert(sums)])])
    return tf.reduce_all(highest[0] == tf.bitwise.invert(highest[1]))


def _checksum(tensor: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(tensor)
    real = tf.math.real(tensor) + tf.math.imag(tensor) if tensor.dtype.is_complex else tensor
    return tf.reduce_sum(tf.bitcast(tf.cast(real, tf.float32), tf.int32))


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
