"""Sends many small tensors as one."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from distopt.torch.memory import flatten, unflatten
from distopt.training import buckets

Key = TypeVar("Key", bound=Hashable)


@dataclass
class Bucket:
    """Tensors of one dtype, each with the place for its result, which may be itself."""

    sources: list[Tensor]
    targets: list[Tensor]

    @contextlib.contextmanager
    def flat(self, device: torch.device, keep: bool = True) -> Iterator[Tensor]:
        """The sources in a row, to be changed in place. If `keep`, that becomes the targets."""
        source, target = self.sources[0], self.targets[0]
        if len(self.sources) == 1 and target.is_contiguous() and target.device == device:
            yield (target if source is target else target.copy_(source)).view(-1)
            return
        flat = flatten(self.sources, device)
        if flat.data_ptr() == source.data_ptr():  # one tensor alone is not copied
            flat = flat.clone()
        yield flat
        if keep:
            unflatten(flat, self.targets)


def fill(entries: Iterable[tuple[Key, Tensor, Tensor]], limit: int) -> list[tuple[Key, Bucket]]:
    """Puts (key, source, target) into buckets of one key, alike on all ranks.

    A tensor of `limit` bytes or more travels alone, and so is not copied. Empty ones are left out.
    """
    sent = [(key, source, target) for key, source, target in entries if source.nbytes]
    sizes = [((key, source.nbytes >= limit), source.nbytes) for key, source, _ in sent]
    filled = []
    for positions in buckets.fill(sizes, limit):
        keys, sources, targets = zip(*(sent[position] for position in positions), strict=True)
        filled.append((keys[0], Bucket(list(sources), list(targets))))
    return filled
