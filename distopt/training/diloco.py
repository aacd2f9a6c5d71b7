"""DiLoCo (Douillard et al., 2023), also streaming (2025): workers train apart, and seldom meet.

An adapter exchanges gradients in `inner_set` alone, and tells an `OuterLoop` of each update. The
memory has, for each weight, the `anchor` that all workers share and its `momentum`; and with a
delay, the change that was `sent`. For each fragment it has this rank's `items` since it was last
sent, and those that the change under way is `weighed` by. `trained` says which weights have had a
gradient since then.
"""

import contextlib
import math
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distopt import _core
from distopt.base.checks import check_integer, check_real
from distopt.base.errors import DistoptError
from distopt.base.kinds import ALLREDUCE
from distopt.collectives.arguments import Average, ReduceOp, Sum
from distopt.collectives.compression import Compression, Compressor, wire_of
from distopt.training.active import ActiveRanks, Table
from distopt.training.lossy import quantised_mean
from distopt.training.memory import ITEMS, OUTER_ROUNDED, SENT, WEIGHED, Arrays, Memory
from distopt.training.merging import share_of
from distopt.world.group import Group
from distopt.world.process_sets import ProcessSet, global_process_set, group_of

Weights = Mapping[int, Table]  # by position, in float32 or float64

UPDATES, TRAINED = "updates", "trained"
_MOST_UPDATES = 2**31 - 1
_OWN_PART = 0.5  # of a weight whose outer step arrives late, as in the paper
_NAME = "DiLoCo's outer step, for which all ranks need the same number of updates"


@dataclass(frozen=True)
class DiLoCo:
    """For `local_steps=`: each host trains by itself, and an outer optimizer joins their progress.

    The ranks of a host train exactly together. On one host, each rank is a worker of its own. Call
    `optimizer.merge()` before you evaluate or save.

    Args:
        every: The updates between two outer steps of a weight.
        lr, momentum: Of the outer optimizer, which is SGD with Nesterov's momentum.
        fragments: Divides the model into so many parts, whose outer steps take turns.
        delay: The updates that a worker goes on with while an outer step is under way. It then
            moves half of the way to the result.
    """

    every: int = 50
    lr: float = 0.7
    momentum: float = 0.9
    fragments: int = 1
    delay: int = 0

    def __post_init__(self) -> None:
        every = check_integer("every", self.every, 1, _MOST_UPDATES)
        lr, momentum = check_real("lr", self.lr), check_real("momentum", self.momentum)
        if not 0 < lr < math.inf:
            raise ValueError(f"lr must be above 0, and finite, not {lr}.")
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, not {momentum}.")
        fragments = check_integer("fragments", self.fragments, 1, min(every, 1 << 16))
        delay = check_integer("delay", self.delay, 0, every - 1)
        vars(self).update(every=every, lr=lr, momentum=momentum, fragments=fragments, delay=delay)

    def _fragment_sent_at(self, update: int) -> int | None:
        """Fragment k is first sent after update `(k + 1) * every // fragments`."""
        if update < 1:
            return None
        turn = (update - 1) % self.every + 1
        count = -(-turn * self.fragments // self.every)
        return count - 1 if count * self.every // self.fragments == turn else None


def check_local_steps(
    local_steps: Any, compression: Compressor, op: ReduceOp, process_set: ProcessSet
) -> DiLoCo | None:
    if local_steps is None:
        return None
    if not isinstance(local_steps, DiLoCo):
        raise TypeError(
            f"local_steps must be a DiLoCo, as in DiLoCo(every=50), not {local_steps!r}."
        )
    if op is not Average:
        raise ValueError(f"local_steps needs op=Average, not op={op.name}.")
    if process_set is not global_process_set:
        raise ValueError("local_steps makes its workers of all ranks. Drop process_set.")
    if compression not in (Compression.none, Compression.bf16, Compression.int8):
        raise ValueError(
            "local_steps sends changes of the weights, which are too small for float16 and not of "
            "low rank. Use compression=Compression.int8 or Compression.bf16, or none."
        )
    return local_steps


class Claim:
    """The weights that one outer optimizer moves. Two would take each other's steps for progress,
    and amplify them without end.
    """

    def __init__(self) -> None:
        self._held: set[int] = set()
        self._lost: set[int] = set()
        _claims.add(self)

    def renew(self, trained: Iterable[object]) -> None:
        """At each update. A later optimizer may take weights over for good."""
        ids = set(map(id, trained))
        if ids & self._lost:
            raise DistoptError(
                "Two optimizers with local_steps train the same weight in turns, and their outer "
                "steps would diverge. Give each weight to one optimizer."
            )
        self._held |= ids
        for other in _claims:
            if other is not self:
                other._lost |= other._held & ids


_claims = weakref.WeakSet[Claim]()


class _Transfer(NamedTuple):
    """A mean of the workers' changes, which may still be under way."""

    group: Group
    request: _core.Request
    changes: dict[int, Table]  # of the weights that some worker has moved
    residuals: Arrays


class OuterLoop:
    """The memory is all of its state. A transfer that was lost with a process is made again."""

    def __init__(self, settings: DiLoCo, compression: Compressor) -> None:
        self._settings, self._compression = settings, compression
        self._is_quantised = compression == Compression.int8
        kinds = [UPDATES, ITEMS, TRAINED, "anchor", "momentum"]
        self.memory = Memory(
            kinds + [WEIGHED, SENT] * bool(settings.delay) + [OUTER_ROUNDED] * self._is_quantised
        )
        self._ranks = ActiveRanks(global_process_set, _NAME)
        self._under_way: dict[int, tuple[int, _Transfer]] = {}  # with what it was made of

    def blank_memory(self, weights: Mapping[int, Any]) -> Arrays:
        """For a state whose structure is fixed. It reads only shapes and dtypes."""
        by_fragment = (self._settings.fragments,)
        arrays: Arrays = {UPDATES: np.zeros((), np.int32)}
        arrays[TRAINED] = np.zeros(len(weights), np.float32)
        for kind in {ITEMS, WEIGHED} & self.memory.kinds:
            arrays[kind] = np.zeros(by_fragment, np.float32)
        for kind in self.memory.kinds - {UPDATES, ITEMS, TRAINED, WEIGHED}:
            for position, weight in weights.items():
                dtype = np.float32 if kind == OUTER_ROUNDED else weight.dtype
                arrays[f"{kind}_{position}"] = np.zeros(weight.shape, dtype)
        return arrays

    def lacks_anchor(self, position: int) -> bool:
        return not self._updates or f"anchor_{position}" not in self.memory.arrays

    def anchor(self, weights: Weights) -> None:
        """Before an update, for those that lack one. So a script can load weights until then."""
        for position, weight in weights.items():
            if self.lacks_anchor(position):
                self._array("anchor", position, weight)[...] = weight

    def count(self, items: float, trained: Table) -> bool:
        """After an update, even a skipped one, which `trained` the weights at the true positions.

        Returns whether `step` is due.
        """
        known = self.memory.arrays.get(TRAINED, np.zeros(0, np.float32))
        if len(known) < len(trained):
            known = self.memory.arrays[TRAINED] = np.pad(known, (0, len(trained) - len(known)))
        known[np.flatnonzero(trained)] = 1
        self._updates[...] += 1
        self._by_fragment(ITEMS)[...] += items
        return self._due() != (None, None)

    def due_positions(self) -> list[int]:
        """Of the weights that `step` needs."""
        return [p for fragment in set(self._due()) - {None} for p in self._positions(fragment)]

    def step(self, weights: Weights) -> None:
        """All ranks call this. It changes the weights in place."""
        leaving, arriving = self._due()
        if self._settings.delay and arriving is not None:
            own = {position: weights[position] for position in self._positions(arriving)}
            self._apply(self._collect(arriving, own), own, _OWN_PART)
            # New weights move the fragments' bounds, and no other fragment may send these again.
            for position, weight in own.items():
                self._array(SENT, position, weight)[...] = 0
        if leaving is None:
            return
        own = {position: weights[position] for position in self._positions(leaving)}
        changes, trained = {}, self.memory.arrays[TRAINED]
        for p, weight in own.items():
            # A frozen weight differs from its anchor too, by rounding or after a delay.
            start = self._array("anchor", p, weight) if trained[p] else weight
            changes[p], trained[p] = np.asarray(start - weight), 0
        items = float(self._by_fragment(ITEMS)[leaving])
        self._by_fragment(ITEMS)[leaving] = 0
        if not self._settings.delay:
            return self._apply(self._send(changes, items), own, 0.0)
        self._by_fragment(WEIGHED)[leaving] = items
        for position, change in changes.items():
            self._array(SENT, position, change)[...] = change
        made_of = _core.fingerprint([list(changes.values()), items])
        self._under_way[leaving] = made_of, self._send(changes, items)

    @property
    def _updates(self) -> Table:
        return self.memory.get(UPDATES, (), np.int32)

    def _by_fragment(self, kind: str) -> Table:
        return self.memory.get(kind, (self._settings.fragments,))

    def _array(self, kind: str, position: int, like: Table) -> Table:
        return self.memory.get(f"{kind}_{position}", like.shape, like.dtype)

    def _due(self) -> tuple[int | None, int | None]:
        """The fragment that leaves now, and the one that arrives."""
        now, sent_at = int(self._updates), self._settings._fragment_sent_at
        return sent_at(now), sent_at(now - self._settings.delay)

    def _positions(self, fragment: int | None) -> list[int]:
        """Fragments are runs of whole weights, of about equal size."""
        named = ((name.partition("_"), each.size) for name, each in self.memory.arrays.items())
        sizes = {int(position): size for (kind, _, position), size in named if kind == "anchor"}
        total, before, chosen = sum(sizes.values()) + 1, 0, []
        for position, size in sorted(sizes.items()):
            if (before + size // 2) * self._settings.fragments // total == fragment:
                chosen.append(position)
            before += size
        return chosen

    def _send(self, changes: dict[int, Table], items: float) -> _Transfer:
        """It overwrites `changes`."""
        anchors = _core.fingerprint([self._array("anchor", p, each) for p, each in changes.items()])
        context = (
            f"update {int(self._updates)} of {self._settings}, from weights that hash to "
            f"{anchors:x} (all ranks must start from the same, and load the same checkpoint)"
        )
        own = np.array([items, 1, *(change.any() for change in changes.values())], np.float64)
        totals = self._ranks.reduce(own, Sum, context)
        share = share_of(items, totals) * totals[1]
        # As an optimizer leaves a weight without a gradient alone, whatever its momentum.
        moved = {
            p: each for (p, each), any_ in zip(changes.items(), totals[2:], strict=True) if any_
        }
        for change in moved.values() if share != 1 else ():
            change *= share
        residuals: Arrays = {}
        if self._is_quantised:
            moved = {p: each.astype(np.float32, copy=False) for p, each in moved.items()}
            residuals = {
                f"{OUTER_ROUNDED}_{p}": self._array(OUTER_ROUNDED, p, moved[p]).copy()
                for p in moved
            }
            kept = list(residuals.values())
            request = quantised_mean(list(moved.values()), kept, kept, "outer changes", 1.0)
        else:
            request = _core.Request(ALLREDUCE, list(moved.values()), None, "outer changes", Average)
            request.wire = wire_of(self._compression, Average)
        group = group_of(global_process_set)
        group.engine.submit(request)
        return _Transfer(group, request, moved, residuals)

    def _collect(self, fragment: int, own: Weights) -> _Transfer:
        """The transfer under way, unless a load or a merge has changed some rank's memory."""
        sent = {position: self._array(SENT, position, each) for position, each in own.items()}
        items = float(self._by_fragment(WEIGHED)[fragment])
        made_of, transfer = self._under_way.pop(fragment, (None, None))
        if transfer and transfer.group is not group_of(global_process_set):
            made_of = None
            with contextlib.suppress(DistoptError):  # only a wait frees its memory
                transfer.group.engine.wait(transfer.request)
        elif transfer:
            transfer.group.engine.wait(transfer.request)
        is_stale = made_of != _core.fingerprint([list(sent.values()), items])
        if (
            self._ranks.reduce(np.array(is_stale, np.int32), Sum, "what is under way")
            or not transfer
        ):
            return self._send({position: each.copy() for position, each in sent.items()}, items)
        return transfer

    def _apply(self, transfer: _Transfer, own: Weights, own_part: float) -> None:
        transfer.group.engine.wait(transfer.request)
        lr, decay = self._settings.lr, self._settings.momentum
        for name, residual in transfer.residuals.items():
            self.memory.arrays[name][...] = residual
        for position, change in transfer.changes.items():
            weight = own[position]
            anchor, momentum = (self._array(k, position, weight) for k in ("anchor", "momentum"))
            momentum *= decay
            momentum += change
            anchor -= lr * (change + decay * momentum)
            weight[...] = own_part * weight + (1 - own_part) * anchor if own_part else anchor
