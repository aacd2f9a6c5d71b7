"""The two halves of a sharded step over a link, for a transfer whose tensors have owners."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from distopt.torch.distributed import moves
from distopt.torch.distributed.link import Link
from distopt.torch.distributed.scatter import Reduction, reduce_scatter
from distopt.torch.distributed.transfer import Transfer
from distopt.torch.memory import as_real, flatten, unflatten
from distopt.training.buckets import fill


def reduce_to_owners(link: Link, transfer: Transfer, chosen: Sequence[int]) -> None:
    """The other ranks' tensors stay as they are."""
    reduction = Reduction.of(transfer, link.size, None)
    for by_owner, counts in _buckets(link, transfer, chosen, as_real):
        flat = flatten(list(itertools.chain(*by_owner)), link.device)
        unflatten(reduce_scatter(link, reduction, flat, counts), by_owner[link.rank])


def gather_from_owners(link: Link, transfer: Transfer, chosen: Sequence[int]) -> None:
    for by_owner, counts in _buckets(link, transfer, chosen, moves.as_integers):
        everything, own = list(itertools.chain(*by_owner)), by_owner[link.rank]
        whole = everything[0].new_empty(sum(counts), device=link.device)
        moves.gather(link, flatten(own, link.device) if own else whole[:0], whole, counts)
        unflatten(whole, everything)


def _buckets(
    link: Link, transfer: Transfer, chosen: Sequence[int], view: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Sequence[list[Tensor]], list[int]]]:
    """Each has about as much of every owner's, in one dtype. Gives their elements too."""
    owned: dict[torch.dtype, list[list[Tensor]]] = defaultdict(
        lambda: [[] for _ in range(link.size)]
    )
    # In this order the owners' tensors come in like sizes.
    for i in sorted(chosen, key=lambda i: -transfer.inputs[i].nbytes):
        if (tensor := view(transfer.inputs[i])).numel():
            owned[tensor.dtype][transfer.owner_of(i)].append(tensor)
    for by_owner in owned.values():
        shares = (_cut(own, link.bucket_bytes / link.size) for own in by_owner)
        for bucket in itertools.zip_longest(*shares, fillvalue=list[Tensor]()):
            yield bucket, [sum(tensor.numel() for tensor in own) for own in bucket]


def _cut(tensors: list[Tensor], limit: float) -> list[list[Tensor]]:
    filled = fill(((None, tensor.nbytes) for tensor in tensors), limit)
    return [[tensors[position] for position in positions] for positions in filled]
