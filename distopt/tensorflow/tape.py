"""A gradient tape whose gradients are reduced over the ranks."""

import dataclasses
import re
import weakref
import zlib
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import could_possibly_record

from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Average, ReduceOp, check_op, check_predivide
from distopt.collectives.compression import Compressor, Lossy, NoCompression, check_compression
from distopt.tensorflow import gradients, native, replica, slices
from distopt.tensorflow.collectives import check_devices
from distopt.tensorflow.reduced import remember
from distopt.tensorflow.variables import backend_variable
from distopt.traced import arguments, graph_calls
from distopt.traced.graph_calls import GraphCall
from distopt.traced.keras_variables import is_named, is_variable, keep_local
from distopt.traced.naming import label_of
from distopt.training.active import ActiveRanks
from distopt.training.forms import ABSENT, DENSE, SPARSE, agree_on_forms
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, global_process_set, group_of, is_member

_NAME = "distopt.tape"

# The forms that ranks agreed on while tracing, by the function, its sources and its own forms.
_agreed: weakref.WeakKeyDictionary[Group, dict[Any, bytes]] = weakref.WeakKeyDictionary()


class DistributedGradientTape(tf.GradientTape):  # type: ignore[misc]
    """Wraps a `tf.GradientTape`, before or after it records, so that `gradient` is a collective.

    A gradient that is None on some ranks counts as zero there, and stays None if it is on all.
    One that is sparse wherever it exists stays sparse, unless `sparse_as_dense`. All gradients
    travel together, so `num_groups` and `groups` change nothing. A rank outside `process_set` keeps
    its own gradients, and an average leaves out the ranks that are in `join()`.

    From the second update on, `gradient` raises `MismatchError` if the ranks' variables differ, or
    the models, optimizers and variables in `attach`. `local` lists the layers, variables or names
    that are meant to.

    >>> with tf.GradientTape() as tape:
    ...     loss = compute_loss(model(x), y)
    >>> gradients = DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    """

    # All other attributes are shared with the wrapped tape.
    __slots__ = (
        "_attached",
        "_call",
        "_compression",
        "_inner",
        "_local",
        "_local_layers",
        "_local_names",
        "_scales_local",
        "_sparse_as_dense",
    )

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
        *,
        attach: Any = None,
        local: Any = None,
    ) -> None:
        if not isinstance(gradtape, tf.GradientTape):
            raise TypeError(f"gradtape must be a tf.GradientTape, not {type(gradtape).__name__}.")
        if isinstance(gradtape, DistributedGradientTape):
            raise ValueError("gradtape is already a DistributedGradientTape; wrap a tape once.")
        check_devices(device_dense, device_sparse)
        arguments.check_groups(num_groups, groups)
        factor = check_predivide(gradient_predivide_factor, check_op(op))
        self.__dict__ = gradtape.__dict__  # type: ignore[misc]
        self._inner = gradtape
        ranks = {"process_set": process_set, "over_active": True, "counts_active": True}
        self._call = graph_calls.reduction(ALLREDUCE, _NAME, op, 1 / factor, factor, **ranks)
        self._compression = check_compression(compression)
        if isinstance(compression, Lossy):
            compression.compress(None)  # which explains
        self._sparse_as_dense = sparse_as_dense
        self._scales_local = scale_local_gradients
        self._local: dict[int, Any] = {}
        self._attached = arguments.check_attached(attach)
        self._local_layers, variables, self._local_names, _ = arguments.check_local(local)
        for variable in variables:
            self.register_local_source(variable)
        replica.observe(has_tape=True)
        replica.separate_noise(self._attached)

    def register_local_source(self, source: Any) -> None:
        """Keeps the gradient of a variable or tensor on this rank.

        With `scale_local_gradients` it is divided by the number of ranks, as an average would.
        """
        source = backend_variable(source)
        if not tf.is_tensor(source):
            raise TypeError(f"source must be a variable or a tensor, not {type(source).__name__}.")
        self._local[id(source)] = source
        if isinstance(source, tf.Variable):
            keep_local(source)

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
        for layer in self._local_layers:  # which may have been built since they were named
            keep_local(layer)
            for weight in layer.trainable_weights:
                self.register_local_source(weight)
        if not is_member(process_set := self._call.process_set):
            return own
        flat, results = tf.nest.flatten(sources), tf.nest.flatten(own)
        for source in flat if self._local_names else ():
            if is_variable(source) and is_named(label_of(source), self._local_names):
                self.register_local_source(source)
        shared = [i for i, source in enumerate(flat) if not self._is_local(source)]
        local = list(filter(self._is_local, flat))
        reduced, ranks = self._reduce(
            [results[i] for i in shared], [flat[i] for i in shared], local
        )
        for i, gradient in zip(shared, reduced, strict=True):
            results[i] = gradient
            remember(gradient, flat[i], self._call.op, process_set)
        for i in set(range(len(flat))).difference(shared):
            if self._scales_local:
                results[i] = slices.divide(results[i], ranks)
            remember(results[i], flat[i], None, process_set)
        return tf.nest.pack_sequence_as(own, results)

    @native.entry_point
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """`gradient`, as pairs of a source and its gradient: the local ones, and the others."""
        flat = tf.nest.flatten(sources)
        pairs = list(zip(flat, self.gradient(target, flat, output_gradients), strict=True))
        local = [pair for pair in pairs if self._is_local(pair[0])]
        return local, [pair for pair in pairs if not self._is_local(pair[0])]

    def jacobian(self, *args: Any, **kwargs: Any) -> Any:
        """This rank's own."""
        return self._inner.jacobian(*args, **kwargs)

    def batch_jacobian(self, *args: Any, **kwargs: Any) -> Any:
        """This rank's own."""
        return self._inner.batch_jacobian(*args, **kwargs)

    def _is_local(self, source: Any) -> bool:
        return id(backend_variable(source)) in self._local

    def _reduce(
        self, own: list[Any], sources: list[Any], local: list[Any]
    ) -> tuple[list[Any], Any]:
        if checked := replica.replica_of(sources, self._call.process_set):
            checked.describe(self._attached, self._local_names, bool(local))
        is_new = bool(checked and not checked.has_met)
        forms, is_new_anywhere = _agree(self._call, bytes(map(self._form_of, own)), sources, is_new)
        if checked and is_new_anywhere:
            checked.agree_on_models(local)
        present = [i for i, form in enumerate(forms) if form != ABSENT]
        call = dataclasses.replace(
            self._call,
            context=f"the gradients that exist (pattern {zlib.crc32(forms):08x})",
            labels=tuple(label_of(sources[i]) for i in present),
        )
        sent = [_in_form(forms[i], own[i], backend_variable(sources[i])) for i in present]
        exchange: Any = native.exchange  # which, unlike the differentiable one, works in place
        if checked:
            exchange = checked.exchange
        elif could_possibly_record():
            exchange = gradients.allreduce
        results, ranks = slices.allreduce_mixed(call, sent, self._compression, exchange)
        by_position = dict(zip(present, results, strict=True))
        return [by_position.get(i) for i in range(len(own))], ranks

    def _form_of(self, gradient: Any) -> int:
        if gradient is None:
            return ABSENT
        sparse = not self._sparse_as_dense and slices.stays_sparse(gradient, self._call)
        return SPARSE if sparse else DENSE


def PartialDistributedGradientTape(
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
    local_layers: Any = None,
    scale_local_gradients: bool = True,
    *,
    attach: Any = None,
    local: Any = None,
) -> DistributedGradientTape:
    """`DistributedGradientTape`, where each rank keeps the gradients of `local_layers`.

    That is a layer or a list of them, built or not. Their shapes may differ between ranks.
    """
    layers = arguments.check_layers(local_layers)
    tape: DistributedGradientTape = DistributedGradientTape(
        *(gradtape, device_dense, device_sparse, compression, sparse_as_dense, op),
        *(gradient_predivide_factor, num_groups, groups, process_set, scale_local_gradients),
        attach=attach,
        local=[layers, local],
    )
    return tape


def _agree(call: GraphCall, own: bytes, sources: list[Any], is_new: bool) -> tuple[bytes, bool]:
    """A graph's forms are fixed, so ranks agree as they trace.

    One rank may trace again by itself, as for a short last batch. It then asks nobody. Also
    returns whether the ranks have just found that the sources are new to some of them.
    """
    if tf.executing_eagerly():
        agreed = _agree_on_forms(call, own + bytes([is_new]), "finding which gradients exist")
        return agreed[:-1], bool(agreed[-1])
    graph = tf.compat.v1.get_default_graph()
    which = [getattr(backend_variable(source), "_unique_id", None) for source in sources]
    # The name of a branch or a loop's body ends with a number that is new in each trace.
    key = (re.sub(r"_\d+$", "", getattr(graph, "name", "")), *which, own)
    known = _agreed.setdefault(group_of(call.process_set), {})
    if key in known:
        return known[key], False
    agreed = _agree_on_forms(
        call,
        own + bytes([is_new]),
        "tracing with a new set of None gradients (unless all ranks trace in the same step, "
        "pass unconnected_gradients='zero' and sparse_as_dense=True)",
    )
    known[key] = agreed[:-1]
    return agreed[:-1], bool(agreed[-1])


def _agree_on_forms(among: GraphCall, forms: bytes, context: str) -> bytes:
    return bytes(agree_on_forms(ActiveRanks(among.process_set, _NAME), forms, context)[0])


def _in_form(form: int, gradient: Any, source: Any) -> Any:
    if form == DENSE:
        return tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)
    if gradient is not None:
        return gradient
    shape = tf.shape(source)
    no_rows = tf.zeros(tf.concat([[0], shape[1:]], 0), source.dtype)
    return tf.IndexedSlices(no_rows, tf.zeros([0], tf.int64), shape)
