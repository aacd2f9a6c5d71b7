"""A gradient tape whose gradients are reduced over the ranks."""

import dataclasses
import weakref
import zlib
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager.record import could_possibly_record

from distopt import graph_calls
from distopt.collectives.arguments import ALLREDUCE, Average, Max, ReduceOp, check_real
from distopt.collectives.arrays import ArrayRequests
from distopt.collectives.compression import Compressor, NoCompression, check_compression
from distopt.graph_calls import GraphCall
from distopt.tensorflow import gradients, native, slices
from distopt.tensorflow.collectives import check_placement
from distopt.tensorflow.reduced import backend_variable, is_reduced, label_of, remember
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, global_process_set, group_of

__all__ = ["DistributedGradientTape", "is_reduced"]

_NAME = "distopt.tape"
# The form of a gradient. All ranks use the highest that any of them has.
_ABSENT, _SPARSE, _DENSE = range(3)

# The forms that ranks agreed on while tracing, by the function, its sources and its own forms.
_agreed: weakref.WeakKeyDictionary[Group, dict[Any, bytes]] = weakref.WeakKeyDictionary()


class DistributedGradientTape(tf.GradientTape):  # type: ignore[misc]
    """Wraps a `tf.GradientTape`, before or after it records, so that `gradient` is a collective.

    A gradient that is None on some ranks counts as zero there, and stays None if it is on all.
    One that is sparse wherever it exists stays sparse, unless `sparse_as_dense`. All gradients
    travel together, so `num_groups` and `groups` change nothing.

    >>> with tf.GradientTape() as tape:
    ...     loss = compute_loss(model(x), y)
    >>> gradients = DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    """

    # All other attributes are shared with the wrapped tape.
    __slots__ = ("_call", "_compression", "_inner", "_local", "_scales_local", "_sparse_as_dense")

    @native.entry_point
    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Compressor = NoCompression,
        sparse_as_dense: bool = False,
        op: ReduceOp = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: Any = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        if not isinstance(gradtape, tf.GradientTape):
            raise TypeError(f"gradtape must be a tf.GradientTape, not {type(gradtape).__name__}.")
        if isinstance(gradtape, DistributedGradientTape):
            raise ValueError("gradtape is already a DistributedGradientTape; wrap a tape once.")
        check_placement(process_set, device_dense, device_sparse)
        factor = check_real("gradient_predivide_factor", gradient_predivide_factor)
        if not 0 < factor < np.inf or (factor != 1 and op is not Average):
            raise ValueError(
                "gradient_predivide_factor must be positive and finite, and 1 unless op is "
                f"Average, but is {factor}."
            )
        self.__dict__ = gradtape.__dict__  # type: ignore[misc]
        self._inner = gradtape
        self._call = graph_calls.reduction(ALLREDUCE, _NAME, op, 1 / factor, factor)
        self._compression = check_compression(compression)
        self._sparse_as_dense = sparse_as_dense
        self._scales_local = scale_local_gradients
        self._local: dict[int, Any] = {}

    def register_local_source(self, source: Any) -> None:
        """Keeps the gradient of a variable or tensor on this rank.

        With `scale_local_gradients` it is divided by the number of ranks, as an average would.
        """
        source = backend_variable(source)
        if not tf.is_tensor(source):
            raise TypeError(f"source must be a variable or a tensor, not {type(source).__name__}.")
        self._local[id(source)] = source

    @native.entry_point
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
        *,
        use_generic_names: bool = False,
    ) -> Any:
        """`tf.GradientTape.gradient`, reduced. Every rank calls it, with the same sources."""
        own = self._inner.gradient(target, sources, output_gradients, unconnected_gradients)
        flat, results = tf.nest.flatten(sources), tf.nest.flatten(own)
        shared = [i for i, s in enumerate(flat) if id(backend_variable(s)) not in self._local]
        for i in set(range(len(flat))).difference(shared):
            if self._scales_local:
                results[i] = _divide(results[i], global_process_set.size())
            remember(results[i], flat[i], None)
        reduced = self._reduce([results[i] for i in shared], [flat[i] for i in shared])
        for i, gradient in zip(shared, reduced, strict=True):
            results[i] = gradient
            remember(gradient, flat[i], self._call.op)
        return tf.nest.pack_sequence_as(own, results)

    def jacobian(self, *args: Any, **kwargs: Any) -> Any:
        """This rank's own."""
        return self._inner.jacobian(*args, **kwargs)

    def batch_jacobian(self, *args: Any, **kwargs: Any) -> Any:
        """This rank's own."""
        return self._inner.batch_jacobian(*args, **kwargs)

    def _reduce(self, own: list[Any], sources: list[Any]) -> list[Any]:
        forms = _agree(bytes(map(self._form_of, own)), sources)
        present = [i for i, form in enumerate(forms) if form != _ABSENT]
        call = dataclasses.replace(
            self._call,
            context=f"the gradients that exist (pattern {zlib.crc32(forms):08x})",
            labels=tuple(label_of(sources[i]) for i in present),
        )
        sent = [_in_form(forms[i], own[i], backend_variable(sources[i])) for i in present]
        # Making the exchange differentiable would keep it from working in place.
        exchange = gradients.allreduce if could_possibly_record() else native.exchange
        results = slices.allreduce(call, sent, self._compression, exchange)
        by_position = dict(zip(present, results, strict=True))
        return [by_position.get(i) for i in range(len(own))]

    def _form_of(self, gradient: Any) -> int:
        if gradient is None:
            return _ABSENT
        sparse = not self._sparse_as_dense and slices.stays_sparse(gradient, self._call)
        return _SPARSE if sparse else _DENSE


def _agree(own: bytes, sources: list[Any]) -> bytes:
    """A graph's forms are fixed, so ranks agree as they trace.

    One rank may trace again by itself, as for a short last batch. It then asks nobody.
    """
    if tf.executing_eagerly():
        return _highest(own, "finding which gradients exist")
    graph = tf.compat.v1.get_default_graph()
    which = [getattr(backend_variable(source), "_unique_id", None) for source in sources]
    key = (getattr(graph, "name", ""), *which, own)
    known = _agreed.setdefault(group_of(global_process_set), {})
    if key not in known:
        known[key] = _highest(
            own,
            "tracing with a new set of None gradients (unless all ranks trace in the same step, "
            "pass unconnected_gradients='zero' and sparse_as_dense=True)",
        )
    return known[key]


def _highest(forms: bytes, context: str) -> bytes:
    call = GraphCall(ALLREDUCE, _NAME, Max, context=context, labels=("sources",))
    return call.run(ArrayRequests(), [np.frombuffer(forms, np.uint8)])[0].tobytes()


def _in_form(form: int, gradient: Any, source: Any) -> Any:
    if form == _DENSE:
        return tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)
    if gradient is not None:
        return gradient
    shape = tf.shape(source)
    no_rows = tf.zeros(tf.concat([[0], shape[1:]], 0), source.dtype)
    return tf.IndexedSlices(no_rows, tf.zeros([0], tf.int64), shape)


def _divide(gradient: Any, divisor: int) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values / divisor, gradient.indices, gradient.dense_shape)
    return None if gradient is None else gradient / divisor
