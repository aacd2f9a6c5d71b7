"""A reduce-scatter over a link, with the core's arithmetic.

The backend would round 16-bit floats at every hop, may drop a NaN in Min and Max, and lacks several
dtypes. So ranks send each other their values, and each combines a piece from all at once. A host's
ranks combine theirs first, so that a piece leaves each host once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from distopt.collectives.arguments import Average, Max, Min, Product, ReduceOp, Sum
from distopt.torch.distributed.link import Link
from distopt.torch.distributed.transfer import Transfer

# Bounds the memory that a rank needs for what it receives.
CHUNK_ELEMENTS = 1 << 24

_COMBINE: dict[ReduceOp, Callable[[Tensor, int], Tensor]] = {
    Average: torch.sum,
    Sum: torch.sum,
    Min: torch.amin,
    Max: torch.amax,
    Product: torch.prod,
}


@dataclass(frozen=True)
class Reduction:
    """The factors are in the order in which they apply. A wire type rounds in between."""

    op: ReduceOp
    sending: float = 1
    before: float = 1
    divisor: float = 1
    after: float = 1
    receiving: float = 1

    @staticmethod
    def of(transfer: Transfer, size: int, wire: torch.dtype | None) -> Reduction:
        op, prescale, postscale = transfer.op, transfer.prescale, transfer.postscale
        count = size if op is Average else 1
        total = transfer.sums[0] if transfer.weighted and op is Average else count
        divisor = total if total > 0 else 1
        if wire is None:
            return Reduction(op, before=prescale, divisor=divisor, after=postscale)
        # The wire holds a plain mean, which a loss scale or a total weight cannot make underflow.
        return Reduction(op, sending=prescale, divisor=count, receiving=postscale * count / divisor)

    def before_combining(self, values: Tensor) -> Tensor:
        return times(values, self.before)

    def after_combining(self, total: Tensor) -> Tensor:
        if math.frexp(self.divisor)[0] == 0.5:
            return times(total, self.after / self.divisor)
        # Given a number, CUDA multiplies by its reciprocal, and a mean of equal values drifts.
        return times(total.div_(total.new_full((), self.divisor)), self.after)

    def halves(self, most_ranks: int) -> tuple[Reduction, Reduction]:
        """Within a host and between hosts, as in csrc/collectives/hosts.cpp.

        A host's sum must not overflow on its way to a mean that fits. A power of two costs no bits.
        """
        shrink, factor = 1, abs(self.before * self.after) / self.divisor
        while self.op in (Sum, Average) and shrink < most_ranks and shrink * factor < 1:
            shrink *= 2
        within = Reduction(self.op, before=math.copysign(1, self.before), divisor=shrink)
        return within, replace(self, before=abs(self.before), divisor=self.divisor / shrink)


def reduce_scatter(link: Link, reduction: Reduction, sent: Tensor, counts: list[int]) -> Tensor:
    """Each rank r gets the next `counts[r]` elements, combined over the ranks."""
    longest, step = max(counts), math.ceil(CHUNK_ELEMENTS / link.size)
    if longest <= step:
        return _by_hosts(link, reduction, sent, counts)
    results, pieces = [], sent.split(counts)
    for start in range(0, longest, step):
        parts = [piece[start : start + step] for piece in pieces]
        results.append(_by_hosts(link, reduction, torch.cat(parts), list(map(len, parts))))
    return torch.cat(results)


def times(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values.mul_(factor)


def _by_hosts(link: Link, reduction: Reduction, sent: Tensor, counts: list[int]) -> Tensor:
    """On each host, the k-th rank combines the pieces that are for the k-th ranks of all hosts."""
    hosts, everyone = link.hosts, range(link.size)
    # A host's product can leave the range of a result that fits.
    if reduction.op is Product or len(hosts) in (1, link.size):
        return _combine(link, reduction, sent, counts, everyone)
    within, between = reduction.halves(max(map(len, hosts)))
    local_ranks = {rank: index for host in hosts for index, rank in enumerate(host)}
    own_host = next(host for host in hosts if link.rank in host)
    combiners = [own_host[local_ranks[rank] % len(own_host)] for rank in everyone]

    to_combiners, pieces = [0] * link.size, sent.split(counts)
    for combiner, count in zip(combiners, counts, strict=True):
        to_combiners[combiner] += count
    by_combiner = torch.cat([pieces[rank] for rank in sorted(everyone, key=combiners.__getitem__)])
    partial = _combine(link, within, by_combiner, to_combiners, set(own_host))

    to_owners = [counts[rank] * (combiners[rank] == link.rank) for rank in everyone]
    senders = {host[local_ranks[link.rank] % len(host)] for host in hosts}
    return _combine(link, between, partial, to_owners, senders)


def _combine(
    link: Link, reduction: Reduction, sent: Tensor, to_each: list[int], senders: Collection[int]
) -> Tensor:
    """This rank is one of the `senders`, which all send it as much."""
    by_rank = sent.new_empty(len(senders), own := to_each[link.rank])
    link.alltoall(by_rank, sent, [own * (rank in senders) for rank in range(link.size)], to_each)
    if by_rank.is_floating_point() and by_rank.itemsize == 2:
        by_rank = by_rank.float()
    total = _COMBINE[reduction.op](reduction.before_combining(by_rank), 0)
    return reduction.after_combining(total).to(sent.dtype)
