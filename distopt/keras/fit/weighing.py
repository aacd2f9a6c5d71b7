"""Makes each sample, or each unmasked token, count once in Keras's own `train_step`.

Its loss is a mean over one rank's batch, and a mean of such means is right only for equal batches.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from distopt.keras.families.base import Distributed
from distopt.keras.frameworks.base import Framework, Tensor

_MEANS = ("auto", "mean", "sum_over_batch_size", "mean_with_sample_weight")
# Like the cross-entropies, these have a value for each token. Others, as CTC, have one per sample.
_ERRORS = ("mse", "mae", "mean_squared_error", "mean_absolute_error")

# By id, the models whose train_step is running and has not weighed its batch yet.
_unweighed: set[int] = set()


def around_step(framework: Framework, original: Any) -> Callable[..., Any]:
    def train_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.optimizer, Distributed):
            return original(self, *args, **kwargs)
        if framework.is_functional:
            return framework.as_one_step(lambda *_: weighed_step(self, args, kwargs), args, kwargs)
        return weighed_step(self, args, kwargs)

    def weighed_step(model: Any, args: Any, kwargs: Any) -> Any:
        begin(model, kwargs["data"] if "data" in kwargs else args[-1])
        try:
            return original(model, *args, **kwargs)
        finally:
            end(model)

    @framework.untraced
    def begin(model: Any, data: Any) -> None:
        if not model.optimizer._distopt.weighs_batches or not _takes_means(model):
            return
        if _has_own_compute_loss(model):
            _weigh(model, _samples(framework, data))
        else:
            _unweighed.add(id(model))

    @framework.untraced
    def end(model: Any) -> None:
        _unweighed.discard(id(model))
        pipeline = model.optimizer._distopt
        pipeline.loss_factor = pipeline.batch_weight = None

    return train_step


def around_loss(framework: Framework, original: Any) -> Callable[..., Any]:
    def compute_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(getattr(self, "optimizer", None), Distributed):
            weigh(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    @framework.untraced
    def weigh(
        model: Any,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> None:
        if id(model) in _unweighed:
            _unweighed.discard(id(model))
            tokens = _tokens(framework, model, y, y_pred, sample_weight)
            _weigh(model, _samples(framework, (x, y)) if tokens is None else tokens)

    return compute_loss


def _weigh(model: Any, count: Any) -> None:
    pipeline = model.optimizer._distopt
    weight = pipeline.framework.tensor(count, "float32")
    if pipeline.window.length == 1:  # scaling the loss, rather than every gradient, costs nothing
        pipeline.loss_factor, _ = pipeline.exchange.share_of(weight)
    elif any(_mixes_ranks(layer) for layer in model._flatten_layers()):
        # Its gradients hold parts of the other ranks' losses, which must be weighed by then.
        pipeline.loss_factor, pipeline.batch_weight = pipeline.exchange.share_of(weight)
    else:
        pipeline.batch_weight = weight


def _mixes_ranks(layer: Any) -> bool:
    return bool(hasattr(layer, "_sum_over_ranks") and layer.trainable and layer._is_shared())


def _leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, dict | list | tuple):
        for entry in nested.values() if isinstance(nested, dict) else nested:
            yield from _leaves(entry)
    elif nested is not None:
        yield nested


def _takes_means(model: Any) -> bool:
    return all(getattr(loss, "reduction", "mean") in _MEANS for loss in _leaves(model.loss))


def _has_own_compute_loss(model: Any) -> bool:
    module = type(model).compute_loss.__module__
    return module.partition(".")[0] not in ("keras", "tf_keras")


def _samples(framework: Framework, data: Any) -> Any:
    return next((framework.rows_of(leaf) for leaf in _leaves(data) if hasattr(leaf, "shape")), 1)


def _tokens(framework: Framework, model: Any, y: Any, y_pred: Any, sample_weight: Any) -> Tensor:
    """What a model's only loss is divided by, where that is not in proportion to the samples."""
    parts = [list(_leaves(nested)) for nested in (model.loss, y, y_pred)]
    if any(len(part) != 1 for part in parts):
        return None
    [loss], [targets], [outputs] = parts
    factors = [_mask_of(outputs)]
    with contextlib.suppress(AttributeError, KeyError):
        if (ignored := loss._fn_kwargs["ignore_class"]) is not None:
            factors.append(targets != ignored)
    if getattr(loss, "reduction", None) == "mean_with_sample_weight":
        factors += _leaves(sample_weight)
    factors = [framework.tensor(factor, "float32") for factor in factors if factor is not None]
    if not factors:
        return _positions(framework, loss, outputs)
    dimensions, product = max(len(factor.shape) for factor in factors), 1
    for factor in factors:
        product = product * factor[(..., *[None] * (dimensions - len(factor.shape)))]
    return framework.sum(product)


def _positions(framework: Framework, loss: Any, outputs: Tensor) -> Any:
    """Batches without padding may differ in their length, and images in their size."""
    name = loss if isinstance(loss, str) else getattr(getattr(loss, "fn", loss), "__name__", "")
    is_per_token = "crossentropy" in name.lower() or name.lower() in _ERRORS
    if not is_per_token or (getattr(outputs, "ndim", None) or 0) < 3:
        return None
    axis = getattr(loss, "_fn_kwargs", {}).get("axis", -1)
    return framework.size_of(outputs) // (outputs.shape[axis] or 1)


def _mask_of(outputs: Tensor) -> Tensor:
    mask = getattr(outputs, "_keras_mask", None)
    if mask is None and (backend := sys.modules.get("keras.src.backend.common.masking")):
        return backend.get_keras_mask(outputs)  # JAX's arrays take no attributes
    return mask
