"""Objects with a state, such as schedulers, scalers and averages, as parts of the replica."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distopt.torch.nested_state import broadcast_data
from distopt.training.replica import Entry
from distopt.world.process_sets import ProcessSet, global_process_set


@dataclass(frozen=True)
class Attached:
    key: Hashable
    label: str
    target: Any  # a dict, or what has `state_dict` and `load_state_dict`
    process_set: ProcessSet
    local_keys: frozenset[str]

    def state(self) -> Any:
        return self.target if isinstance(self.target, dict) else self.target.state_dict()

    def entry(self) -> Entry:
        return Entry(self.key, self.label, self.state, _nbytes(self.state()), may_have_notes=True)

    def sync(self, root_rank: int) -> None:
        state = broadcast_data(self.state(), root_rank, self.process_set, self.local_keys)
        if global_process_set.rank() != root_rank and not isinstance(self.target, dict):
            self.target.load_state_dict(state)


def _nbytes(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_nbytes, value.values() if isinstance(value, dict) else value))
    return value.numel() * value.element_size() if isinstance(value, Tensor) else 0
