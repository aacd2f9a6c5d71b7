"""The replica: all that must be equal on every rank, and the rolling check that it is.

An adapter lists the replica's entries. At each update the ranks compare one fingerprint, of the
hyper-parameters and of one slice of the tensors. Only if it differs do they look for the cause.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from distopt import _core
from distopt.training.active import ActiveRanks
from distopt.training.comparison import Array, Difference, Leaf, Repairs, compare, walk

# Under the 64 updates that are promised, since a device's fingerprint is read one update later.
SLICES = 60
SMALL_MODEL_BYTES = 256 << 10  # up to here, all is compared at every update
_BYTES_PER_ENTRY = 4 << 10  # as much could be hashed in the time that it takes to find an entry


class Entry(NamedTuple):
    """A tensor or a plain value, or dicts and lists of them."""

    key: Hashable  # the same on every rank
    label: str
    read: Callable[[], Any]
    nbytes: int | None  # or an estimate; None for one that is compared at every update
    is_weight: bool = False  # whether it counts towards the model's size
    may_have_notes: bool = False  # that only some ranks keep in it


class Tensors(Protocol):
    """How a framework's tensors are read."""

    def convert(self, value: Any, first: float, last: float) -> Any:
        """As for `_core.fingerprint`. It may instead begin a fingerprint on the device."""

    def collect(self, waits: bool) -> int:
        """The fingerprint of what `convert` has begun; unless `waits`, before the last call."""

    def as_array(self, value: Any) -> Array | None: ...


class Span(NamedTuple):
    """Of each tensor in the entries, the memory between two shares of it."""

    entries: list[Entry]
    first: float = 0.0
    last: float = 1.0


class Replica:
    """The first check covers all of it, and so does the one after a `reset` on any rank."""

    def __init__(
        self,
        list_entries: Callable[[], list[Entry]],
        ranks: ActiveRanks,
        tensors: Tensors,
        ignored: frozenset[str],
    ) -> None:
        """Keys of dicts that are `ignored` may differ between ranks."""
        self.repairs = Repairs()
        self._list_entries = list_entries
        self.turn = -1  # checks since the entries were listed; -1 if the next covers them all
        self._ranks, self._tensors, self._ignored = ranks, tensors, ignored
        self._entries: list[Entry] = []
        self._keys: list[Hashable] = []
        self._lacking: set[Hashable] = set()  # the keys that some rank does not have
        self._slices: list[list[Span]] = []

    @property
    def is_small(self) -> bool:
        """Whether every check covers all of it."""
        return len(self._slices) == 1

    def reset(self) -> None:
        """For a change of the entries, or of much that they hold. One rank may call it alone."""
        self.turn, self._entries, self._slices = -1, [], []

    def fingerprint(self) -> int:
        """Of what is due. Ranks compare it, and then all call `advance` or all `find`."""
        if self.turn <= 0:
            self._list()
        convert, ignored = self._tensors.convert, self._ignored
        words = [
            _core.fingerprint([entry.read() for entry in entries], first, last, convert, ignored)
            for entries, first, last in self._spans(self.turn)
        ]
        return _core.fingerprint([self.turn, words, self._tensors.collect(waits=self.turn < 0)])

    def advance(self) -> None:
        self.turn = (self.turn + 1) % SLICES
        self.repairs.updates += 1

    def find(self) -> list[Difference]:
        """What differs by more than rounding. Until nothing does, each check covers it all.

        A difference's key is its entry's key, and the path within that entry.
        """
        self._tensors.collect(waits=True)  # or it would still show what is repaired here
        spans = self._spans(self.turn)
        if self.turn >= 0:  # a device's fingerprint was that of the slice before
            spans = spans + self._spans(self.turn - 1 + SLICES)
        due = {entry.key: entry for span in spans for entry in span.entries}
        own = self.turn, list(due)
        if any(each != own for each in self._ranks.gather_objects(own, "what is due").values()):
            due = self._list_together()
        leaves = dict(leaf for entry in due.values() for leaf in self._leaves_of(entry))
        if differences := compare(self._ranks, leaves, self.repairs):
            self.reset()
        else:
            self.advance()
        return differences

    def _list(self) -> None:
        entries = self._list_entries()
        if (keys := [entry.key for entry in entries]) != self._keys:
            self._keys, self._lacking, self.turn = keys, set(), -1
        if self._lacking:
            entries = [entry for entry in entries if entry.key not in self._lacking]
        if entries != self._entries or not self._slices:
            self._entries, self._slices = entries, _cut(entries)

    def _list_together(self) -> dict[Hashable, Entry]:
        """A rank may have seen a module that the others have not, which is then left out."""
        self._list()
        listed = list(map(set, self._ranks.gather_objects(self._keys, "what is listed").values()))
        self._lacking, self.turn = set.union(*listed) - set.intersection(*listed), -1
        self._list()
        return {entry.key: entry for entry in self._entries}

    def _spans(self, turn: int) -> list[Span]:
        return [Span(self._entries)] if turn < 0 else self._slices[turn % len(self._slices)]

    def _leaves_of(self, entry: Entry) -> Iterator[tuple[Hashable, Leaf]]:
        for path, content in walk(entry.read(), self._tensors.as_array, self._ignored):
            within = f"{'.'.join(map(str, path))} of " if path else ""
            yield (entry.key, path), Leaf(within + entry.label, content, entry.may_have_notes)


def _cut(entries: Sequence[Entry]) -> list[list[Span]]:
    """Slices that take about equally long. A large entry is spread over several."""
    if sum(entry.nbytes or 0 for entry in entries if entry.is_weight) <= SMALL_MODEL_BYTES:
        return [[Span(list(entries))]]
    always = [entry for entry in entries if entry.nbytes is None]
    slices = [[Span(always.copy())] for _ in range(SLICES)]
    costs = [(each, each.nbytes + _BYTES_PER_ENTRY) for each in entries if each.nbytes is not None]
    room, end = -(-sum(cost for _, cost in costs) // SLICES), 0
    for entry, cost in costs:
        start, end = end, end + cost
        if cost <= room // 2:
            slices[start // room][0].entries.append(entry)
            continue
        for number in range(start // room, (end - 1) // room + 1):
            first, last = max(number * room, start), min((number + 1) * room, end)
            slices[number].append(Span([entry], (first - start) / cost, (last - start) / cost))
    return slices
