"""The slow path of the replica's check: finds what differs between ranks, and by how much.

A difference of rounding size, such as mixed hardware makes, is repaired from the first rank.
"""

import enum
import functools
import math
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from distopt import _core
from distopt.base.errors import MismatchError
from distopt.base.wording import abridged
from distopt.training.active import ActiveRanks, Table

FLOAT32_EPSILON = 2.0**-23
# A tensor may round differently in every update until its turn comes again.
_ROUNDINGS = 64
# A weight that crosses zero carries the rounding of its updates, which are about this large.
_LEAST_SCALE = 1e-3
_DEEPEST = 8  # as in csrc/bindings/fingerprints.cpp
_MOST_RANKS_NAMED = 8
_CONTEXT = "what differs"


class Array(NamedTuple):
    """A framework's tensor. 16-bit floats are read and written as float32."""

    read: Callable[[], Table]
    write: Callable[[Table], object]
    epsilon: float  # of its own type; 0 for integers


class Plain(NamedTuple):
    """A number, a string or None."""

    value: Any
    write: Callable[[Any], object]


class Leaf(NamedTuple):
    label: str  # such as "the weight '0.bias'"
    content: Array | Plain
    may_be_missing: bool = False  # on some ranks, as a note that one rank keeps is


class Difference(NamedTuple):
    key: Hashable
    label: str
    ranks: list[int]  # that differ from `first_rank`
    first_rank: int
    detail: str


class Repairs:
    """Keeps a drift that is small in each update from passing as rounding for ever.

    A tensor may be off by a few dozen roundings at once, but by no more than one for each update.
    """

    def __init__(self) -> None:
        self.updates = 0
        self._spent: dict[Hashable, float] = {}  # as the update by which it is paid off

    def allow(self, key: Hashable, roundings: float) -> bool:
        spent = max(self._spent.pop(key, 0.0), self.updates) + roundings
        if is_allowed := spent <= self.updates + _ROUNDINGS:
            self._spent[key] = spent
        return is_allowed


class _Digest(NamedTuple):
    form: str
    fingerprint: int


def walk(
    value: Any,
    as_array: Callable[[Any], Array | None],
    ignored: frozenset[str] = frozenset(),
    path: tuple[str | int, ...] = (),
    write: Callable[[Any], object] = lambda _: None,
) -> Iterator[tuple[tuple[str | int, ...], Array | Plain]]:
    """What `_core.fingerprint` reads of a value, with the keys and indices that lead there."""
    if len(path) >= _DEEPEST:
        return
    if value is None or isinstance(value, numbers.Real | str):
        yield path, Plain(value, write)
    elif isinstance(value, enum.Enum):
        yield path, Plain(value.name, lambda _: None)
    elif isinstance(value, dict | list):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if isinstance(key, str | int) and key not in ignored:
                store = functools.partial(value.__setitem__, key)
                yield from walk(item, as_array, ignored, (*path, key), store)
    elif isinstance(value, tuple):
        items = list(value)

        def replace(index: int, item: Any) -> None:
            items[index] = item
            write(tuple(items))

        for index, item in enumerate(value):
            store = functools.partial(replace, index)
            yield from walk(item, as_array, ignored, (*path, index), store)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        epsilon = float(np.finfo(value.dtype).eps) if value.dtype.kind in "fc" else 0.0
        yield path, Array(value.view, functools.partial(np.copyto, value), epsilon)
    elif array := as_array(value):
        yield path, array


def compare(
    ranks: ActiveRanks, leaves: Mapping[Hashable, Leaf], repairs: Repairs
) -> list[Difference]:
    """All ranks call this, and get the same list, of what is beyond repair. Keys are pickled."""
    own = {
        key: ((leaf.label, leaf.may_be_missing), _digest(leaf.content))
        for key, leaf in leaves.items()
    }
    by_rank = ranks.gather_objects(own, _CONTEXT)
    first = min(by_rank)
    labels = {key: label for each in by_rank.values() for key, (label, _) in each.items()}
    found: dict[Hashable, Difference] = {}
    gaps: dict[Hashable, float] = {}
    for key, (label, may_be_missing) in labels.items():
        digests = {rank: each[key][1] if key in each else ... for rank, each in by_rank.items()}
        wanted: Any = digests[first]
        if may_be_missing and ... in digests.values():
            continue
        if not (others := [rank for rank in digests if not _is_same(digests[rank], wanted)]):
            continue
        if isinstance(wanted, _Digest) and all(_is_like(digests[r], wanted) for r in others):
            array = leaves[key].content
            assert isinstance(array, Array)
            gaps[key] = _measure_and_repair(
                ranks, first, array, functools.partial(repairs.allow, key)
            )
            found[key] = Difference(key, label, others, first, "")
        elif far := [rank for rank in others if not _is_close(digests[rank], wanted)]:
            detail = f"it is {_describe(wanted)} on rank {first}"
            detail += f" and {_describe(digests[far[0]])} on rank {far[0]}"
            found[key] = Difference(key, label, far, first, detail)
        elif ranks.own_rank in others:
            leaves[key].content.write(wanted)
    all_gaps = ranks.gather_objects(gaps, _CONTEXT) if gaps else {}
    for key in gaps:
        if far := [rank for rank, each in all_gaps.items() if each[key]]:
            detail = f"by up to {max(each[key] for each in all_gaps.values()):.3g}"
            found[key] = found[key]._replace(ranks=far, detail=detail)
        else:
            del found[key]
    return list(found.values())


def mismatch(differences: Sequence[Difference], causes: str, remedy: str) -> MismatchError:
    """Names the first difference in full. `causes` and `remedy` are whole sentences."""
    first, *others = differences
    ranks = ", ".join(map(str, first.ranks[:_MOST_RANKS_NAMED]))
    ranks += " and others" if len(first.ranks) > _MOST_RANKS_NAMED else ""
    also = abridged([each.label for each in others], 3)
    return MismatchError(
        f"The ranks are no longer training one model: {first.label} differs between rank "
        f"{first.first_rank} and rank{'s' * (len(first.ranks) > 1)} {ranks} ({first.detail}). "
        f"{f'Also different: {also}. ' if others else ''}This update was not applied. "
        f"{causes} {remedy}"
    )


def _digest(content: Array | Plain) -> Any:
    if isinstance(content, Plain):
        # A subclass, such as an enum, might not unpickle on the other ranks.
        kinds = ((str, str), (bool, bool), (numbers.Integral, int), (numbers.Real, float))
        value: Any = content.value
        plain: Any = next((plain for kind, plain in kinds if isinstance(value, kind)), None)
        return plain and plain(value)
    values = np.asarray(content.read(), order="C")
    form = f"a tensor of shape {values.shape} and type {values.dtype}"
    return _Digest(form, _core.fingerprint(values))


def _is_same(one: Any, other: Any) -> bool:
    return bool(one == other or (one != one and other != other))


def _is_like(one: Any, other: _Digest) -> bool:
    return isinstance(one, _Digest) and one.form == other.form


def _is_close(one: Any, other: Any) -> bool:
    are_floats = isinstance(one, float) and isinstance(other, float)
    return are_floats and math.isclose(one, other, rel_tol=4 * FLOAT32_EPSILON)


def _describe(digest: Any) -> str:
    if isinstance(digest, _Digest):
        return digest.form
    return "missing" if digest is ... else f"{digest!r:.100}"


def _measure_and_repair(
    ranks: ActiveRanks, first: int, array: Array, allow: Callable[[float], bool]
) -> float:
    """The greatest difference from the first rank's values, or 0 if it was of rounding size."""
    own = array.read()
    wanted = ranks.take_from(first, own, _CONTEXT)
    with np.errstate(all="ignore"):
        differs = (own != wanted) & ((own == own) | (wanted == wanted))
        precise = np.result_type(own, np.float64)
        theirs = wanted[differs].astype(precise)
        gaps = np.nan_to_num(abs(own[differs] - theirs), nan=math.inf, posinf=math.inf)
    if not array.epsilon:
        return max(float(gaps.max()), 1.0) if gaps.size else 0.0
    scale = float(np.max(abs(wanted), initial=_LEAST_SCALE, where=np.isfinite(wanted)))
    # 16-bit weights are updated in float32, and may then be rounded the other way.
    excess = np.max(gaps - 2 * array.epsilon * np.nan_to_num(abs(theirs), posinf=0), initial=0)
    if not allow(excess / (min(array.epsilon, FLOAT32_EPSILON) * scale)):
        return float(gaps.max())
    if ranks.own_rank != first:
        array.write(wanted)
    return 0.0
