"""The objects of a state that are restored in place, such as a model or a scheduler."""

from collections.abc import Callable, Mapping
from typing import Any

from distopt.elastic.snapshots import Snapshot
from distopt.training.batches.plan import BatchPlan
from distopt.training.batches.sampler import BatchSampler


class Part:
    """Anything with `state_dict()` and `load_state_dict()`. Adapters derive their own."""

    copies_what_it_loads = False

    def __init__(self, target: Any) -> None:
        self.target = target

    def read(self) -> Any:
        """A tree of values. Its arrays need not be copies."""
        return self.target.state_dict()

    def restore(self, snapshot: Snapshot, branch: Any) -> None:
        self.write(snapshot.filled(branch, self.copies_what_it_loads))

    def write(self, tree: Any) -> None:
        self.target.load_state_dict(tree)

    def outline(self) -> dict[str, str]:
        """What tells it from its counterpart in another script, by a path within it."""
        return {"": type(self.target).__name__}

    def restart(self, plan: BatchPlan | None) -> None:
        """Drops what it knew of the last generation, and the update that was under way."""

    def settle(self) -> None:
        pass

    def merge(self) -> None:
        """Makes equal what a lossy method lets differ between ranks. All ranks call this."""

    def check(self, is_exact: bool) -> None:
        """Raises unless now is a time to commit. With a `BatchSampler`, a state `is_exact`."""

    def progress(self) -> object:
        """For an optimizer, something that every update changes."""
        return None

    def leaves(self) -> list["Part"]:
        return [self]


class SamplerPart(Part):
    target: BatchSampler

    def outline(self) -> dict[str, str]:
        state = self.target.state_dict()
        fixed = ["length"] if self.target._dataset is None else []  # a dataset may grow
        return {f"/{name}": str(state[name]) for name in (*fixed, "shuffle", "seed")}


class Parts(Part):
    """A list or a dict of them."""

    def __init__(self, parts: Mapping[Any, Part]) -> None:
        self._parts = parts

    def read(self) -> Any:
        return {key: part.read() for key, part in self._parts.items()}

    def restore(self, snapshot: Snapshot, branch: Any) -> None:
        for key, part in self._parts.items():
            part.restore(snapshot, branch[key])

    def outline(self) -> dict[str, str]:
        outlines = ((key, part.outline()) for key, part in self._parts.items())
        return {f"/{key}{path}": text for key, each in outlines for path, text in each.items()}

    def leaves(self) -> list[Part]:
        return [leaf for part in self._parts.values() for leaf in part.leaves()]


def plain_part_of(value: Any) -> Part | None:
    if isinstance(value, BatchSampler):
        return SamplerPart(value)
    has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return Part(value) if has_state else None


def part_of(value: Any, find: Callable[[Any], Part | None]) -> Part | None:
    """None for a value that is simply copied."""
    if (part := find(value)) or not (isinstance(value, dict | list | tuple) and value):
        return part
    parts = {}
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if (part := part_of(each, find)) is None:
            return None
        parts[key] = part
    return Parts(parts)
