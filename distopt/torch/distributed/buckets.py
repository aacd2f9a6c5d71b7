"""Sends many small tensors as one."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

Key = TypeVar("Key", bound=Hashable)


@dataclass
class Bucket:
    """Tensors of one dtype, each with the place for its result, which may be itself."""

    sources: list[Tensor] = field(default_factory=list)
    targets: list[Tensor] = field(default_factory=list)
    nbytes: int = 0

    @contextlib.contextmanager
    def flat(self, device: torch.device, keep: bool = True) -> Iterator[Tensor]:
        """The sources in a row, to be changed in place. If `keep`, that becomes the targets."""
        source, target = self.sources[0], self.targets[0]
        if len(self.sources) == 1 and target.is_contiguous() and target.device == device:
            yield (target if source is target else target.copy_(source)).view(-1)
            return
        flat = _flatten_dense_tensors(
            [t if t.device == device else t.to(device) for t in self.sources]
        )
        if flat.data_ptr() == source.data_ptr():  # one tensor alone is not copied
            flat = flat.clone()
        yield flat
        if keep:
            torch._foreach_copy_(self.targets, _unflatten_dense_tensors(flat, self.targets))


def fill(entries: Iterable[tuple[Key, Tensor, Tensor]], limit: int) -> list[tuple[Key, Bucket]]:
    """Puts (key, source, target) into buckets of one key, alike on all ranks.

    A bucket holds at most `limit` bytes, or one tensor. Empty tensors are left out.
    """
    buckets: list[tuple[Key, Bucket]] = []
    unfilled: dict[Key, Bucket] = {}
    for key, source, target in entries:
        if not (nbytes := source.nbytes):
            continue
        bucket = unfilled.get(key)
        if bucket is None or bucket.nbytes + nbytes > limit:
            buckets.append((key, bucket := Bucket()))
            if nbytes < limit:
                unfilled[key] = bucket
        bucket.sources.append(source)
        bucket.targets.append(target)
        bucket.nbytes += nbytes
    return buckets
