"""Cuts a list of tensors into buckets, each of which travels as one."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from distopt.collectives.arguments import Max
from distopt.training.active import ActiveRanks

# The first bucket has to fill and the last to travel while nothing else happens, so a model gets
# many, unless they would be so small that latency counts.
_USUAL_COUNT, _FEWEST_BYTES, _MOST_BYTES = 16, 512 << 10, 25 << 20
_LATEST = 1 << 30
_UNSET = -1
_NEVER_FILLS = -math.inf  # a size


def fill(tensors: Iterable[tuple[Hashable, float]], limit: float) -> list[list[int]]:
    """Takes each tensor's kind and size, and returns the positions in each bucket.

    A bucket holds one kind, and is full once it has reached `limit`.
    """
    buckets: list[list[int]] = []
    unfilled: dict[Hashable, tuple[list[int], float]] = {}
    for position, (kind, size) in enumerate(tensors):
        bucket, total = unfilled.pop(kind, None) or ([], 0)
        if not bucket:
            buckets.append(bucket)
        bucket.append(position)
        if total + size < limit:
            unfilled[kind] = bucket, total + size
    return buckets


def bucket_bytes_for(model_bytes: int) -> int:
    return min(max(model_bytes // _USUAL_COUNT, _FEWEST_BYTES), _MOST_BYTES)


class Candidate(NamedTuple):
    """What one rank knows of a gradient that might be sent during backward."""

    kind: int | None  # such as a hash of its dtype and device; None keeps it out of the buckets
    nbytes: int
    lateness: float | None  # when in a pass it has arrived, from 0 to 1, if it has
    group: int | None  # the number of the user's list that has it


def agree_on_buckets(
    ranks: ActiveRanks, candidates: Sequence[Candidate], count: int, threshold: int | None
) -> list[list[int]]:
    """The positions in each bucket, from the first to be full. All ranks call this.

    A gradient gets a place if it has arrived on some rank, and is of one kind on all. Those in none
    of the user's groups make `count` buckets, or if that is 0, buckets of `threshold` bytes.
    """
    table = [(count, _or_unset(threshold), 0, 0)]
    for kind, _, lateness, group in candidates:
        moment = _UNSET if lateness is None else int(lateness * _LATEST)
        table.append((moment, _or_unset(kind), -_or_unset(kind), _or_unset(group)))
    (count, limit, _, _), *rows = ranks.reduce(np.array(table, np.int64), Max, "buckets").tolist()

    placed = sorted(
        (moment, position, kind, group)
        for position, (moment, kind, negated, group) in enumerate(rows)
        if moment != _UNSET and kind == -negated != _UNSET
    )
    positions = [position for _, position, _, _ in placed]
    if limit == _UNSET:
        limit = bucket_bytes_for(sum(candidates[position].nbytes for position in positions))
    tensors: list[tuple[Hashable, float]] = []
    for index, (_, position, kind, group) in enumerate(placed):
        if group != _UNSET:
            tensors.append(((kind, "group", group), _NEVER_FILLS))
        elif count:
            tensors.append(((kind, "part", index * count // len(placed)), _NEVER_FILLS))
        else:
            tensors.append((kind, candidates[position].nbytes))
    buckets = sorted(fill(tensors, limit), key=max)  # each is as late as its last gradient
    return [[positions[index] for index in bucket] for bucket in buckets]


def _or_unset(number: int | None) -> int:
    return _UNSET if number is None else number
