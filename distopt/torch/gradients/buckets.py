"""Cuts an optimizer's gradients into buckets, in an order that all ranks agree on."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distopt.collectives.arguments import Max
from distopt.torch.gradients.allreduce import gradient_dtype
from distopt.torch.gradients.rule import Rule

# The first bucket has to fill and the last to travel while nothing else happens, so a model gets
# many, unless they would be so small that latency counts.
_USUAL_COUNT, _FEWEST_BYTES, _MOST_BYTES = 16, 512 << 10, 25 << 20
_LATEST = 1 << 30
_UNSET = -1


@dataclass(frozen=True)
class Grouping:
    """What the user says of the buckets."""

    count: int = 0
    lists: list[list[Tensor]] | None = None


class Bucket:
    """Room for a copy of some gradients of one dtype and device."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        sizes = [param.numel() for param in params]
        dtype, device = gradient_dtype(params[0]), params[0].device
        with torch.inference_mode(False):
            self.memory = torch.empty(sum(sizes), dtype=dtype, device=device)
            parts = zip(self.memory.split(sizes), params, strict=True)
            self.places = [part.view(param.shape) for part, param in parts]


def agree_on_buckets(
    rule: Rule,
    params: list[Tensor],
    lateness: Mapping[int, float],
    unfit: Collection[int],
    grouping: Grouping,
    threshold: int | None,
) -> list[list[Tensor]]:
    """The parameters of each bucket, from the first to be full. All ranks call this.

    `lateness` says by `id` when a gradient has arrived on this rank, from 0 to 1. One that arrives
    on no rank, or is `unfit` on any, gets no place.
    """
    listed = {id(p): number for number, each in enumerate(grouping.lists or ()) for p in each}
    devices: dict[torch.device, int] = {}  # ranks number their GPUs differently
    table = [(grouping.count, _UNSET if threshold is None else threshold, 0, 0)]
    for param in params:
        device = devices.setdefault(param.device, len(devices))
        kind = zlib.crc32(f"{gradient_dtype(param)} {param.device.type} {device}".encode())
        moment = int(lateness[id(param)] * _LATEST) if id(param) in lateness else _UNSET
        lowest = 1 if id(param) in unfit else -kind
        table.append((moment, kind, lowest, listed.get(id(param), _UNSET)))
    (count, limit, _, _), *rows = rule.ranks.reduce(
        np.array(table, np.int64), Max, "buckets"
    ).tolist()

    placed = sorted(
        (moment, position, kind, number)
        for position, (moment, kind, lowest, number) in enumerate(rows)
        if moment != _UNSET and kind == -lowest
    )
    if limit == _UNSET:
        total = sum(params[position].nbytes for _, position, _, _ in placed)
        limit = min(max(total // _USUAL_COUNT, _FEWEST_BYTES), _MOST_BYTES)
    buckets: dict[Hashable, list[Tensor]] = {}
    closed: defaultdict[int, int] = defaultdict(int)
    filled: defaultdict[int, int] = defaultdict(int)
    for index, (_, position, kind, number) in enumerate(placed):
        if number != _UNSET:
            key = kind, "listed", number
        elif count:
            key = kind, "counted", index * count // len(placed)
        else:
            key = kind, "filled", closed[kind]
            filled[kind] += params[position].nbytes
            if filled[kind] >= limit:
                closed[kind], filled[kind] = closed[kind] + 1, 0
        buckets[key] = buckets.pop(key, [])  # a bucket is as late as its last gradient
        buckets[key].append(params[position])
    return list(buckets.values())
