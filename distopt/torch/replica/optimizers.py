"""An optimizer's hyper-parameters, weights and state, as a part of the replica."""

import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from distopt.torch.gradients.parameters import label_of
from distopt.torch.optimizer_state import broadcast_state_of
from distopt.torch.optimizer_tensors import describe, inner_optimizers, params_of, weights_of
from distopt.torch.state import broadcast_tensors
from distopt.torch.tensors import nbytes_of
from distopt.training.replica import Entry
from distopt.world.process_sets import ProcessSet

# Of a group. The others choose how the same update is computed.
NOT_HYPER_PARAMETERS = frozenset(
    {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
)


class Held:
    """It does not keep the optimizer alive."""

    def __init__(
        self,
        optimizer: Any,
        names: Mapping[int, str],
        local_keys: frozenset[str],
        process_set: ProcessSet,
    ) -> None:
        self._optimizer, self._names = weakref.ref(optimizer), names
        self._process_set = process_set
        self.local_ids: set[int] = set()  # of parameters
        self.local_keys = local_keys  # of groups
        self.shares_settings = self.shares_state = True
        self.partial_ids = frozenset[int]()  # of weights of which a rank keeps only a part current

    def entries(self) -> Iterator[Entry]:
        optimizer: Any = self._optimizer()
        for position, label, weight in self._weights():
            if id(weight) not in self.partial_ids:
                read, nbytes = functools.partial(_itself, weight), nbytes_of(weight)
                yield Entry(("weight", position), f"the weight {label!r}", read, nbytes, True)
        for depth, each in enumerate([optimizer, *inner_optimizers(optimizer)]):
            reference = weakref.ref(each)
            owner = f" of the inner {type(each).__name__}" if depth else ""
            for number in range(len(each.param_groups) * self.shares_settings):
                read = functools.partial(_group, reference, number)
                yield Entry(
                    ("group", depth, number),
                    f"parameter group {number}{owner}",
                    read,
                    None,
                    may_have_notes=True,
                )
            if self.shares_state:
                yield from self._state_entries(reference, depth, owner)

    def sync(self, root_rank: int) -> None:
        self.sync_weights(root_rank, known=set())
        optimizer = self._optimizer()
        broadcast_state_of(optimizer, root_rank, self._process_set, self.local_ids, self.local_keys)

    def sync_weights(self, root_rank: int, known: set[int]) -> None:
        """All but those with `known` ids. Ranks also check here that they have wrapped alike."""
        optimizer: Any = self._optimizer()
        new = [(label, each) for _, label, each in self._weights() if id(each) not in known]
        labels, tensors = [label for label, _ in new], [tensor for _, tensor in new]
        context = describe(optimizer)
        broadcast_tensors(tensors, labels, root_rank, "parameters", self._process_set, context)

    def _weights(self) -> Iterator[tuple[int, str, Tensor]]:
        for position, weight in enumerate(weights_of(self._optimizer())):
            if id(weight) not in self.local_ids:
                yield position, label_of(weight, position, self._names), weight

    def _state_entries(
        self, optimizer: weakref.ref[Any], depth: int, owner: str
    ) -> Iterator[Entry]:
        label = f"the optimizer's state{owner}"
        # Some optimizers keep what is common to all parameters under a name.
        yield Entry(("state", depth), label, functools.partial(_named_state, optimizer), 0)
        for position, param in enumerate(params_of(optimizer())):
            if id(param) not in self.local_ids:
                key, name = ("state", depth, position), label_of(param, position, self._names)
                read = functools.partial(_state, optimizer, param)
                yield Entry(key, f"{label} for {name!r}", read, 2 * nbytes_of(param))


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _group(optimizer: Any, number: int) -> Any:
    groups = optimizer().param_groups
    return groups[number] if number < len(groups) else None


def _state(optimizer: Any, param: Tensor) -> Any:
    """Looking a parameter up leaves an empty entry, which is the same as none."""
    return getattr(optimizer(), "state", {}).get(param) or None


def _named_state(optimizer: Any) -> Any:
    return getattr(optimizer(), "state", None)
