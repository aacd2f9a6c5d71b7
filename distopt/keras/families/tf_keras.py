"""tf_keras's optimizers, new and legacy. Gradients enter by the outermost `apply_gradients`."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, cast

import tensorflow as tf
import tf_keras

from distopt.base.attributes import Reading
from distopt.base.errors import DistoptError
from distopt.keras.families.base import Distributed
from distopt.keras.families.saved import Saved
from distopt.keras.frameworks.base import Tensor, Variable
from distopt.keras.frameworks.tensorflow import FRAMEWORK as _FRAMEWORK
from distopt.keras.update.family import Family, listed_slots, not_built_for
from distopt.keras.update.scaling import Scaler, policy_of
from distopt.training.loss_scale import NoScale

_Pairs = list[tuple[Any, Variable]]


class _Saved(Saved, tf_keras.losses.Loss):  # type: ignore[misc]
    """A loss is the plainest of the classes that tf_keras saves."""


class _Optimizer(Distributed):
    """With `loss_scale=`, it scales and unscales as tf_keras's LossScaleOptimizer does."""

    _distopt_saved_class = _Saved

    @_FRAMEWORK.untraced
    def apply_gradients(
        self, grads_and_vars: Any, *args: Any, weight: Any = None, **kw: Any
    ) -> Any:
        """`weight=n` says that the loss is a mean over n items, so that each counts once."""
        pipeline, family = self._distopt, self._distopt_family()
        plain = _FRAMEWORK.traced(family.plain_class.apply_gradients)
        if pipeline.is_updating:
            return plain(family.optimizer, grads_and_vars, *args, **kw)
        if family.has_scaled and not family.has_unscaled:
            raise DistoptError(
                "The loss was scaled, but its gradients were not unscaled. Pass them through "
                "optimizer.get_unscaled_gradients(), or use optimizer.minimize()."
            )
        # A LossScaleOptimizer orders its arguments in its own way.
        names = list(inspect.signature(self._distopt_plain_class.apply_gradients).parameters)[2:]
        options = dict(zip(names, args, strict=False)) | kw
        is_reduced = options.get("skip_gradients_aggregation", False) or not options.get(
            "experimental_aggregate_gradients", True
        )
        if self is not family.optimizer:
            args, kw = (), options

        def update(gradients: list[Any], variables: list[Variable]) -> None:
            plain(family.optimizer, list(zip(gradients, variables, strict=True)), *args, **kw)

        if pairs := list(grads_and_vars):
            pipeline.scaler = self._distopt_scaler()
            gradients, variables = zip(*pairs, strict=True)
            pipeline.add_pass(gradients, variables, update, weight, is_reduced)
        return family.counters()[0]

    @_FRAMEWORK.untraced
    def minimize(self, loss: Any, var_list: Any, *args: Any, **kw: Any) -> Any:
        factor = self._distopt.loss_factor
        if factor is not None and kw.get("tape") is not None:
            with kw["tape"]:
                [loss] = _FRAMEWORK.times([loss], factor)
        plain = _FRAMEWORK.traced(self._distopt_plain_class.minimize)
        return plain(self, loss, var_list, *args, **kw)

    @_FRAMEWORK.untraced
    def get_scaled_loss(self, loss: Any) -> Any:
        """The loss, or a function that returns one, multiplied by the loss scale."""
        if not (scaler := self._distopt_scaler()):
            return loss
        self._distopt_family().has_scaled = True
        if callable(loss):
            return lambda: self.get_scaled_loss(loss())
        return _FRAMEWORK.times([loss], scaler.value())[0]

    @_FRAMEWORK.untraced
    def get_unscaled_gradients(self, grads: Sequence[Any]) -> list[Any]:
        """The gradients of a scaled loss, divided by the loss scale."""
        if not (scaler := self._distopt_scaler()):
            return list(grads)
        self._distopt_family().has_unscaled = True
        factor = 1 / scaler.value()

        def unscale(gradient: Any) -> Any:
            if isinstance(gradient, tf.IndexedSlices):
                values = unscale(gradient.values)
                return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
            return None if gradient is None else _FRAMEWORK.times([gradient], factor)[0]

        return list(map(unscale, grads))

    def _distopt_family(self) -> _TfKeras:
        return cast(_TfKeras, self._distopt.family)

    @_FRAMEWORK.untraced
    def _distopt_differentiate(self, method: str, loss: Any, *args: Any, tape: Any) -> _Pairs:
        family = self._distopt_family()
        plain = _FRAMEWORK.traced(getattr(family.plain_class, method))
        if not self._distopt_scaler() or (tape is None and not callable(loss)):  # which it refuses
            return list(plain(family.optimizer, loss, *args, tape=tape))
        tape = tf.GradientTape() if tape is None else tape
        with tape:
            loss = self.get_scaled_loss(loss)
        pairs = plain(family.optimizer, loss, *args, tape=tape)
        gradients = self.get_unscaled_gradients([gradient for gradient, _ in pairs])
        return list(zip(gradients, [variable for _, variable in pairs], strict=True))

    @_FRAMEWORK.untraced
    def _distopt_aggregate(self, method: str, grads_and_vars: Any) -> Any:
        pipeline, family = self._distopt, self._distopt_family()
        if pipeline.is_updating:
            return getattr(family.plain_class, method)(family.optimizer, grads_and_vars)
        pairs = list(grads_and_vars)
        gradients, variables = [g for g, _ in pairs], [v for _, v in pairs]
        return list(zip(pipeline.reduce(gradients, variables), variables, strict=True))


class _NewOptimizer(_Optimizer):
    def build(self, var_list: Sequence[Variable]) -> None:
        was_built = self._distopt_family().is_built()
        self._distopt_plain_class.build(self, var_list)
        if not was_built:
            self._distopt.adopt(var_list)

    def compute_gradients(self, loss: Any, var_list: Any, tape: Any = None) -> _Pairs:
        return self._distopt_differentiate("compute_gradients", loss, var_list, tape=tape)

    def aggregate_gradients(self, grads_and_vars: Any) -> Any:
        """Exchanges now. Apply the result with `skip_gradients_aggregation=True`."""
        return self._distopt_aggregate("aggregate_gradients", grads_and_vars)


class _LegacyOptimizer(_Optimizer):
    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: Any = None, tape: Any = None
    ) -> _Pairs:
        arguments = (loss, var_list, grad_loss)
        return self._distopt_differentiate("_compute_gradients", *arguments, tape=tape)

    def _aggregate_gradients(self, grads_and_vars: Any) -> Any:
        return self._distopt_aggregate("_aggregate_gradients", grads_and_vars)


class _Scaling(Distributed):
    """Its scale moves as in tf_keras, but on the verdict of all ranks, once per update."""

    dynamic: bool
    initial_scale: float
    _loss_scale: Any

    def _distopt_scaler(self) -> Scaler:
        state = self._loss_scale
        if own := self._distopt.own_scaler:
            mirrors = [state.current_loss_scale] if self.dynamic else []
            return dataclasses.replace(own, mirrors=mirrors)
        if self.dynamic:
            variables = (state.current_loss_scale, state.counter)
            return Scaler(_FRAMEWORK, policy_of(self), *variables, counts_skips=True)
        if "_distopt_fixed" not in vars(self):
            vars(self)["_distopt_fixed"] = Scaler.create(_FRAMEWORK, NoScale(self.initial_scale))
        fixed: Scaler = vars(self)["_distopt_fixed"]
        return fixed

    @Reading
    def loss_scale(self) -> Tensor:
        return self._distopt_scaler().value()


class _NewScaling(_Scaling, _NewOptimizer):
    pass


class _LegacyScaling(_Scaling, _LegacyOptimizer):
    pass


class _TfKeras(Family):
    library = "tf_keras"
    scaling_class = tf_keras.mixed_precision.LossScaleOptimizer
    framework = _FRAMEWORK
    has_scaled = has_unscaled = False

    def update(self, gradients: list[Any], variables: list[Variable]) -> None:
        self.optimizer.apply_gradients(list(zip(gradients, variables, strict=True)))


class New(_TfKeras):
    mixin, scaling_mixin = _NewOptimizer, _NewScaling
    hooks = ("apply_gradients", "aggregate_gradients", "compute_gradients", "build", "_var_key")

    def prepare(self, variables: Sequence[Variable]) -> None:
        optimizer = self.optimizer
        if not self.is_built():
            with tf.init_scope():
                self.plain_class.build(optimizer, variables)
        known = getattr(optimizer, "_index_dict", None)
        for variable in variables:
            if known is not None and optimizer._var_key(variable) not in known:
                raise not_built_for(variable)

    def is_built(self) -> bool:
        return hasattr(self.optimizer, "_index_dict")

    def state(self) -> list[Variable]:
        return [*self.optimizer.variables, *self.rates()]

    def slots_of(self, variable: Variable) -> list[Variable]:
        indices = getattr(self.optimizer, "_index_dict", {})
        if (index := indices.get(self.optimizer._var_key(variable))) is None:
            return []
        return listed_slots(self.optimizer, variable, index, len(indices), ["_variables"])


class Legacy(_TfKeras):
    mixin, scaling_mixin = _LegacyOptimizer, _LegacyScaling
    hooks = ("apply_gradients", "_aggregate_gradients", "_compute_gradients", "_create_all_weights")

    def prepare(self, variables: Sequence[Variable]) -> None:
        with tf.init_scope():
            self.optimizer._create_all_weights(variables)

    def is_built(self) -> bool:
        return bool(self.optimizer.weights)

    def state(self) -> list[Variable]:
        hypers = [value for _, value in sorted(self.optimizer._hyper.items())]
        return [*self.optimizer.weights, *(v for v in hypers if isinstance(v, tf.Variable))]

    def slots_of(self, variable: Variable) -> list[Variable]:
        slots = []
        for name in self.optimizer.get_slot_names():
            with contextlib.suppress(KeyError):
                slots.append(self.optimizer.get_slot(variable, name))
        return slots

    def rates(self) -> list[Variable]:
        rate = getattr(self.optimizer, "learning_rate", None)
        return [rate] if isinstance(rate, tf.Variable) else []


def family_of(optimizer: Any) -> type[Family] | None:
    if isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer):
        return Legacy
    return New if isinstance(optimizer, tf_keras.optimizers.experimental.Optimizer) else None
