"""Deals with data that does not divide evenly among the ranks."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any, cast

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Trainer
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from distopt.base.errors import DistoptError
from distopt.base.log import logger
from distopt.collectives.objects import allgather_object


def check_same_updates(trainer: Trainer) -> None:
    """Raises on every rank if their epochs would end after different numbers of updates."""
    batches = allgather_object(trainer.num_training_batches, "Lightning's number of batches")
    passes = trainer.accumulate_grad_batches
    updates = {count if count == math.inf else -(-count // passes) for count in batches}
    stops_before = 0 <= trainer.max_steps < min(updates)
    if len(updates) > 1 and not stops_before:
        fewest, most = min(batches), max(batches)
        raise DistoptError(
            f"An epoch has {fewest} training batches on rank {batches.index(fewest)}, but {most} "
            f"on rank {batches.index(most)}, and all ranks must make the same updates. Divide the "
            f"data evenly, or set Trainer(limit_train_batches={fewest})."
        )


def without_padding(loader: object) -> object:
    """A copy of the loader without the samples that its `DistributedSampler` repeats."""
    if not isinstance(loader, DataLoader):
        return loader
    batches: Any = loader.batch_sampler
    sampler: Any = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if type(sampler) not in (DistributedSampler, DistributedSamplerWrapper):
        return loader
    length = len(sampler.dataset)
    if sampler.total_size <= length:
        return loader
    if length < sampler.num_replicas:
        _warn_of_repeats(sampler)
        return loader
    if len(range(sampler.rank, length, sampler.num_replicas)) == len(sampler):
        return loader

    loader = copy.copy(loader)
    # A DataLoader refuses assignments to its samplers, and may hold workers that use the old ones.
    if batches is None:
        vars(loader).update(sampler=_WithoutLast(sampler), _iterator=None)
    else:
        kind = _BatchesWithoutLast if type(batches) is BatchSampler else _AnyBatchesWithoutLast
        vars(loader).update(batch_sampler=kind(batches), _iterator=None)
    return loader


class _WithoutLast:
    def __init__(self, sampler: DistributedSampler[Any]) -> None:
        self._sampler = sampler
        self.set_epoch = sampler.set_epoch

    def __iter__(self) -> Iterator[Any]:
        yield from itertools.islice(self._sampler, len(self))

    def __len__(self) -> int:
        return len(self._sampler) - 1


class _BatchesWithoutLast:
    """Keeps the number of batches if it can, for steps that communicate."""

    def __init__(self, batches: BatchSampler) -> None:
        self.sampler = cast(DistributedSampler[Any], batches.sampler)
        self.batch_size, self.drop_last = batches.batch_size, batches.drop_last
        self._padded = batches
        samples = len(self.sampler) - 1
        self._samples = min(samples, len(batches) * self.batch_size)

    def __iter__(self) -> Iterator[list[Any]]:
        indices, left = iter(self.sampler), self._samples
        for later_batches in reversed(range(len(self))):
            size = min(self.batch_size, left - later_batches)
            left -= size
            yield list(itertools.islice(indices, size))

    def __len__(self) -> int:
        return min(len(self._padded), self._samples)


class _AnyBatchesWithoutLast:
    """For a batch sampler of the script's own, which may reorder the samples."""

    def __init__(self, batches: Any) -> None:
        self.sampler, self._padded = batches.sampler, batches

    def __iter__(self) -> Iterator[list[Any]]:
        *_, repeated = self.sampler
        for batch in self._padded:
            indices = list(batch)
            if repeated in indices:
                indices.remove(repeated)
                repeated = None
            if indices:
                yield indices

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _warn_of_repeats(sampler: Any) -> None:
    if sampler.rank == 0:
        logger.warning(
            "Evaluation repeats some of its %d samples to fill %d ranks, because Lightning needs a "
            "batch on every rank. For exact metrics, use no more ranks than samples.",
            len(sampler.dataset),
            sampler.num_replicas,
        )
