"""Gives each rank its micro-batches of global batches that do not depend on the ranks."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from distopt.base.checks import check_integer
from distopt.base.errors import DistoptError
from distopt.collectives.calls import require_same
from distopt.training.batches.plan import BatchPlan
from distopt.world import queries
from distopt.world.process_sets import global_process_set

_FORMAT = 1


class Update(NamedTuple):
    stop: int  # in the epoch's order, like the next
    parts: list[slice]  # this rank's
    is_even: bool  # whether all ranks have equally many


class Observer(Protocol):
    def on_batch(self) -> None:
        """`steps` is about to yield."""

    def on_rewind(self, epoch: int) -> None:
        """`set_epoch` is about to go back to that one."""


# Not in the samplers, which scripts may pickle.
observers: weakref.WeakKeyDictionary[BatchSampler, weakref.ref[Observer]]
observers = weakref.WeakKeyDictionary()


class BatchSampler:
    """Yields this rank's micro-batches, as lists of indices, for a `DataLoader` or on its own.

    The global batches depend on the seed and the epoch, but not on the number of ranks or the
    micro-batch limit. No sample is repeated to fill a batch.

    >>> plan = plan_batches(256, 32)
    >>> optimizer = DistributedOptimizer(optimizer, backward_passes_per_step=plan.passes)
    >>> sampler = BatchSampler(dataset, plan)
    >>> loader = DataLoader(dataset, batch_sampler=sampler)
    >>> for micro_batches in sampler.steps(loader):  # one epoch
    ...     for inputs, labels in micro_batches:
    ...         optimizer.backward(loss_of(inputs, labels), weight=len(labels))
    ...     optimizer.step()
    ...     optimizer.zero_grad()

    Args:
        dataset: The data set, or its length. If it grows or shrinks, the next epoch follows.
        plan: From `plan_batches`.
        seed: The same on every rank.
        drop_last: Leaves out an epoch's last global batch if it is short.
        rank: Whose micro-batches to yield. If given, the sampler needs no job and never
            communicates.
    """

    _dataset: Sized | None = None  # which a pickle lacks
    _length: int

    def __init__(
        self,
        dataset: Sized | int,
        plan: BatchPlan,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
    ) -> None:
        if not isinstance(plan, BatchPlan):
            raise TypeError(f"plan must come from plan_batches(), but is {plan!r}.")
        self._is_in_job = rank is None
        if rank is None:
            rank = queries.rank()
            if plan.world_size != queries.size():
                raise ValueError(
                    f"The plan is for {plan.world_size} ranks, but the job has {queries.size()}. "
                    "Leave world_size out of plan_batches(), or pass the sampler a rank."
                )
        self._rank = check_integer("rank", rank, 0, plan.world_size - 1)
        self._plan = plan
        self._dataset = dataset if isinstance(dataset, Sized) else None
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._seed = check_integer("seed", seed, 0, 2**64 - 1)
        self._epoch = 0
        self._position = 0  # the samples of this epoch that `steps` has given out, on all ranks
        self._lengths = set[int]()  # to which an elastic state may go back
        self._take_length(length_of(dataset))

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or comes next."""
        return self._epoch

    @property
    def plan(self) -> BatchPlan:
        """The present one. In an elastic state, it follows the number of ranks."""
        return self._plan

    @property
    def steps_per_epoch(self) -> int:
        """The updates in a whole epoch, the same on every rank."""
        self._follow_length()
        whole, rest = divmod(self._length, self._plan.global_batch)
        return whole + (rest > 0 and not self._drop_last)

    @property
    def sampler(self) -> BatchSampler:
        """Where Lightning looks for a batch sampler's `set_epoch`.

        :meta private:
        """
        return self

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of another epoch. Naming the current one keeps the place in it."""
        if (epoch := check_integer("epoch", epoch, 0, 2**63 - 1)) != self._epoch:
            if epoch < self._epoch and (observer := self._observer()):
                observer.on_rewind(epoch)
            self._epoch, self._position = epoch, 0

    def steps(self, loader: Iterable[Any] | None = None) -> Iterator[list[Any]]:
        """Yields a list of micro-batches for each update that is left in this epoch.

        They come from `loader`, which must draw on this sampler, or else are lists of indices. In
        a short last batch a rank's list can be empty, and that rank still has to step. All ranks
        call this. It keeps the place for `state_dict`, and at its end moves to the next epoch.
        """
        self._follow_length()
        if self._is_in_job:
            require_same("batch sampler", self._describe(), global_process_set)
        if getattr(loader, "batch_sampler", self) is not self:
            raise ValueError("loader must be made with DataLoader(dataset, batch_sampler=sampler).")
        if not getattr(loader, "in_order", True):
            raise ValueError("loader must have in_order=True, or updates would mix their samples.")
        source = iter(self if loader is None else loader)
        for _, stop, parts in self._updates(self._position):
            micro_batches = list(itertools.islice(source, len(parts)))
            if len(micro_batches) < len(parts):
                raise DistoptError(_explain_count("fewer"))
            # Counted here and not in __iter__, which a loader's workers run ahead of training.
            self._position = stop
            if observer := self._observer():
                observer.on_batch()
            yield micro_batches
        if list(itertools.islice(source, 1)):
            raise DistoptError(_explain_count("more"))
        self.set_epoch(self._epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last update that `steps` has yielded. It is the same on all ranks."""
        return {
            "format": _FORMAT,
            **self._order_settings(),
            "epoch": self._epoch,
            "position": self._position,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues from a saved place, under any plan. On an error, nothing has changed."""
        if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
            raise ValueError(
                f"state must come from BatchSampler.state_dict() in format {_FORMAT}. If a newer "
                "distopt saved it, upgrade."
            )
        length = self._length
        if self._dataset is not None:  # which may have had another length, or have it again
            saved = check_integer("The state's length", state.get("length"), 1)
            is_possible = state.get("position") == 0 or saved in (
                *self._lengths,
                len(self._dataset),
            )
            length = saved if is_possible else length
        for name, value in (self._order_settings() | {"length": length}).items():
            if state.get(name) != value:
                raise ValueError(
                    f"The state was saved with {name} {state.get(name)!r}, but this sampler has "
                    f"{value}, so the order of samples differs. Make them equal, or start an "
                    "epoch afresh with set_epoch()."
                )
        epoch = check_integer("The state's epoch", state.get("epoch"), 0, 2**63 - 1)
        position = check_integer("The state's position", state.get("position"), 0, length)
        self._epoch, self._position, self._length = epoch, position, length

    def __iter__(self) -> Iterator[list[int]]:
        self._follow_length()
        order = self._order()
        for start, stop, parts in self._updates(self._position):
            for part in parts:
                yield order[start:stop][part].tolist()

    def __len__(self) -> int:
        """This rank's micro-batches that are left in this epoch."""
        self._follow_length()
        whole, rest = divmod(self._length - self._position, self._plan.global_batch)
        last = self._parts(rest) if rest and not self._drop_last else []
        return whole * len(self._plan.slices(self._rank)) + len(last)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_dataset"}

    def _follow_length(self) -> None:
        if self._dataset is not None and not self._position:
            self._take_length(len(self._dataset))

    def _take_length(self, length: int) -> None:
        if length == 0:
            raise ValueError("dataset is empty.")
        if self._drop_last and length < self._plan.global_batch:
            raise ValueError(
                f"With drop_last, {length} samples make no global batch of "
                f"{self._plan.global_batch}. Lower the batch, or leave drop_last out."
            )
        self._length = length
        self._lengths.add(length)

    def _observer(self) -> Observer | None:
        return observers[self]() if self in observers else None

    def _updates_left(self) -> list[Update]:
        self._follow_length()
        updates = []
        for start, stop, parts in self._updates(self._position):
            plan = dataclasses.replace(self._plan, global_batch=stop - start)
            own = [slice(start + part.start, start + part.stop) for part in parts]
            updates.append(Update(stop, own, stop - start >= plan.passes * plan.world_size))
        return updates

    def _plan_anew(self) -> None:
        if not self._is_in_job:
            raise ValueError("The sampler of a state follows the job's ranks: leave its rank= out.")
        self._rank = queries.rank()
        self._plan = dataclasses.replace(self._plan, world_size=queries.size())

    def _updates(self, position: int) -> Iterator[tuple[int, int, list[slice]]]:
        """Each global batch's bounds in the epoch's order, and this rank's parts of it."""
        batch, parts, length = self._plan.global_batch, self._plan.slices(self._rank), self._length
        for start in range(position, length, batch):
            if start + batch <= length:
                yield start, start + batch, parts
            elif not self._drop_last:
                yield start, length, self._parts(length - start)

    def _parts(self, batch: int) -> list[slice]:
        return dataclasses.replace(self._plan, global_batch=batch).slices(self._rank)

    def _order(self) -> NDArray[np.integer[Any]]:
        return order_of(self._length, self._shuffle, self._seed, self._epoch)

    def _order_settings(self) -> dict[str, int]:
        return {"length": self._length, "shuffle": self._shuffle, "seed": self._seed}

    def _describe(self) -> str:
        settings = {
            **self._order_settings(),
            "global_batch": self._plan.global_batch,
            "max_micro_batch": self._plan.max_micro_batch,
            "drop_last": self._drop_last,
            "epoch": self._epoch,
            "position": self._position,
        }
        return ", ".join(f"{name}={value}" for name, value in settings.items())


def order_of(length: int, shuffle: bool, seed: int, epoch: int) -> NDArray[np.integer[Any]]:
    if not shuffle:
        return np.arange(length)
    # Unlike Generator, RandomState promises the same stream in every version of NumPy.
    words = np.array([*divmod(seed, 2**32), *divmod(epoch, 2**32)], np.uint32)
    return np.random.RandomState(words).permutation(length)


def length_of(dataset: Sized | int) -> int:
    if isinstance(dataset, Sized):
        return len(dataset)
    return check_integer("dataset, unless it has a length,", dataset, 0)


def _explain_count(which: str) -> str:
    return (
        f"The loader gave {which} micro-batches than the sampler has. It must yield one item for "
        "each of the sampler's lists of indices, in order."
    )
