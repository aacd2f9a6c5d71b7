"""The variables that an optimizer trains, and their gradients on the way to it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from distopt.base.identity import distinct
from distopt.keras.frameworks.base import Framework, Tensor, Truth, Variable
from distopt.traced.arguments import Local
from distopt.traced.keras_variables import is_named, keep_local, weights_so_far
from distopt.traced.naming import label_of


@dataclass
class Gradient:
    variable: Variable
    position: int  # among the optimizer's variables
    is_local: bool
    values: Tensor = None
    rows: Tensor = None  # where a sparse gradient's values belong
    exists: Truth = False  # where it does not, `values` is None or zero


def multiply(framework: Framework, gradients: Sequence[Gradient], factor: Any) -> None:
    _replace(gradients, lambda values: framework.times(values, factor))


def weigh(framework: Framework, gradients: Sequence[Gradient], weight: Tensor) -> None:
    _replace(gradients, lambda values: framework.weigh(values, weight))


def _replace(
    gradients: Sequence[Gradient], compute: Callable[[list[Tensor]], list[Tensor]]
) -> None:
    chosen = [gradient for gradient in gradients if gradient.values is not None]
    for gradient, result in zip(chosen, compute([each.values for each in chosen]), strict=True):
        gradient.values = result


def are_finite(framework: Framework, gradients: Sequence[Gradient]) -> Truth:
    answers = [framework.is_finite(g.values) for g in gradients if g.values is not None]
    if not answers:
        return True
    return ~framework.any(~framework.stack(answers))


class Variables:
    """In the order in which the optimizer met them, which is the same on every rank."""

    def __init__(self, framework: Framework, local: Local) -> None:
        self.all: list[Variable] = []
        self.dtypes: list[str] = []  # Keras takes microseconds to name each
        self.local_layers, self.local_names = list(local.layers), list(local.names)
        self.names_to_check = [] if local.is_copied else self.local_names
        self._framework = framework
        self._positions: dict[Hashable, int] = {}
        self._local: dict[Hashable, Variable] = {}
        for layer in local.layers:
            keep_local(layer)
        for variable in local.variables:
            self.make_local(variable)

    def new_among(self, variables: Sequence[Variable]) -> list[Variable]:
        by_key = {self._framework.key(variable): variable for variable in variables}
        return [variable for key, variable in by_key.items() if key not in self._positions]

    def extend(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            self._positions[self._framework.key(variable)] = len(self.all)
            self.all.append(variable)
            self.dtypes.append(self._framework.dtype(variable))

    def make_local(self, variable: Variable) -> None:
        self._local[self._framework.key(variable)] = variable
        if hasattr(variable, "assign"):
            keep_local(self._framework.inner(variable))

    def notice_local_layers(self) -> None:
        """Layers may get their weights long after they are named."""
        for layer in self.local_layers:
            for weight in weights_so_far(layer):
                self.make_local(weight)

    def is_local(self, variable: Variable) -> bool:
        if self.local_names and is_named(label_of(variable), self.local_names):
            return True
        return bool(self._local) and self._framework.key(variable) in self._local

    def known_as_local(self) -> list[Variable]:
        """Also before the first pass, when an optimizer that was loaded has slots for them."""
        self.notice_local_layers()
        declared = (each for each in self._local.values() if hasattr(each, "assign"))
        return distinct([*filter(self.is_local, self.all), *declared])

    def declared_local(self) -> Local:
        return Local(self.local_layers, self.known_as_local(), self.local_names, is_copied=True)

    def blank_gradients(self) -> list[Gradient]:
        return [Gradient(v, position, self.is_local(v)) for position, v in enumerate(self.all)]

    def positions_of(self, variables: Sequence[Variable]) -> list[int]:
        positions = [self._positions[self._framework.key(variable)] for variable in variables]
        if len(set(positions)) < len(positions):
            twice = next(p for i, p in enumerate(positions) if p in positions[:i])
            raise ValueError(
                f"The variable {label_of(self.all[twice])!r} is listed twice. Add its gradients, "
                "and list it once."
            )
        return positions


def fill_missing(framework: Framework, gradients: Sequence[Gradient]) -> None:
    for gradient in gradients:
        if gradient.values is None:
            gradient.values = framework.zeros_like(gradient.variable)
