"""Horovod's `ElasticSampler`."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from distopt.base.checks import check_integer
from distopt.training.batches.sampler import order_of
from distopt.world.queries import rank, size


class ElasticSampler(Sampler[int]):
    """Deals out the samples that are left in an epoch to the ranks that are there.

    As in Horovod, the global batch grows and shrinks with the ranks, and a few samples are repeated
    so that all ranks get equally many. `BatchSampler` does neither.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle = dataset, bool(shuffle)
        self.seed = check_integer("seed", seed, 0, 2**64 - 1)
        self.epoch = self.processed_num = 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of that epoch. Call it at the end of each."""
        self.epoch, self.processed_num = check_integer("epoch", epoch, 0, 2**63 - 1), 0
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Says that every rank has trained on one more batch of that size."""
        self.processed_num += check_integer("batch_size", batch_size, 1) * size()

    def state_dict(self) -> dict[str, int]:
        """The epoch, and how many of its samples are done on all ranks together."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from there, on any number of ranks."""
        epoch = check_integer("The state's epoch", state_dict["epoch"], 0, 2**63 - 1)
        done = check_integer("The state's processed_num", state_dict["processed_num"], 0)
        self.epoch, self.processed_num = epoch, done
        self.reset()

    def reset(self) -> None:
        """Deals out anew. Until the next call, its length stays the same."""
        self._start = self.processed_num

    def __iter__(self) -> Iterator[int]:
        self.reset()
        left = order_of(len(self.dataset), self.shuffle, self.seed, self.epoch)[self._start :]
        own: list[int] = np.resize(left, len(self) * size())[rank() :: size()].tolist()
        return iter(own)

    def __len__(self) -> int:
        return max(0, -((self._start - len(self.dataset)) // size()))
