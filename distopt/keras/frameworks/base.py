"""The tensor operations of an update."""

import contextlib
import enum
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from distopt.base.errors import DistoptError
from distopt.collectives.arguments import ReduceOp
from distopt.training.active import Table
from distopt.world.process_sets import ProcessSet

Tensor = Any
Variable = Any  # a model's or an optimizer's, or a cell
Truth = Any  # a bool, or a scalar tensor, which has no value yet while a graph is traced
Action = Callable[[], object]
Function = TypeVar("Function", bound=Callable[..., Any])


class Moment(enum.Enum):
    """When Python code that runs now takes effect, seen from the step that calls it."""

    BEFORE_FORWARD = enum.auto()  # the whole step is being traced
    AFTER_BACKWARD = enum.auto()  # the step runs eagerly
    UNKNOWN = enum.auto()  # only what is put into the graph can be relied on


class Framework(ABC):
    collectives: Any  # a module of distopt.keras.collectives
    # Whether a compiled step can change only what `optimizer.variables` lists.
    is_functional = False
    has_sparse_gradients = False
    builds_in_first_step = False  # whether fit() leaves a model without weights until then
    can_overlap = False  # whether a graph goes on with its backward pass during a collective

    # These are called alike everywhere.
    abs: Callable[[Tensor], Tensor]
    any: Callable[[Tensor], Tensor]
    stack: Callable[[Sequence[Tensor]], Tensor]
    where: Callable[[Tensor, Any, Any], Tensor]

    @abstractmethod
    def cell(self, name: str, shape: Sequence[int], dtype: str, fill: float = 0) -> Variable:
        """A variable that neither Keras nor a checkpoint tracks.

        Under JAX it is part of `get_state_tree()`, so an optimizer must not use a name twice.
        """

    @abstractmethod
    def read(self, variable: Variable) -> Tensor:
        """The present value, which later updates leave alone."""

    @abstractmethod
    def tensor(self, value: Any, dtype: str) -> Tensor:
        """Converts numbers and arrays, and casts tensors."""

    @abstractmethod
    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor: ...

    def zeros_like(self, variable: Variable) -> Tensor:
        return self.zeros(variable.shape, self.dtype(variable))

    @abstractmethod
    def sum(self, values: Tensor, axes: Sequence[int] | None = None) -> Tensor: ...

    @abstractmethod
    def max(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def maximum(self, values: Tensor, least: Any) -> Tensor: ...

    @abstractmethod
    def clamp(self, values: Tensor, limit: float) -> Tensor: ...

    @abstractmethod
    def is_finite(self, values: Tensor) -> Tensor:
        """One bool for all of `values`."""

    def rows_of(self, values: Tensor) -> Any:
        """The length of the first axis."""
        return values.shape[0] if values.shape else 1

    @abstractmethod
    def is_traced(self, value: Any) -> bool: ...

    @abstractmethod
    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """One vector of all their elements, in at least float32."""

    def unpack(self, vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
        ends = itertools.accumulate(math.prod(each.shape) for each in like)
        parts = (vector[start:end] for start, end in itertools.pairwise([0, *ends]))
        return [
            self.tensor(part.reshape(each.shape), self.dtype(each))
            for part, each in zip(parts, like, strict=True)
        ]

    def vector(self, numbers: Sequence[Any]) -> Tensor:
        """In float32, of Python's numbers and bools or of scalar tensors."""
        if all(isinstance(number, int | float) for number in numbers):
            return self.tensor(np.array(numbers, np.float32), "float32")
        return self.stack([self.tensor(number, "float32") for number in numbers])

    def dtype(self, value: Any) -> str:
        return str(getattr(value.dtype, "name", value.dtype)).removeprefix("torch.")

    def size_of(self, values: Tensor) -> Any:
        return math.prod(values.shape)

    def is_compatible(self, shape: Any, other: Any) -> bool:
        return bool(shape == other)

    def truths(self, flags: Tensor) -> Any:
        """A vector of bools, as Python's own if their values are known."""
        if self.is_traced(flags):
            return flags
        return (flags if hasattr(flags, "tolist") else flags.numpy()).tolist()

    def inner(self, variable: Variable) -> Variable:
        """The framework's own variable, where scripts may use that in the place of Keras's."""
        return variable

    def key(self, variable: Variable) -> Hashable:
        return id(self.inner(variable))

    def to_array(self, tensor: Tensor) -> Table:
        """Without a copy, where that can be."""
        return np.asarray(tensor)

    def stored(self, variable: Variable) -> Table:
        """The value that it has outside any graph or stateless scope."""
        return self.to_array(variable._value)

    def is_tracing(self) -> bool:
        return False

    def is_compiling(self) -> bool:
        """Whether XLA will run what is being traced."""
        return self.is_tracing()

    def is_differentiating(self) -> bool:
        """Whether a gradient may be taken of what runs now."""
        return True

    def seldom(self, truth: Truth, action: Action, state: Sequence[Variable]) -> None:
        """`cond` for an action that seldom runs, and costs next to nothing when it does not."""
        if truth:
            action()

    def forget_failure(self) -> None:  # noqa: B027
        """Lets compiled code run again after an error."""

    def peek(self, variable: Variable) -> Tensor:
        """`read` without a copy, for a value that is used before the variable changes."""
        return self.read(variable)

    def add_to(self, variable: Variable, values: Tensor) -> None:
        variable.assign(self.peek(variable) + values)

    def times(self, tensors: Sequence[Tensor], factor: Any) -> list[Tensor]:
        dtypes = [self.dtype(tensor) for tensor in tensors]
        # The reciprocal of a loss scale, for one, is not a normal number in 16 bits.
        factors = {dtype: self.tensor(factor, widened(dtype)) for dtype in set(dtypes)}
        return [
            self.tensor(self.tensor(tensor, widened(dtype)) * factors[dtype], dtype)
            for tensor, dtype in zip(tensors, dtypes, strict=True)
        ]

    def weigh(self, tensors: Sequence[Tensor], weight: Tensor) -> list[Tensor]:
        """`times`, where a weight of 0 also drops a NaN, as a mean over no items is."""
        if not self.is_traced(weight) and weight > 0:
            return self.times(tensors, weight)
        return [self.where(weight > 0, each, 0) for each in self.times(tensors, weight)]

    def split(self, gradient: Any, dtype: str) -> tuple[Tensor, Tensor | None]:
        """A gradient's values in `dtype`, and their rows if it is sparse."""
        return self.tensor(gradient, dtype), None

    def cond(self, truth: Truth, yes: Action, no: Action, state: Callable[[], list[Any]]) -> None:
        """Runs one of two actions, which change no variable outside `state()`."""
        (yes if truth else no)()

    def fail_if(self, truth: Truth, message: str) -> None:
        if truth:
            raise DistoptError(message)

    def moment(self, weights: Sequence[Variable], gradients: Sequence[Tensor]) -> Moment:
        return Moment.AFTER_BACKWARD

    def after(self, gradients: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
        """Holds back what is traced inside until the gradients have arrived."""
        return contextlib.nullcontext()

    def reduce_gradients(
        self, tensors: list[Tensor], variables: Sequence[Variable], *how: Any, **words: Any
    ) -> list[Tensor]:
        """`collectives.allreduce`, where the first tensors are the gradients of `variables`."""
        return list(self.collectives.allreduce(tensors, *how, **words))

    def outside_graph(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def untraced(self, function: Function) -> Function:
        """Keeps tools that rewrite Python (AutoGraph, Dynamo) out of distopt's own code."""
        return function

    def traced(self, function: Function) -> Function:
        """Lets them back in, for the user's code."""
        return function

    def needs_buffer(self, variable: Variable) -> bool:
        """Whether a step runs faster if the optimizer's state holds the variable's gradient."""
        return False

    def holds_value(self, variable: Variable) -> bool:
        return True

    def already_reduced(
        self, gradients: Sequence[Any], variables: Sequence[Any], ranks: ProcessSet, op: ReduceOp
    ) -> list[bool]:
        return [False] * len(gradients)

    def obstacle(self) -> str | None:
        """Why no optimizer can be distributed as things are."""
        return None


def widened(dtype: str) -> str:
    """What sums and norms are kept in."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def both(first: Truth, second: Truth) -> Truth:
    """`and` that stays a Python bool where it can, so that a graph gets no needless branch."""
    if first is True or second is False:
        return second
    return first if second is True or first is False else first & second


def negated(truth: Truth) -> Truth:
    return not truth if isinstance(truth, bool) else ~truth


def nothing() -> None:
    pass
