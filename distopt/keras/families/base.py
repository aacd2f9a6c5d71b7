"""What differs between the families of optimizers, and the methods that all of them gain."""

from __future__ import annotations

import contextlib
import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from distopt.keras.families.saved import Saved, checkpoint_attributes
from distopt.keras.frameworks.base import Framework, Tensor, Variable
from distopt.traced.arguments import check_attached
from distopt.traced.graph_calls import label_of

if TYPE_CHECKING:
    from distopt.keras.update.pipeline import Pipeline
    from distopt.keras.update.scaling import Scaler


class Family(ABC):
    """One optimizer, as distopt needs to see it. It is never a `LossScaleOptimizer`."""

    library: ClassVar[str]  # the name of the package
    mixin: ClassVar[type]
    scaling_mixin: ClassVar[type]  # for a LossScaleOptimizer around it
    scaling_class: ClassVar[type]
    saved_class: ClassVar[type[Saved]]
    hooks: ClassVar[tuple[str, ...]]  # the attributes that distopt relies on
    framework: Framework
    has_loaded_state = True  # unless Keras has skipped it in the last file

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.plain_class: Any = type(optimizer)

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
    if isinstance(value, dict | list | tuple):
        return [
            v
            for part in (value.values() if isinstance(value, dict) else value)
            for v in _held(part)
        ]
    return [value] if hasattr(value, "assign") else []


class Reading:
    """A read-only property that gives way to an attribute which a user's optimizer sets."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        return self if optimizer is None else self._read(optimizer)


class Distributed:
    """The base of every distributed optimizer, before its own class."""

    _distopt: Pipeline
    _distopt_plain_class: ClassVar[Any]

    def flush(self) -> None:
        """Updates the weights from the passes of a window that is not yet full.

        Every rank must call it. With no passes on any rank, it changes nothing.
        """
        self._distopt.framework.untraced(lambda: self._distopt.flush())()

    def register_local_var(self, var: Variable) -> None:
        """Keeps a variable out of the exchange and the broadcast: each rank trains its own."""
        if not (hasattr(var, "assign") and hasattr(var, "trainable")):
            raise TypeError(f"var must be a variable, not {type(var).__name__}.")
        self._distopt.register_local(var)

    def attach(self, *things: Any) -> None:
        """Keeps more models, layers or variables equal on all ranks, as `attach=` does."""
        self._distopt.attach(check_attached(things))

    def broadcast_replica(self, root_rank: int | None = None) -> None:
        """Gives all ranks the weights, optimizer state and settings of one, by default the first.

        All ranks call it, as after a `MismatchError`. It leaves alone what is local.
        """
        ranks = self._distopt.ranks
        if ranks.size() > 1:
            self._distopt.replica.broadcast(ranks.first() if root_rank is None else root_rank)

    @Reading
    def stepped(self) -> bool:
        """Whether the last pass, or `flush()`, updated the weights."""
        stepped: bool = self._distopt_show(self._distopt.stepped, bool)
        return stepped

    @Reading
    def grad_norm(self) -> float | None:
        """The norm that `clip=` measured in the last update, before it clipped."""
        norm = self._distopt_show(self._distopt.grad_norm, float)
        return None if isinstance(norm, float) and math.isnan(norm) else norm

    @Reading
    def loss_scale(self) -> float:
        """The factor by which the next loss is multiplied."""
        scaler = self._distopt.scaler
        scale: float = self._distopt_show(scaler.scale, float) if scaler else 1.0
        return scale

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle stays distributed. Making one never communicates."""
        from distopt.keras.wrapping import distribute

        return distribute, (self._distopt_plain_twin(), self._distopt.settings)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        distribute, (twin, settings) = self.__reduce_ex__(None)
        return distribute(copy.deepcopy(twin, memo), settings)

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        own = self._distopt_plain_class._gather_saveables_for_checkpoint(self)
        is_inner = self is self._distopt.family.optimizer
        return {**own, **(checkpoint_attributes(self._distopt.resuming) if is_inner else {})}

    @property
    def _distopt_saved(self) -> Saved | None:
        """Files name it after this property."""
        pipeline = self._distopt
        if self is not pipeline.family.optimizer or not pipeline.resuming.has_state():
            return None
        return pipeline.family.saved_class(pipeline.resuming, pipeline.family.has_loaded_state)

    def _distopt_plain_twin(self) -> Any:
        """The plain optimizer, with the very same state."""
        twin: Any = object.__new__(self._distopt_plain_class)
        vars(twin).update({k: v for k, v in vars(self).items() if not k.startswith("_distopt")})
        for name in ("inner_optimizer", "_optimizer"):
            if isinstance(vars(twin).get(name), Distributed):
                vars(twin)[name] = vars(twin)[name]._distopt_plain_twin()
        return twin

    def _distopt_show(self, cell: Variable, kind: type) -> Any:
        """A Python value, except while a graph is traced."""
        framework = self._distopt.framework
        value = framework.read(cell)
        return value if framework.is_traced(value) else kind(value)
