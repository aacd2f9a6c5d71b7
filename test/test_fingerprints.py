"""The fingerprint of nested values, and how a replica is cut into slices."""

import numpy as np
import pytest

from distopt import _core
from distopt.training.replica import SLICES, Entry, _cut


def test_every_instruction_set_gives_the_same_fingerprint():
    data = np.random.default_rng(0).integers(0, 256, 1031, np.uint8)
    seen = []
    for name in _core.instruction_sets():
        _core.use_instruction_set(name)
        seen.append([_core.fingerprint(data[1:end]) for end in (1, 2, 9, 64, 65, 1031)])
    assert len(set(seen[0])) == 6 and seen.count(seen[0]) == len(seen)


@pytest.mark.parametrize("start", [np.zeros(67), np.random.default_rng(0).normal(size=67)])
def test_every_bit_counts(start):
    values = start.astype(np.float32)
    seen, bits = {_core.fingerprint(values)}, values.view(np.uint8)
    for bit in range(8 * len(bits)):
        bits[bit // 8] ^= 1 << bit % 8
        seen.add(_core.fingerprint(values))
        bits[bit // 8] ^= 1 << bit % 8
    assert len(seen) == 8 * len(bits) + 1


def test_order_signs_shapes_and_nesting_count():
    x = np.arange(1, 17, dtype=np.float32)
    tensors = [x, -x, x[::-1].copy(), np.roll(x, 2), x.reshape(4, 4), x.view(np.int32)]
    plain = [
        None,
        0,
        1,
        0.5,
        "a",
        "b",
        [1, 2],
        [2, 1],
        [[1], 2],
        {"a": 1, "b": 2},
        {"a": 2, "b": 1},
    ]
    assert len(set(map(_core.fingerprint, tensors + plain))) == len(tensors + plain)


def test_the_order_of_keys_ignored_keys_and_other_objects_do_not_count():
    endless = []
    endless.append(endless)
    one = {"a": 1, "f": object(), "own": 1, "list": endless}
    other = {"list": endless, "own": 2, "f": print, "a": 1}
    assert _core.fingerprint(one) != _core.fingerprint(other)
    ignored = frozenset(["own"])
    assert _core.fingerprint(one, ignored=ignored) == _core.fingerprint(other, ignored=ignored)


@pytest.mark.parametrize("seed", range(5))
def test_the_slices_cover_every_element(seed):
    random = np.random.default_rng(seed)
    sizes = [300_000, *(10 ** random.uniform(0, 5.5, random.integers(1, 40))).astype(int)]
    arrays = [np.zeros(size, np.uint8) for size in sizes]
    slices = _cut([Entry(i, "", each.view, each.nbytes, True) for i, each in enumerate(arrays)])
    assert len(slices) == SLICES

    def fingerprints():
        spans = [span for spans in slices for span in spans]
        return [_core.fingerprint([e.read() for e in each], *shares) for each, *shares in spans]

    before = fingerprints()
    for array in arrays:
        for position in (0, -1, random.integers(len(array))):
            array[position] = 1
            assert fingerprints() != before
            array[position] = 0
