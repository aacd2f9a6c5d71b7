"""What the layers do, for either Keras. `_ops` has the functions of `keras.ops` that they need."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar

from distopt.base.checks import check_integer
from distopt.traced import graph_calls, naming
from distopt.world.process_sets import ProcessSet, global_process_set

Tensor = Any

# Collectives run in program order, and layers' own names may differ between ranks.
NAME = "distopt.batch_normalization"
_UNSUPPORTED = ("renorm", "virtual_batch_size", "adjustment")


class Normalization:
    """Comes before a `BatchNormalization` among the bases, and takes over its training pass."""

    _ops: ClassVar[Any]
    _synchronizes: bool
    _members: str  # of the process set, which a model that is loaded only to predict does not need
    # Keras's own.
    axis: Any
    momentum: float
    epsilon: float
    gamma: Any
    beta: Any
    moving_mean: Any
    moving_variance: Any

    def _sum_over_ranks(self, tensor: Tensor, name: str, ranks: ProcessSet) -> Tensor:
        raise NotImplementedError

    def _is_shared(self) -> bool:
        if not self._synchronizes:
            return False
        return graph_calls.ranks_together(naming.set_of(self._members)) > 1

    def _adopt(self, synchronized: bool, members: str) -> None:
        """All that a plain layer needs to become this one."""
        check_supported(self)
        self._synchronizes, self._members = synchronized, members

    def get_config(self) -> dict[str, Any]:
        own = {"process_set": self._members} if self._members else {}
        return {**super().get_config(), **own}  # type: ignore[misc]

    def _train(self, inputs: Tensor, mask: Tensor) -> Tensor:
        ops, dimensions = self._ops, len(inputs.shape)
        dtype = "float64" if ops.dtype(inputs) == "float64" else "float32"
        inputs = ops.cast(inputs, dtype)
        kept = [
            axis % dimensions for axis in ([self.axis] if type(self.axis) is int else self.axis)
        ]
        shape = [inputs.shape[axis] if axis in kept else 1 for axis in range(dimensions)]
        axes = tuple(axis for axis in range(dimensions) if axis not in kept)

        def over_ranks(values: Tensor) -> Tensor:
            if not self._is_shared():
                return values
            return self._sum_over_ranks(values, NAME, naming.set_of(self._members))

        def like_inputs(variable: Any) -> Tensor:
            return ops.reshape(ops.cast(variable, dtype), shape)

        count, mean, variance, centred = moments(ops, inputs, axes, mask, over_ranks)
        held = self.moving_mean
        self._record(
            *(
                ops.reshape(ops.cast(ops.stop_gradient(value), ops.dtype(held)), tuple(held.shape))
                for value in (count, mean, variance)
            )
        )
        factor = ops.rsqrt(variance + self.epsilon)
        outputs = centred * (factor if self.gamma is None else factor * like_inputs(self.gamma))
        return outputs if self.beta is None else outputs + like_inputs(self.beta)

    def _record(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        self._advance(count > 0, count, mean, variance)

    def _advance(self, is_due: Tensor, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        ops = self._ops
        if getattr(self, "fused", False):  # for images, tf_keras keeps the unbiased variance
            variance = variance * count / ops.maximum(count - 1, 1.0)
        for variable, value in (self.moving_mean, mean), (self.moving_variance, variance):
            old = ops.convert_to_tensor(variable)
            new = old * self.momentum + value * (1 - self.momentum)
            variable.assign(ops.where(is_due, new, old))


class Synchronization(Normalization):
    def __init__(
        self,
        *args: Any,
        synchronized: bool = True,
        process_set: ProcessSet | str = global_process_set,
        **kwargs: Any,
    ) -> None:
        if args and isinstance(args[0], bool):  # no axis, but Horovod's first parameter
            kwargs["fused"], args = args[0], args[1:]
        if kwargs.get("fused") is True:
            raise ValueError("SyncBatchNormalization cannot be fused; leave out fused=True.")
        if not hasattr(self, "_fused_can_be_used"):  # Keras 3 knows no such argument
            kwargs.pop("fused", None)
        super().__init__(*args, **kwargs)
        self._adopt(True, _members_of(process_set))


class Accumulation(Normalization):
    _WITHOUT_AUTOCAST: ClassVar[dict[str, bool]]  # for add_weight
    accumulate: int
    built: bool
    add_weight: Any
    # The window so far. A saved model holds them in this order, after the plain layer's weights.
    window_passes: Any
    window_count: Any
    window_mean: Any
    window_variance: Any

    def __init__(
        self,
        accumulate: int,
        *,
        synchronized: bool = False,
        process_set: ProcessSet | str = global_process_set,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.accumulate = check_accumulate(accumulate)
        self._adopt(synchronized, _members_of(process_set))

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)  # type: ignore[misc]
        self._add_window()

    def get_config(self) -> dict[str, Any]:
        own = {"accumulate": self.accumulate, "synchronized": self._synchronizes}
        return {**super().get_config(), **own}

    def _add_window(self) -> None:
        details = {"trainable": False, "initializer": "zeros", **self._WITHOUT_AUTOCAST}
        self.window_passes = self.add_weight(
            name="window_passes", shape=(), dtype="float32", **details
        )
        details |= {
            "shape": tuple(self.moving_mean.shape),
            "dtype": self._ops.dtype(self.moving_mean),
        }
        for name in ("window_count", "window_mean", "window_variance"):
            setattr(self, name, self.add_weight(name=name, **details))

    def flush(self) -> None:
        """Advances the moving statistics by a window that is not yet full, and begins a new one."""
        if self.built:
            self._store(self._ops.convert_to_tensor(True), *self._window())

    def _window(self) -> list[Tensor]:
        return list(map(self._ops.convert_to_tensor, self._window_variables()))

    def _window_variables(self) -> list[Any]:
        return [self.window_passes, self.window_count, self.window_mean, self.window_variance]

    def _record(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        passes, old_count, old_mean, old_variance = self._window()
        share = count / self._ops.maximum(old_count + count, 1.0)
        shift = mean - old_mean
        variance = (1 - share) * (old_variance + share * shift * shift) + share * variance
        is_full = passes + 1 >= self.accumulate
        self._store(is_full, passes + 1, old_count + count, old_mean + share * shift, variance)

    def _store(self, ends: Tensor, *window: Tensor) -> None:
        ops, (_, count, mean, variance) = self._ops, window
        self._advance(ops.logical_and(ends, count > 0), count, mean, variance)
        for variable, value in zip(self._window_variables(), window, strict=True):
            variable.assign(ops.where(ends, ops.zeros_like(value), value))


def moments(
    ops: Any,
    inputs: Tensor,
    axes: Sequence[int],
    mask: Tensor,
    over_ranks: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The count, mean and variance, which keep `axes` at length 1; and the inputs less the mean."""

    def total(values: Tensor) -> Tensor:
        unmasked = values if mask is None else ops.where(mask, values, ops.zeros_like(values))
        return ops.sum(unmasked, axis=axes, keepdims=True)

    if mask is not None:
        mask = _check_mask(ops, mask, inputs)
    own = total(inputs)
    if mask is None:
        count = ops.ones_like(own)
        for axis in axes:
            count = count * ops.cast(ops.shape(inputs)[axis], ops.dtype(inputs))
    else:
        count = total(ops.ones_like(inputs))
    # Two exchanges: a variance from the sum of squares would lose its digits to a large mean.
    sums = over_ranks(ops.stack([own, count]))
    count = ops.stop_gradient(sums[1])
    mean = sums[0] / ops.maximum(count, 1.0)
    centred = inputs - mean
    return count, mean, over_ranks(total(centred * centred)) / ops.maximum(count, 1.0), centred


def check_accumulate(accumulate: Any) -> int:
    return check_integer("accumulate", accumulate, 1, 2**24)  # passes are counted in float32


def _members_of(process_set: ProcessSet | str) -> str:
    """A saved configuration holds the text."""
    return process_set if isinstance(process_set, str) else naming.members_of(process_set)


def check_supported(layer: Any) -> None:
    for option in _UNSUPPORTED:
        if getattr(layer, option, None):
            raise ValueError(
                f"The layer {layer.name!r} has {option}, which distopt's batch normalisation "
                "lacks. Create the layer without it."
            )


def convert(
    model: Any, classes: ModuleType, synchronized: bool, accumulate: int, process_set: ProcessSet
) -> None:
    """Changes the layers' classes, since nothing can rebuild a subclassed model around new ones."""
    if check_accumulate(accumulate) == 1 and not synchronized:
        raise ValueError("There is nothing to convert to; pass synchronized=True or accumulate.")
    members = naming.members_of(process_set)
    known = (classes.Plain, classes.SyncBatchNormalization, classes.AccumBatchNormalization)
    everything = list(model._flatten_layers())
    layers = [layer for layer in everything if isinstance(layer, classes.ANY_BATCH_NORMALIZATION)]
    for layer in layers:
        if type(layer) not in known:
            raise TypeError(
                f"The layer {layer.name!r} is a {type(layer).__name__}, whose own behaviour would "
                "be lost. Derive that class from distopt's layer instead."
            )
        check_supported(layer)
    for layer in layers:
        had_window = isinstance(layer, Accumulation)
        if had_window or accumulate > 1:
            layer.__class__ = classes.AccumBatchNormalization
            layer.accumulate = accumulate
            if not had_window:
                classes.add_window(layer)
        else:
            layer.__class__ = classes.SyncBatchNormalization
        layer._adopt(bool(synchronized), members)
    for layer in everything:
        if hasattr(layer, "train_function"):  # it was traced with the plain layers
            layer.train_function = layer.test_function = layer.predict_function = None


def _check_mask(ops: Any, mask: Tensor, inputs: Tensor) -> Tensor:
    if len(mask.shape) != len(inputs.shape) - 1:
        raise ValueError(
            f"mask must have one dimension less than the inputs, but has shape {mask.shape} "
            f"for inputs of shape {inputs.shape}."
        )
    return ops.expand_dims(ops.cast(mask, "bool"), -1)
