"""broadcast, allgather and alltoall over a link."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from distopt.torch.distributed import buckets
from distopt.torch.distributed.link import Link
from distopt.torch.distributed.transfer import Transfer
from distopt.torch.memory import as_real

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def broadcast(link: Link, transfer: Transfer) -> None:
    in_place = transfer.outputs is transfer.inputs
    sources = list(map(as_integers, transfer.inputs))
    targets = sources if in_place else list(map(as_integers, transfer.outputs))
    entries = zip([source.dtype for source in sources], sources, targets, strict=True)
    for _, bucket in buckets.fill(entries, link.bucket_bytes):
        with bucket.flat(link.device, keep=not in_place or link.rank != transfer.root) as flat:
            link.broadcast(flat, transfer.root)


def allgather(link: Link, transfer: Transfer) -> None:
    for own, result, rows in zip(transfer.inputs, transfer.outputs, transfer.rows, strict=True):
        if result.numel():
            with _staged(link, own, result) as (sent, whole):
                gather(link, sent, whole, [len(whole) // sum(rows) * count for count in rows])


def alltoall(link: Link, transfer: Transfer) -> None:
    [own], [result], [rows] = transfer.inputs, transfer.outputs, transfer.rows
    # A rank with no rows must still take part. Only empty rows are empty on all.
    if width := math.prod(as_integers(own).shape[1:]):
        from_each, to_each = ([n * width for n in counts] for counts in (rows, transfer.splits))
        with _staged(link, own, result) as (sent, received):
            link.alltoall(received, sent, from_each, to_each)


def gather(link: Link, own: Tensor, whole: Tensor, counts: list[int]) -> None:
    """Rank r fills the next `counts[r]` elements of `whole`."""
    longest = max(counts)
    if longest == min(counts):
        link.allgather(whole, own)
    elif longest * link.size <= 2 * len(whole):
        padded, by_rank = own.new_zeros(longest), own.new_empty(link.size, longest)
        padded[: len(own)] = own
        link.allgather(by_rank, padded)
        torch.cat([row[:count] for row, count in zip(by_rank, counts, strict=True)], out=whole)
    else:
        parts = whole.split(counts)
        parts[link.rank].copy_(own)
        for rank, part in enumerate(parts):
            if len(part):
                link.broadcast(part, rank)


@contextlib.contextmanager
def _staged(link: Link, source: Tensor, result: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Both as flat tensors on the link's device."""
    target = as_integers(result).view(-1)
    near = target if target.device == link.device else torch.empty_like(target, device=link.device)
    yield as_integers(source).to(link.device).contiguous().view(-1), near
    if near is not target:
        target.copy_(near)


def as_integers(tensor: Tensor) -> Tensor:
    """The same bits, in a dtype that all of torch's kernels have."""
    values = as_real(tensor)
    return values.view(_INTEGERS[values.itemsize])
