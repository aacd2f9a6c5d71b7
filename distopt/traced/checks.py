"""The replica's check for steps that may be graphs, which Python never sees.

A `Probe` goes with a gradients' exchange. At every update the core hashes a few of its variables,
and the fingerprint rides in the exchange's sums. Only if those differ, or once in `SLICES`
updates, does the core call `Probe.look`, which compares the whole replica.
"""

import itertools
import struct
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from distopt import _core
from distopt.base.errors import DistoptError, MismatchError
from distopt.base.identity import distinct
from distopt.training import same_data
from distopt.training.active import ActiveRanks, Table
from distopt.training.comparison import Array, Leaf, Plain, Repairs, compare, mismatch
from distopt.training.replica import SLICES
from distopt.world.process_sets import ProcessSet

Variable = Any
View = tuple[Table, str, Sequence[int]]  # bytes, dtype and shape

_HEADER = struct.Struct("qqQiiihh")  # ProbeHeader in csrc/bindings/graphs.cpp
# Equal gradients in two of these mean equal data. The first may come from unequal weights.
_FIRST_UPDATES = 3
_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_SETTING = "setting"

_SETTING_CAUSES = (
    "A callback or a schedule may have decided by one rank's data, or a checkpoint may have been "
    "loaded on one rank alone. A graph keeps the plain numbers that it was traced with."
)
_VARIABLE_CAUSES = (
    "Likely causes: weights that were initialised, loaded or set on each rank by itself; a layer "
    "that changes its variables in call(); a second optimizer that is not distributed; gradients "
    "or hyper-parameters that differ on their way from a tape to a plain optimizer; weights "
    "copied from moving statistics within a window, when those are still each rank's own."
)

_numbers = itertools.count()
_probes: "weakref.WeakValueDictionary[int, Probe]" = weakref.WeakValueDictionary()


class Item(NamedTuple):
    """A variable that must be equal on all ranks."""

    key: tuple[Hashable, ...]  # the same on every rank
    label: str
    variable: Variable
    # If not, it may differ until the first update is over: Horovod's scripts broadcast then.
    is_synced: bool
    is_setting: bool = False  # a scalar, such as the learning rate
    is_frozen: bool = False


class Access(Protocol):
    def peek(self, variable: Variable) -> Any: ...

    def to_array(self, tensor: Any) -> Table:
        """Without a copy, where that can be."""


class _Report(NamedTuple):
    fingerprint: int
    gradients: int | None  # of the local ones, unless they are zero or were not sampled
    is_untrained: bool
    is_compiled: bool


class Check:
    """One optimizer's or tape's, for all its graphs."""

    def __init__(self, process_set: ProcessSet, access: Access, remedy: str) -> None:
        self.number, self.access = next(_numbers), access
        self.ranks = ActiveRanks(process_set, "the replica's check")
        self.remedy = f"To go on, {remedy}. If it is meant to differ, list it in local=."
        self.causes = _VARIABLE_CAUSES
        self.looks = 0
        self.repairs = Repairs()
        self.traced: list[Probe] = []  # graphs name them by number
        # Fingerprints of variables that a compiled step does not show. They are compared once.
        self.unseen: dict[Hashable, Leaf] = {}
        self.on_failure: Callable[[Probe], None] = lambda _: None
        # What a compiled step has failed with, and the values that it had been given.
        self.failure: MismatchError | None = None
        self.rescued: list[tuple[Variable, Table]] = []
        self._first_fingerprint: int | None = None
        self._gradients: int | None = None
        self._same_gradients = 0
        weakref.finalize(self, _core.forget_check, self.number).atexit = False

    def make_due(self) -> None:
        """Has the next update compare everything. One rank may call this alone."""
        _core.postpone_check(self.number, 0)

    def sample(self, gradients: Callable[[], list[Table]]) -> None:
        if self.looks < _FIRST_UPDATES:
            parts = list(map(_bytes_of, gradients()))
            is_zero = not any(part.view(np.uint8).any() for part in parts)
            self._gradients = None if is_zero else _core.fingerprint(parts)

    def report(self, fingerprint: int, is_compiled: bool) -> list[_Report]:
        """Every active rank's."""
        if self._first_fingerprint is None:
            self._first_fingerprint = fingerprint
        own = _Report(
            fingerprint, self._gradients, fingerprint == self._first_fingerprint, is_compiled
        )
        self.make_due()
        self.looks, self._gradients, self.failure, self.rescued = self.looks + 1, None, None, []
        reports = list(self.ranks.gather_objects(own, "fingerprints").values())
        if len(reports) > 1 and {each.gradients for each in reports} == {own.gradients} != {None}:
            self._same_gradients += 1
            if self._same_gradients == 2:
                same_data.warn(self.ranks.process_set)
        return reports

    def postpone(self) -> None:
        if self.looks >= _FIRST_UPDATES:
            _core.postpone_check(self.number, SLICES - 1)


@dataclass(eq=False)
class Probe:
    """What one exchange checks. In a graph, `settings` have the values that it was traced with."""

    check: Check
    settings: Mapping[str, Any]  # plain hyper-parameters, by their labels
    hashed: list[Variable]  # at every update
    items: Callable[[], list[Item]]
    gradients: int = 0  # how many of the exchange's tensors are
    abstains: bool = False  # this rank is behind the others, and about to join()
    # A graph must have written these before the exchange. XLA hands them over as operands.
    others: list[Variable] = field(default_factory=list)
    is_compiled: bool = False  # the exchange's last tensor then becomes whether to repair
    rescues: bool = False

    def operands(self) -> list[Variable]:
        return self.hashed + self.others if self.is_compiled else self.hashed

    def watch(self, variables: Sequence[Variable]) -> None:
        self.others = distinct(variables, without=self.hashed)

    def encode(self, is_traced: bool) -> Table:
        _probes[number := next(_numbers)] = self
        if is_traced:
            self.check.traced.append(self)
        who = (self.check.number, number, _core.fingerprint(self.settings))
        counts = (len(self.operands()), len(self.hashed), self.gradients)
        return np.frombuffer(_HEADER.pack(*who, *counts, self.abstains, self.is_compiled), np.uint8)

    def begin(self, sent: Sequence[Any], watched: Sequence[Any]) -> list[float]:
        """For an exchange that Python makes, returns the sums. `run_checked` does this in C++.

        A probe that `is_compiled` reads the values of its operands from `watched`.
        """
        access = self.check.access
        hashed = watched[: len(self.hashed)] if self.is_compiled else map(access.peek, self.hashed)
        fingerprint = _core.fingerprint(
            [self.settings, list(hashed)],
            convert=lambda tensor, *_: _bytes_of(access.to_array(tensor)),
        )
        sums = _core.sums_for_check(self.check.number, fingerprint, self.abstains)
        if _core.check_is_due(sums):
            self.check.sample(lambda: list(map(access.to_array, sent[: self.gradients])))
        return sums

    def end(self, sums: Sequence[float], ranks: int, watched: Sequence[Any]) -> bool:
        if not _core.check_needs_look(sums, ranks):
            return False
        arrays = map(self.check.access.to_array, watched)
        return self.look([(_bytes_of(each), each.dtype.name, each.shape) for each in arrays])

    def look(self, views: Sequence[View]) -> bool:
        """All active ranks call this. Returns whether compiled code must repair the replica."""
        check, access = self.check, self.check.access
        given = dict(zip(map(id, self.operands()), views, strict=False))

        def read(variable: Variable) -> Table:
            if self.is_compiled:
                return array_of(given[id(variable)])
            return access.to_array(access.peek(variable))

        items = self.items()
        words = [_core.fingerprint(_bytes_of(read(item.variable))) for item in items]
        unseen = [leaf.content[0] for leaf in check.unseen.values()]
        reports = check.report(_core.fingerprint([self.settings, words, unseen]), self.is_compiled)
        leaves, check.unseen = check.unseen, {}
        if len({each.fingerprint for each in reports}) == 1:
            check.postpone()
            return False

        is_lenient = all(each.is_untrained for each in reports)
        repaired: list[Item] = []
        for item in items:
            if item.is_synced or not is_lenient:
                leaves[item.key] = self._leaf_of(item, read, repaired)
        try:
            self._compare(leaves)
        except MismatchError as error:
            check.failure = error
            check.rescued = [(v, read(v).copy()) for v in self.operands() if self.rescues]
            check.on_failure(self)
            raise
        if not is_lenient:
            check.postpone()
        # Compiled code repairs by a broadcast, in which every rank must take part.
        is_whole = len(reports) == check.ranks.process_set.size()
        if not (is_whole and all(each.is_compiled for each in reports)):
            return False
        return any(check.ranks.gather_objects(bool(repaired), "repairs").values())

    def _leaf_of(self, item: Item, read: Callable[[Variable], Table], repaired: list[Item]) -> Leaf:
        dtype = (values := read(item.variable)).dtype

        def write(new: Any) -> None:
            repaired.append(item)
            if not self.is_compiled:
                item.variable.assign(np.asarray(new).astype(dtype))

        if item.is_setting:
            return Leaf(item.label, Plain(values.item(), write))
        if epsilon := _EPSILONS.get(dtype.name):
            return Leaf(item.label, Array(lambda: read(item.variable).astype("f"), write, epsilon))
        epsilon = float(np.finfo(dtype).eps) if dtype.kind in "fc" else 0.0
        return Leaf(item.label, Array(lambda: read(item.variable), write, epsilon))

    def _compare(self, leaves: dict[Hashable, Leaf]) -> None:
        """A variable that some rank has not listed is left out."""
        ranks = self.check.ranks
        common = set.intersection(*ranks.gather_objects(set(leaves), "what is listed").values())
        compared: dict[Hashable, Leaf] = {
            (_SETTING, label): Leaf(label, Plain(value, lambda _: None))
            for label, value in self.settings.items()
        }
        compared |= {key: leaf for key, leaf in leaves.items() if key in common}
        self.check.repairs.updates = _core.check_updates(self.check.number)
        if differences := compare(ranks, compared, self.check.repairs):
            key: Any = differences[0].key
            causes = _SETTING_CAUSES if key[0] == _SETTING else self.check.causes
            raise mismatch(differences, causes, self.check.remedy)


def setting(label: str, variable: Variable, is_synced: bool) -> Item:
    return Item((_SETTING, label), label, variable, is_synced, True)


def unseen(item: Item, values: Table) -> Leaf:
    text = f"a tensor with the checksum {_core.fingerprint(_bytes_of(values)):016x}"
    return Leaf(item.label, Plain(text, lambda _: None))


def sample(number: int, views: Sequence[View]) -> None:
    """For the core, before an exchange whose check is due."""
    _probe_of(number).check.sample(lambda: [data for data, _, _ in views])


def look(number: int, views: Sequence[View]) -> bool:
    """For the core, after it."""
    return _probe_of(number).look(views)


def _probe_of(number: int) -> Probe:
    if (probe := _probes.get(number)) is None:
        raise DistoptError("This graph has outlived its optimizer or variables. Trace it again.")
    return probe


def array_of(view: View) -> Table:
    data, dtype, shape = view
    return data.view(dtype).reshape(shape)


def _bytes_of(values: Table) -> Table:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
