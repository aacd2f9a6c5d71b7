"""Divides a loader's batches among the ranks, so that each sample counts once.

In a *round*, each rank gets one batch. accelerate fills an epoch's last round with repeated
samples. Here its batches stay short, and a rank that has none runs a *filler* that does not count.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderShard,
    IterableDatasetShard,
    SeedableRandomSampler,
)
from accelerate.utils import slice_tensors
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

import distopt.torch as dist
from distopt.base.attributes import replaced
from distopt.base.errors import MismatchError


class Share(NamedTuple):
    """The sizes of a round's batches, where a full one has 1."""

    own: float = 1.0
    mean: float = 1.0  # over the ranks
    samples: int = 0  # of all ranks, unless the round is full


FULL = Share()


def share_of(loader: Any) -> Share:
    """That of the batch which a prepared loader has just given."""
    dealer = _dealer_of(loader) if loader is not None and loader.end_of_dataloader else None
    return FULL if dealer is None else dealer.latest


def have_sizes_differed(loader: Any) -> bool:
    dealer = _dealer_of(loader)
    return dealer is not None and dealer.have_sizes_differed


def check_order(loader: Any) -> None:
    """Before a backward pass, which all ranks make. One of them may iterate a loader alone."""
    dealer = None if loader is None else _dealer_of(loader)
    if dealer is not None and dealer.first_round:
        own, dealer.first_round = dealer.first_round, ""
        firsts = dist.allgather_object(own, "an epoch's first samples")
        if others := [rank for rank, each in enumerate(firsts) if each != firsts[0]]:
            raise MismatchError(
                f"The loader's sampler gives another order on rank {others[0]} than on rank 0, so "
                "samples would be repeated and left out. Seed it alike on all ranks."
            )


def _dealer_of(loader: Any) -> "_Dealer | None":
    for holder in (loader.dataset, loader.sampler, loader.batch_sampler):
        # A loader that skips its first batches has one more sampler around the dealer.
        for each in (holder, getattr(holder, "batch_sampler", None)):
            if isinstance(each, _Dealer):
                return each
    return None


def count_samples(batch: Any) -> int:
    """The rows of its first tensor. A batch without one is a list of samples, or counts as one."""
    tensors = (each for each in _leaves(batch) if getattr(each, "shape", ()))
    return len(next(tensors, batch if isinstance(batch, list | tuple) else [batch]))


def _leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | list | tuple):
        for each in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves(each)
    else:
        yield batch


class _Dealer:
    """accelerate's shards of a sampler and of a stream both have these attributes."""

    batch_size: int | None
    drop_last: bool
    num_processes: int
    process_index: int
    split_batches: bool
    even_batches = True
    have_sizes_differed = False  # in any round but an epoch's last
    _usual_size = 0
    first_round = ""  # of this epoch, until the ranks have compared it
    latest = FULL  # the loader reads ahead, so this is of use only once it has ended

    def _rounds(self, batches: Iterable[Any], cut: Callable[[Any, slice], Any]) -> Iterator[Any]:
        if self.split_batches:
            size = self._full_size
            for batch in batches:
                starts = range(0, count_samples(batch), size)
                yield [cut(batch, slice(start, start + size)) for start in starts]
            return
        remaining = iter(batches)
        while some := list(itertools.islice(remaining, self.num_processes)):
            if len(some) == self.num_processes or not self.drop_last:
                yield some

    def _deal(self, rounds: Iterable[list[Any]]) -> Iterator[Any]:
        rank, ranks, is_odd = self.process_index, self.num_processes, False
        for batches in rounds:
            samples = list(map(count_samples, batches))
            self.have_sizes_differed |= is_odd
            self._usual_size = full = self._full_size or self._usual_size or samples[0] or 1
            sizes = [each / full for each in samples]
            is_odd = set(sizes) != {1}
            is_dealt = rank < len(batches)
            share = Share(sizes[rank] if is_dealt else 0.0, sum(sizes) / ranks, sum(samples))
            self.latest = FULL if share.mean == 1 and not is_odd else share
            if is_dealt or self.even_batches:
                yield batches[rank if is_dealt else 0]

    @property
    def _full_size(self) -> int:
        """0 if batches have no fixed size."""
        return (self.batch_size or 0) // (self.num_processes if self.split_batches else 1)


class _Indices(_Dealer, BatchSamplerShard):  # type: ignore[misc]
    def __iter__(self) -> Iterator[Any]:
        rounds = self._rounds(self.batch_sampler, lambda batch, part: batch[part])
        is_agreed = isinstance(self.sampler, SequentialSampler | SeedableRandomSampler)
        return self._deal(rounds if is_agreed or self.num_processes == 1 else self._alike(rounds))

    def _alike(self, rounds: Iterator[list[Any]]) -> Iterator[list[Any]]:
        """accelerate sees only to the order of torch's `RandomSampler`."""
        with contextlib.ExitStack() as undo:
            if getattr(self.sampler, "generator", True) is None:  # so it draws from torch's own
                seed = dist.broadcast_object(int(torch.randint(2**62, ())), 0, "a sampler's seed")
                generator = torch.Generator().manual_seed(seed)
                undo.enter_context(replaced(self.sampler, "generator", generator))
            first = list(itertools.islice(rounds, 1))
        self.first_round = repr(first)
        yield from itertools.chain(first, rounds)

    def set_epoch(self, epoch: int) -> None:
        for each in (self.batch_sampler, self.sampler):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    @property
    def sampler(self) -> Any:
        return getattr(self.batch_sampler, "sampler", None)

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        self.batch_sampler.sampler = sampler


class _Stream(_Dealer, IterableDatasetShard):  # type: ignore[misc]
    """Deals whole batches, which may differ in shape, after the loader's workers have made them."""

    def __init__(self, loader: DataLoader[Any], config: Any) -> None:
        splits = config.split_batches and loader.batch_size is not None
        place = dist.size(), dist.rank()
        super().__init__(loader.dataset, loader.batch_size, loader.drop_last, *place, splits)
        self._loader = loader
        self._is_sent = config.dispatch_batches is not False and dist.size() > 1

    def __iter__(self) -> Iterator[Any]:
        rounds = self._rounds(self._loader, slice_tensors)
        return self._deal(_from_first_rank(rounds) if self._is_sent else rounds)

    def __len__(self) -> int:
        whole, rest = divmod(len(self._loader), 1 if self.split_batches else self.num_processes)
        return whole + bool(rest and not self.drop_last)


def _from_first_rank(rounds: Iterator[list[Any]]) -> Iterator[list[Any]]:
    name = "the next batches of a stream"
    while batches := dist.broadcast_object(None if dist.rank() else next(rounds, None), 0, name):
        yield batches


class Loader(DataLoaderShard):  # type: ignore[misc]
    unused = 0  # the batches that it has given since the last backward pass
    share = FULL  # of the latest, also when the epoch is over
    has_any_sizes = False  # and not only in an epoch's last round
    has_fillers = True
    samples = 0  # of the latest, if it has any sizes

    def __iter__(self) -> Iterator[Any]:
        self.unused = 0
        try:
            for batch in super().__iter__():
                self.unused, self.share = self.unused + 1, share_of(self)
                self.samples = count_samples(batch) if self.has_any_sizes else 0
                if self.end_of_dataloader:
                    self.remainder = self.share.samples
                yield batch
        except GeneratorExit:
            # accelerate would go on taking it for the active one, within the loop over another.
            *outer, last = self.gradient_state.dataloader_references
            if last is self and any(each is not None for each in outer):
                self.gradient_state.dataloader_references = outer
            raise


def divide(
    loader: DataLoader[Any], config: Any, prepare: Callable[[DataLoader[Any]], Any]
) -> Loader:
    """`prepare` is accelerate's own, which sees to devices and to one order on all ranks."""
    if isinstance(loader.batch_sampler, dist.BatchSampler):
        raise ValueError(
            "distopt's BatchSampler has divided this loader among the ranks, and prepare() would "
            "divide it again. Give the loader a batch_size instead, or do not prepare it."
        )
    key = "sampler" if isinstance(loader.sampler, BatchSampler) else "batch_sampler"
    is_stream = isinstance(loader.dataset, IterableDataset) or getattr(loader, key) is None
    with replaced(config, "dispatch_batches", False):
        prepared = prepare(loader)
    if is_stream:
        stream = _Stream(loader, config)
        base = type(prepared.base_dataloader)
        prepared.base_dataloader = base(stream, batch_size=None, collate_fn=_as_it_is)
    else:
        batches = getattr(prepared, key)
        batches = batches.batch_sampler if isinstance(batches, BatchSamplerShard) else batches
        splits = config.split_batches and dist.size() > 1
        indices = _Indices(batches, dist.size(), dist.rank(), splits, config.even_batches)
        if isinstance(sampler := indices.sampler, SeedableRandomSampler):
            # By default it is torch's, which a script may set for each rank.
            sampler.initial_seed = dist.broadcast_object(sampler.initial_seed, 0, "a loader's seed")
        vars(prepared.base_dataloader)[key] = indices  # a DataLoader refuses the assignment
    divided = as_loader(prepared)
    if is_stream:  # the dataset makes the batches, or each worker ends with a short one
        has_short_ones = loader.num_workers > 1 and not loader.drop_last
        divided.has_any_sizes = loader.batch_size is None or has_short_ones
    else:
        divided.has_any_sizes, divided.has_fillers = not indices.batch_size, indices.even_batches
    return divided


def as_loader(prepared: Any) -> Loader:
    loader: Loader = object.__new__(Loader)
    loader.__dict__.update(vars(prepared))
    return loader


def _as_it_is(batch: Any) -> Any:
    return batch
