"""Makes each sample, or each unmasked token, count once in Keras's own `train_step`.

Each loss is a mean over one rank's batch, and a mean of such means is right only for equal batches.
So the exchange weighs a rank's gradients by its items. Of several terms, one that is a mean over
other items than samples is first corrected by its share of those.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from distopt.base.errors import DistoptError
from distopt.collectives import differentiable
from distopt.collectives.arguments import Sum
from distopt.keras.batch_norm.synchronized import mixes_ranks
from distopt.keras.families.base import Distributed
from distopt.keras.frameworks.base import Framework, Tensor
from distopt.keras.objects import is_keras_own, leaves, shadow
from distopt.keras.update.exchange import Exchange
from distopt.keras.update.pipeline import Pipeline
from distopt.world.process_sets import global_process_set, registered

_MEANS = ("auto", "mean", "sum_over_batch_size", "mean_with_sample_weight")
_LEAST_WEIGHT = 1e-20  # so that a batch in which all is masked still makes an update
_UNEQUAL = (
    "accumulate= cannot give the update of one large batch here, because the model's losses are "
    "means over different items: outputs with different masks, or a mask beside an unmasked "
    "output, add_loss or an activity regularizer. Use more ranks or larger batches instead, or "
    "backward_passes_per_step with average_aggregated_gradients=True, where each pass counts alike."
)


class _Divisor(NamedTuple):
    """What one term of the loss is a mean over."""

    count: Tensor
    factors: list[Tensor]  # the masks and weights whose product it sums
    is_flat: bool = False  # as a rule the samples, so it is not worth a collective


class _Batch:
    """One pass."""

    def __init__(self, model: Any, pipelines: list[Pipeline], data: Any) -> None:
        self._model, self._pipeline, self._pipelines = model, pipelines[0], pipelines
        self._framework = framework = self._pipeline.framework
        # The targets first, since an input's rows may be other things, such as a graph's nodes.
        parts = [data[1:2], data] if isinstance(data, tuple | list) else data
        rows = (framework.rows_of(leaf) for leaf in leaves(parts) if _dimensions(leaf) != 0)
        self._samples = framework.tensor(next(rows, 1), "float32")
        self._is_whole = self._pipeline.window.length == 1
        self._divisors: list[_Divisor | None] = []  # None for the samples
        self._corrections: dict[tuple[int, ...], Tensor] = {}
        # One of the user's own may compute its terms in branches, which not all ranks take.
        self._has_plain_loss = is_keras_own(type(model).compute_loss)
        self._collectives = differentiable.count()
        self.has_one_output, self.losses = False, model.loss

    def corrected(self, term: Tensor, divisor: _Divisor | None) -> Tensor:
        if divisor and not (divisor.factors or self._has_plain_loss):
            divisor = None
        if divisor and divisor.is_flat and not self._has_one_term:
            divisor = None
        self._divisors.append(divisor)
        if divisor is None or not self._is_whole or self._has_one_term:
            return term
        key = tuple(map(id, divisor.factors or [divisor]))
        if key not in self._corrections:
            (of_samples, of_term), _ = self._shares([self._samples, divisor.count])
            self._corrections[key] = of_term / self._framework.where(
                of_samples > 0, of_samples, 1.0
            )
        return self._framework.times([term], self._corrections[key])[0]

    @functools.cached_property
    def _has_one_term(self) -> bool:
        return self.has_one_output and self._has_plain_loss and not _has_added_losses(self._model)

    def finish(self) -> None:
        pipeline, count = self._pipeline, self._samples
        if not self._is_whole:
            count = self._only_count()
        elif len(self._divisors) == 1 and self._divisors[0] and self._has_one_term:
            count = self._framework.maximum(self._divisors[0].count, _LEAST_WEIGHT)
        if self._may_mix_ranks():
            # Its gradients hold parts of the other ranks' losses, which must be weighed by then.
            [pipeline.loss_factor], means = self._shares([count])
            pipeline.batch_weight = None if self._is_whole else means[0]
        else:
            pipeline.batch_weight = count
        if not isinstance(self._model.optimizer, Distributed):  # so nobody scales the loss
            weights = (pipeline.loss_factor, pipeline.batch_weight)
            weight = math.prod(weight for weight in weights if weight is not None)
            for part in self._pipelines:
                part.loss_factor, part.batch_weight = None, weight

    def _may_mix_ranks(self) -> bool:
        """All ranks must answer alike, also one that traces again alone. So the first pass decides.

        A collective may hide in a function that is traced already, or on the ranks of another set.
        Allowing for that costs a single pass little, but would keep a window from ending early.
        """
        pipeline, count = self._pipeline, differentiable.count()
        has_sets = set(registered().values()) > {global_process_set, pipeline.ranks.process_set}
        is_seen = count != self._collectives and not has_sets
        is_possible = self._is_whole and bool(count or has_sets)
        _mixes[pipeline.exchange] = _mixes.get(pipeline.exchange, is_possible) or is_seen
        return _mixes[pipeline.exchange] or mixes_ranks(self._model)

    def _shares(self, counts: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Each count over the ranks' mean, exactly 1 if all are equal; and those means."""
        framework = self._framework
        own = framework.stack([*counts, framework.tensor(1, "float32")])
        sums = self._pipeline.inner.allreduce(own, "batch sizes", Sum)
        means = sums / sums[-1]  # over the ranks that are not in join()
        shares = framework.where(sums > 0, own / means, 1.0)
        return [shares[i] for i in range(len(counts))], means

    def _only_count(self) -> Tensor:
        """A window sums all terms' gradients together, before their totals are known."""
        counted = [divisor for divisor in self._divisors if divisor]
        masked = [divisor for divisor in counted if divisor.factors]
        if not masked:
            is_only = counted and len(counted) == len(self._divisors)
            return counted[0].count if is_only else self._samples
        if len(masked) < len(self._divisors) or _has_added_losses(self._model):
            raise DistoptError(_UNEQUAL)
        first, *others = masked
        for other in others:
            if list(map(id, other.factors)) != list(map(id, first.factors)):
                self._framework.fail_if(other.count != first.count, _UNEQUAL)
        return first.count


_mixes: weakref.WeakKeyDictionary[Exchange, bool] = weakref.WeakKeyDictionary()
_open: list[_Batch] = []  # the one whose compute_loss is running, but none of its losses


def around_step(framework: Framework, original: Any) -> Callable[..., Any]:
    def train_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(part, Distributed) for part in _parts(self.optimizer)):
            return original(self, *args, **kwargs)
        restore = begin(self, kwargs["data"] if "data" in kwargs else args[-1])
        try:
            return original(self, *args, **kwargs)
        finally:
            end(self, restore)

    @framework.untraced
    def begin(model: Any, data: Any) -> Callable[[], None] | None:
        takes_means = all(getattr(x, "reduction", "mean") in _MEANS for x in leaves(model.loss))
        pipelines = _pipelines(model)
        kinds = {(p.weighs_batches, p.window.length, p.ranks.process_set) for p in pipelines}
        if not (takes_means and len(kinds) == 1 and pipelines[0].weighs_batches):
            return None
        batch, plain = _Batch(model, pipelines, data), framework.traced(model.compute_loss)

        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            enter(batch, kwargs["y_pred"] if "y_pred" in kwargs else args[2:3])
            loss = plain(*args, **kwargs)
            leave()
            return loss

        return shadow(model, "compute_loss", compute_loss)

    @framework.untraced
    def enter(batch: _Batch, outputs: Any) -> None:
        batch.has_one_output = len(list(leaves(outputs))) == len(list(leaves(batch.losses))) == 1
        _open.append(batch)

    @framework.untraced
    def leave() -> None:
        _open.pop().finish()

    @framework.untraced
    def end(model: Any, restore: Callable[[], None] | None) -> None:
        _open.clear()
        for pipeline in _pipelines(model):
            pipeline.loss_factor = pipeline.batch_weight = None
        if restore:
            restore()

    return train_step


def around_loss(framework: Framework, original: Any) -> Callable[..., Any]:
    """A loss's `call` shows what its mean is taken over."""

    def __call__(self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if not _open:
            return original(self, y_true, y_pred, sample_weight)
        batch, seen, restore = begin(self)
        try:
            term = original(self, y_true, y_pred, sample_weight)
        finally:
            reopen(batch, restore)
        return end(batch, self, term, seen, y_pred, sample_weight)

    @framework.untraced
    def begin(loss: Any) -> tuple[_Batch, list[Tensor], Callable[[], None]]:
        batch, plain = _open.pop(), framework.traced(loss.call)
        seen: list[Tensor] = []

        def call(y_true: Any, y_pred: Any) -> Any:
            seen.append(plain(y_true, y_pred))
            return seen[-1]

        return batch, seen, shadow(loss, "call", call)

    @framework.untraced
    def reopen(batch: _Batch, restore: Callable[[], None]) -> None:
        restore()
        _open.append(batch)

    @framework.untraced
    def end(batch: _Batch, loss: Any, term: Any, seen: Any, y_pred: Any, weights: Any) -> Tensor:
        if loss.reduction not in _MEANS:
            return term
        weights = weights if loss.reduction == "mean_with_sample_weight" else None
        return batch.corrected(term, _divisor(framework, seen[-1], y_pred, weights))

    return __call__


def _parts(optimizer: Any) -> Any:
    """A `MultiOptimizer` may be wrapped as a whole, or part by part."""
    if isinstance(optimizer, Distributed):
        return [optimizer]
    return getattr(optimizer, "optimizers", ())


def _pipelines(model: Any) -> list[Pipeline]:
    return [part._distopt for part in _parts(model.optimizer) if isinstance(part, Distributed)]


def _divisor(framework: Framework, values: Any, y_pred: Any, weights: Any) -> _Divisor | None:
    dimensions = _dimensions(values)
    if dimensions == 0:  # the loss has reduced itself
        return None
    factors = [f for f in (_mask_of(y_pred), _mask_of(values), weights) if f is not None]
    if not factors:
        return _Divisor(framework.tensor(framework.size_of(values), "float32"), [], dimensions == 1)
    most, product = max(len(getattr(factor, "shape", ())) for factor in factors), 1
    for factor in (framework.tensor(factor, "float32") for factor in factors):
        product = product * factor[(..., *[None] * (most - len(factor.shape)))]
    return _Divisor(framework.sum(product), factors)


def _dimensions(values: Any) -> int | None:
    shape = getattr(values, "shape", ())
    return shape.rank if hasattr(shape, "rank") else len(shape)


def _mask_of(tensor: Tensor) -> Tensor:
    mask = getattr(tensor, "_keras_mask", None)
    if mask is None and (backend := sys.modules.get("keras.src.backend.common.masking")):
        return backend.get_keras_mask(tensor)  # JAX's arrays take no attributes
    return mask


def _has_added_losses(model: Any) -> bool:
    """Beside the regularizers of weights, which are the same in every pass."""
    if hasattr(model, "_callable_losses"):  # tf_keras
        constant = sum(len(layer._callable_losses) for layer in model._flatten_layers())
    else:
        constant = sum(weight.regularizer is not None for weight in model.trainable_weights)
    return len(model.losses) > constant
