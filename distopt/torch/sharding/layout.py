"""What the sharded step needs of a way to divide the state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from distopt import _core
from distopt.torch.gradients.snapshot import Gradients
from distopt.torch.optimizer_tensors import params_of
from distopt.torch.replica.passes import first_bytes_of
from distopt.torch.sharding.kernels import copies_and_averages
from distopt.world.process_sets import ProcessSet, group_of

State = dict[Tensor, dict[str, Any]]
Step = Callable[[], Any]


class Layout(ABC):
    """A new one finds the optimizer's state whole, and keeps this rank's share of it."""

    def __init__(self, optimizer: Any, process_set: ProcessSet) -> None:
        self.process_set = process_set
        place = group_of(process_set).place
        self.rank, self.size = place.rank, place.size
        self.params = params_of(optimizer)
        self.extras = copies_and_averages(optimizer)
        if len(set(map(id, self.params))) < len(self.params):
            raise ValueError(
                "The optimizer lists a parameter twice. With shard=True, list it once."
            )

    def fits(self, optimizer: Any) -> bool:
        """Whether it still suits the optimizer, which the script may have changed."""
        params = params_of(optimizer)
        if len(params) != len(self.params) or not all(map(is_, params, self.params)):
            return False
        # A model's weight that shared its master's memory may have been given its own.
        return all(map(is_, chain(*copies_and_averages(optimizer)), chain(*self.extras)))

    def first_bytes(self) -> int:
        """A fingerprint of the start of each parameter."""
        return first_bytes_of(self.params)

    @abstractmethod
    def own_part(self, position: int, gradient: Tensor) -> Tensor | None:
        """A view of what this rank answers for."""

    @abstractmethod
    def reduce_only(self, request: _core.Request, gradients: Gradients) -> None:
        """Makes an allreduce of `gradients` deliver each part to its rank alone."""

    @abstractmethod
    def scatter(self, request: _core.Request, params: list[Tensor]) -> str:
        """The same for a bucket: see `Scatter`."""

    @abstractmethod
    def whole_state(self, optimizer: Any) -> State:
        """All ranks call this. The optimizer's own state stays as it is."""

    @abstractmethod
    def gather_averages(self) -> None: ...
