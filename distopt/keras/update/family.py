"""What differs between the families of optimizers: Keras 3's, and tf_keras's new and legacy."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from distopt.keras.frameworks.base import Framework, Tensor, Variable
from distopt.keras.objects import leaves
from distopt.keras.update.scaling import Scaler
from distopt.traced.naming import label_of


class Family(ABC):
    """One optimizer, as distopt needs to see it. It is never a `LossScaleOptimizer`."""

    library: ClassVar[str]  # the name of the package
    mixin: ClassVar[type]
    scaling_mixin: ClassVar[type]  # for a LossScaleOptimizer around it
    scaling_class: ClassVar[type]
    hooks: ClassVar[tuple[str, ...]]  # the attributes that distopt relies on
    framework: Framework
    has_loaded_state = True  # unless Keras has skipped it in the last file

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.plain_class: Any = type(optimizer)

    def check(self, variables: Sequence[Variable]) -> None:  # noqa: B027  (most take any)
        """Refuses those that cannot be trained by several ranks."""

    @abstractmethod
    def prepare(self, variables: Sequence[Variable]) -> None:
        """Creates the optimizer's state for these variables, or refuses them."""

    @abstractmethod
    def update(self, gradients: list[Any], variables: list[Variable]) -> None: ...

    @abstractmethod
    def state(self) -> list[Variable]:
        """All that the plain optimizer holds."""

    @abstractmethod
    def slots_of(self, variable: Variable) -> list[Variable]:
        """The part of the state that belongs to one variable."""

    def idle_slots_of(self, variable: Variable) -> list[Variable]:
        """The slots that the optimizer leaves alone when the variable has no gradient."""
        return self.slots_of(variable)

    @abstractmethod
    def is_built(self) -> bool: ...

    def known_variables(self) -> list[Variable]:
        """Those that it was built for, where it keeps a list."""
        return []

    def parts(self) -> list[Any]:
        """The optimizer, and those that it hands variables to."""
        return [self.optimizer]

    def counters(self) -> list[Variable]:
        return [self.optimizer.iterations]

    def count(self, steps: Any) -> None:
        for counter in self.counters():
            dtype = self.framework.dtype(counter)
            counter.assign(self.framework.peek(counter) + self.framework.tensor(steps, dtype))

    def rates(self) -> list[Variable]:
        """The learning rates that a callback can set."""
        rates = [getattr(part, "_learning_rate", None) for part in self.parts()]
        return [rate for rate in rates if hasattr(rate, "assign")]

    def is_stateless(self) -> bool:
        """Whether variables stand for the values that a stateless call was given."""
        return False

    def reaches(self, variable: Variable) -> bool:
        """Whether the present call can read and change it."""
        return True

    def own_window(self) -> int | None:
        return None

    def clips_globally(self) -> bool:
        return any(part.global_clipnorm for part in self.parts())

    def scale_to_undo(self, scaler: Scaler | None) -> Tensor:
        """What gradients are still multiplied by when they reach the optimizer, if anything."""
        return None

    @contextlib.contextmanager
    def updating(self, undo: Callable[[], None] | None) -> Iterator[None]:
        """Surrounds the plain update. `undo` restores the variables that had no gradient."""
        yield
        if undo:
            undo()


def not_built_for(variable: Variable) -> ValueError:
    return ValueError(
        f"The optimizer was not built for the variable {label_of(variable)!r}. Build it with all "
        "variables first, or create a new one for the new set."
    )


def listed_slots(
    optimizer: Any, variable: Variable, index: int, count: int, others: Sequence[str]
) -> list[Variable]:
    """Optimizers keep slots in lists with an entry for each of their `count` variables.

    A user's own may keep them in dicts, by whatever tells a variable from the others.
    """
    keys = {index, id(variable), optimizer._var_key(variable), variable.name, label_of(variable)}

    def is_key(key: Any) -> bool:
        # TensorFlow's references refuse to be compared with anything else.
        return (id(key.deref()) if hasattr(key, "deref") else key) in keys

    def within(value: Any) -> list[Variable]:
        if isinstance(value, dict):
            entries = [(key, entry) for key, entry in value.items() if not is_other(key)]
            return [s for key, entry in entries for s in (_held if is_key(key) else within)(entry)]
        is_by_variable = isinstance(value, list | tuple) and len(value) == count
        return _held(value[index]) if is_by_variable else []

    def is_other(name: Any) -> bool:
        return isinstance(name, str) and (name in others or name.startswith("_self_"))

    attributes = [value for name, value in vars(optimizer).items() if not is_other(name)]
    return [slot for value in attributes for slot in within(value) if slot is not variable]


def _held(value: Any) -> list[Variable]:
    return [leaf for leaf in leaves(value) if hasattr(leaf, "assign")]
