"""Keras 3's optimizers, on any backend. Gradients enter by the outermost `apply`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import keras
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.saving.keras_saveable import KerasSaveable

from distopt.base.errors import DistoptError
from distopt.keras.families.base import Distributed
from distopt.keras.families.saved import Saved
from distopt.keras.frameworks import framework_named
from distopt.keras.frameworks.base import Tensor, Variable
from distopt.keras.update.family import Family, listed_slots, not_built_for
from distopt.keras.update.pipeline import Update
from distopt.keras.update.scaling import Scaler, policy_of
from distopt.traced.keras_variables import is_layer
from distopt.traced.naming import label_of

if int(keras.__version__.partition(".")[0]) < 3:
    raise DistoptError(
        f"distopt needs Keras 3 or tf_keras, but this is Keras {keras.__version__}. Upgrade to "
        "TensorFlow 2.16 or later."
    )

_FRAMEWORK = framework_named(keras.backend.backend())
_NOT_SLOTS = ("_variables", "_trainable_variables")
_AVERAGES = "_model_variables_moving_average"


class _Saved(Saved, KerasSaveable):  # type: ignore[misc]
    def _obj_type(self) -> str:
        return "Loss"  # one that Keras knows, and that has no variables of its own


class _Optimizer(Distributed):
    _distopt_saved_class = _Saved
    built: bool
    _trainable_variables: list[Variable]

    @property
    def variables(self) -> list[Variable]:
        """Under JAX, distopt's own state follows the optimizer's, so that steps carry it along."""
        plain = self._distopt_plain_variables()
        return plain + self._distopt.cells() if _FRAMEWORK.is_functional and self.built else plain

    def build(self, variables: Sequence[Variable]) -> None:
        self._distopt_family().check(variables)
        self._distopt_plain_class.build(self, variables)
        self._distopt.adopt(self._distopt_family().known_variables())

    @_FRAMEWORK.untraced
    def apply(
        self, grads: Any, trainable_variables: Any = None, *args: Any, weight: Any = None, **kw: Any
    ) -> Any:
        """`weight=n` says that the loss is a mean over n items, so that each counts once."""
        family = self._distopt_family()
        plain = functools.partial(_FRAMEWORK.traced(family.plain_class.apply), family.optimizer)
        if self._distopt.is_updating:
            return plain(grads, trainable_variables, *args, **kw)
        self._distopt_add(grads, trainable_variables, lambda g, v: plain(g, v, *args, **kw), weight)

    @_FRAMEWORK.untraced
    def apply_gradients(
        self, grads_and_vars: Any, *args: Any, weight: Any = None, **kw: Any
    ) -> Any:
        plain = _FRAMEWORK.traced(self._distopt_plain_class.apply_gradients)
        if self._distopt.is_updating:
            return plain(self, grads_and_vars, *args, **kw)
        pairs = list(grads_and_vars)

        def update(gradients: list[Any], variables: list[Variable]) -> None:
            plain(self, list(zip(gradients, variables, strict=True)), *args, **kw)

        self._distopt_add([g for g, _ in pairs], [v for _, v in pairs], update, weight)
        return self._distopt_family().counters()[0]

    def stateless_apply(
        self,
        optimizer_variables: Any,
        grads: Any,
        trainable_variables: Any,
        *,
        weight: Any = None,
        non_trainable_variables: Any = None,
    ) -> Any:
        """Given the attached model's `non_trainable_variables`, it returns those too, last."""
        family = self._distopt_family()
        if self._distopt.is_updating or keras.backend.backend() == "tensorflow":  # which refuses
            arguments = (optimizer_variables, grads, trainable_variables)
            return family.plain_class.stateless_apply(family.optimizer, *arguments)
        add = functools.partial(self._distopt_add, grads, None, family.update_statelessly, weight)
        values = (optimizer_variables, trainable_variables, non_trainable_variables)
        return self._distopt_statelessly(add, *values)

    def stateless_flush(self, optimizer_variables: Any, trainable_variables: Any) -> Any:
        """`flush()` in the manner of `stateless_apply`, and with its results."""
        return self._distopt_statelessly(self.flush, optimizer_variables, trainable_variables)

    @_FRAMEWORK.untraced
    def scale_loss(self, loss: Tensor) -> Tensor:
        pipeline = self._distopt
        if pipeline.loss_factor is not None:
            [loss] = _FRAMEWORK.times([loss], pipeline.loss_factor)
        if pipeline.own_scaler:
            return keras.ops.multiply(loss, pipeline.own_scaler.value())
        return _FRAMEWORK.traced(self._distopt_plain_class.scale_loss)(self, loss)

    def save_own_variables(self, store: Any) -> None:
        self._distopt_plain_twin().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        twin = self._distopt_plain_twin()
        self._distopt.resuming.drop()
        twin.load_own_variables(store)
        self._distopt.family.has_loaded_state = len(store.keys()) == len(twin.variables)

    def _distopt_plain_variables(self) -> list[Variable]:
        cells = set(map(id, self._distopt.cells()))
        variables = self._distopt_plain_class.variables.fget(self)
        return [variable for variable in variables if id(variable) not in cells]

    def _distopt_family(self) -> Keras3:
        return cast(Keras3, self._distopt.family)

    def _distopt_add(self, grads: Any, variables: Any, update: Update, weight: Any) -> None:
        if len(grads) == 0:
            return
        if variables is None and not self.built:
            raise ValueError("Pass the variables too, or call optimizer.build(variables) first.")
        variables = list(self._trainable_variables if variables is None else variables)
        if not self.built and self is not self._distopt_family().optimizer:
            self.build(variables)
        self._distopt.scaler = self._distopt_scaler()
        self._distopt.add_pass(list(grads), variables, update, weight)

    def _distopt_statelessly(
        self, action: Callable[[], None], state: Any, weights: Any, others: Any = None
    ) -> Any:
        if not self.built:
            raise ValueError("Call optimizer.build(variables) before a stateless update.")
        groups = {"trainable_variables": (self._trainable_variables, weights)}
        groups["optimizer_variables"] = (self.variables, state)
        replica = self._distopt.replica
        if others is not None:
            models = filter(is_layer, replica.models.attached)
            attached = [v for model in models for v in model.non_trainable_variables]
            groups["non_trainable_variables"] = (attached, others)
        for name, (variables, values) in groups.items():
            if len(values) != len(variables):
                remedy = "Read optimizer.variables after the optimizer is wrapped and built"
                if values is others:
                    remedy = "They are those of the models that the optimizer has in attach="
                raise ValueError(
                    f"{name} must have {len(variables)} entries, not {len(values)}. {remedy}."
                )

        mapping = list(replica.lent or ())
        mapping += [pair for each in groups.values() for pair in zip(*each, strict=True)]
        with keras.StatelessScope(mapping) as scope:
            action()
        return tuple(list(map(scope.get_current_value, group)) for group, _ in groups.values())


class _LossScaleOptimizer(_Optimizer):
    """Its scale moves as in Keras, but on the verdict of all ranks, once per update."""

    dynamic_scale: Variable
    step_counter: Variable

    def build(self, variables: Sequence[Variable]) -> None:
        super().build(variables)
        self._distopt.scaler = scaler = self._distopt_scaler()
        with _FRAMEWORK.outside_graph():
            scaler.update_mirrors()

    def _distopt_scaler(self) -> Scaler:
        if own := self._distopt.own_scaler:
            return Scaler(_FRAMEWORK, own.policy, own.scale, own.streak, [self.dynamic_scale])
        return Scaler(_FRAMEWORK, policy_of(self), self.dynamic_scale, self.step_counter)


class Keras3(Family):
    library = "keras"
    mixin, scaling_mixin = _Optimizer, _LossScaleOptimizer
    scaling_class = keras.optimizers.LossScaleOptimizer
    hooks = ("apply", "apply_gradients", "stateless_apply", "scale_loss", "_trainable_variables")
    framework = _FRAMEWORK

    def check(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            if getattr(variable, "overwrite_with_gradient", False):
                raise DistoptError(
                    f"{label_of(variable)!r} is overwritten with its gradient, as in float8 "
                    "training, and a mean over ranks would be wrong. Use mixed_bfloat16 instead."
                )

    def prepare(self, variables: Sequence[Variable]) -> None:
        optimizer = self.optimizer
        if not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(list(variables))
            optimizer.built = True
        known = set(map(self.framework.key, self.known_variables()))
        if unknown := [v for v in variables if self.framework.key(v) not in known]:
            raise not_built_for(unknown[0])

    def update(self, gradients: list[Any], variables: list[Variable]) -> None:
        self.optimizer.apply(gradients, variables)

    def update_statelessly(self, gradients: list[Any], variables: list[Variable]) -> None:
        """Within a stateless scope, through a subclass's own `stateless_apply` if it has one."""
        if self.plain_class.stateless_apply is keras.optimizers.Optimizer.stateless_apply:
            return self.update(gradients, variables)
        weights, state = self.known_variables(), self.optimizer.variables
        by_id = dict(zip(map(id, variables), gradients, strict=True))
        new_weights, new_state = self.optimizer.stateless_apply(
            [v.value for v in state],
            [by_id.get(id(w)) for w in weights],
            [w.value for w in weights],
        )
        for variable, value in zip([*weights, *state], [*new_weights, *new_state], strict=True):
            variable.assign(value)

    def state(self) -> list[Variable]:
        return list(self.optimizer._distopt_plain_variables())

    def is_built(self) -> bool:
        return bool(self.optimizer.built)

    def known_variables(self) -> list[Variable]:
        return list(self.optimizer._trainable_variables)

    def parts(self) -> list[Any]:
        return [self.optimizer, *getattr(self.optimizer, "optimizers", ())]

    def slots_of(self, variable: Variable, others: Sequence[str] = _NOT_SLOTS) -> list[Variable]:
        slots = []
        for part in self.parts():
            indices = part._trainable_variables_indices
            if (index := indices.get(part._var_key(variable))) is not None:
                slots += listed_slots(part, variable, index, len(indices), others)
        return slots

    def idle_slots_of(self, variable: Variable) -> list[Variable]:
        return self.slots_of(variable, (*_NOT_SLOTS, _AVERAGES))

    def counters(self) -> list[Variable]:
        return [part._iterations for part in self.parts()]

    def is_stateless(self) -> bool:
        return get_stateless_scope() is not None

    def reaches(self, variable: Variable) -> bool:
        return (scope := get_stateless_scope()) is None or id(variable) in scope.state_mapping

    def own_window(self) -> int | None:
        steps: int | None = self.optimizer.gradient_accumulation_steps
        return steps

    def scale_to_undo(self, scaler: Scaler | None) -> Tensor:
        return scaler.value() if scaler else self.optimizer.loss_scale_factor

    @contextlib.contextmanager
    def updating(self, undo: Callable[[], None] | None) -> Iterator[None]:
        """The gradients are unscaled already. Moving averages must not see what `undo` undoes."""
        factor = self.optimizer.loss_scale_factor
        averaging = [part for part in self.parts() if undo and part.use_ema]
        hook = f"_update{_AVERAGES}"

        def undo_and_average(part: Any, variables: Any) -> None:
            assert undo
            undo()
            getattr(type(part), hook)(part, variables)

        try:
            if factor is not None:
                self.optimizer.loss_scale_factor = None
            for part in averaging:
                vars(part)[hook] = functools.partial(undo_and_average, part)
            yield
        finally:
            if factor is not None:
                self.optimizer.loss_scale_factor = factor
            for part in averaging:
                vars(part).pop(hook, None)
        if undo and averaging != [self.optimizer]:
            undo()


def family_of(optimizer: Any) -> type[Family] | None:
    return Keras3 if isinstance(optimizer, keras.optimizers.Optimizer) else None
