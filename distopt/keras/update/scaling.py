"""A loss scale's state, wherever it is kept, and the tensor operations that move it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distopt.keras.frameworks.base import Framework, Tensor, Truth, Variable
from distopt.training.loss_scale import DynamicScale, ScalePolicy, check_scale


@dataclass
class Scaler:
    framework: Framework
    policy: ScalePolicy
    scale: Variable
    streak: Variable
    mirrors: Sequence[Variable] = ()  # a LossScaleOptimizer's scale, where it only shows this one
    counts_skips: bool = False  # in `iterations`, as tf_keras's LossScaleOptimizer does

    @staticmethod
    def create(framework: Framework, policy: ScalePolicy) -> "Scaler":
        scale = framework.cell("loss_scale", (), "float32", policy.initial)
        return Scaler(framework, policy, scale, framework.cell("loss_scale_streak", (), "int32"))

    def value(self) -> Tensor:
        return self.framework.read(self.scale)

    def advance(self, finite: Truth) -> None:
        framework = self.framework
        finite = framework.tensor(finite, "bool")
        scale, streak = self.value(), framework.read(self.streak)
        is_hopeless = ~finite & self.policy.is_exhausted(scale, streak)
        framework.fail_if(is_hopeless, self.policy.explain_exhaustion())
        scale, streak = self.policy.advance(scale, streak, finite, framework.where)
        self.scale.assign(scale)
        self.streak.assign(streak)
        self.update_mirrors()

    def numbers(self) -> list[float]:
        """The arguments of `set`. Not for a graph."""
        return [float(self.value()), int(self.framework.read(self.streak))]

    def set(self, scale: float, streak: int) -> None:
        self.scale.assign(check_scale("The saved loss scale", scale))
        self.streak.assign(int(streak))
        self.update_mirrors()

    def update_mirrors(self) -> None:
        for mirror in self.mirrors:
            mirror.assign(self.value() * 1)  # a copy: JAX cannot donate one array twice


def policy_of(loss_scale_optimizer: Any) -> ScalePolicy:
    """Keras's own never gives up. One that starts low gets ten halvings before this does."""
    initial = float(loss_scale_optimizer.initial_scale)
    minimum = max(min(1.0, initial / 2**10), 2.0**-126)
    return DynamicScale(initial, loss_scale_optimizer.dynamic_growth_steps, minimum)
