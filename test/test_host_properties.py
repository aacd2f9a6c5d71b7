"""Seeded host lists, host files and discovery output: valid ones, and damaged ones."""

import random
import re
from collections import Counter

import pytest

from distopt import DistoptError
from distopt.cli import hosts

FORMS = ["{}:{}", "{} : {}", "{} slots={}", "\t{}  SLOTS = {} max_slots=99 "]
NOISE = [*"-_.:=,#;$`'\"\\/* \t\r\n\0\x85\u2028\u0663\u212a", "slots", "0", "9" * 10]


def entries_of(rng):
    names = ["node-1", "10.0.0.7", "a_b.example", "_", "x" * 253]
    return [(rng.choice(names), rng.randint(1, 64)) for _ in range(rng.randint(1, 6))]


def typed(rng, entries):
    return [rng.choice(FORMS).format(*entry) for entry in entries]


def summed(entries):
    slots = Counter()
    for name, count in entries:
        slots[name] += count
    return list(slots.items())


@pytest.fixture
def readers(tmp_path):
    """Each takes lines."""
    listing, script = tmp_path / "hosts", tmp_path / "discover"
    script.write_text(f"#!/bin/sh\nexec cat '{listing}'\n")
    script.chmod(0o755)

    def from_file(read):
        def run(lines):
            listing.write_bytes("\n".join(lines).encode())
            return read()

        return run

    return {
        "list": lambda lines: hosts.parse_hosts(",".join(lines)),
        "file": from_file(lambda: hosts.read_hostfile(str(listing))),
        "discovery": from_file(lambda: hosts.discover(str(script), 1)),
    }


@pytest.mark.parametrize("source", ["list", "file", "discovery"])
def test_any_spelling_gives_each_host_its_slots_in_order(readers, source):
    rng = random.Random(0)
    for _ in range(60):
        entries = entries_of(rng)
        if source == "discovery":  # where a line that is repeated counts once
            entries = list(dict.fromkeys(entries))
        assert list(readers[source](typed(rng, entries)).items()) == summed(entries)


@pytest.mark.parametrize("source", ["list", "file", "discovery"])
def test_damage_is_refused_or_gives_names_that_a_shell_takes_as_text(readers, source):
    rng, outcomes = random.Random(1), Counter()
    for _ in range(150):
        lines = typed(rng, entries_of(rng))
        line, at = rng.randrange(len(lines)), rng.randrange(12)
        lines[line] = lines[line][:at] + rng.choice(NOISE) + lines[line][at + rng.randint(0, 1) :]
        try:
            slots = readers[source](lines)
        except DistoptError as error:
            assert len(str(error)) < 700
            outcomes["refused"] += 1
            continue
        outcomes["read"] += 1
        for name, count in slots.items():
            assert re.fullmatch(r"\w[\w.-]{0,252}", name, re.ASCII) and count >= 1
    assert min(outcomes["read"], outcomes["refused"]) > 10


def test_discovery_is_refused_past_its_limits(readers):
    assert readers["discovery"]([f"a:{hosts.MOST_RANKS}"]) == {"a": hosts.MOST_RANKS}
    with pytest.raises(DistoptError, match="1,048,576 slots"):
        readers["discovery"]([f"a:{hosts.MOST_RANKS + 1}"])
    with pytest.raises(DistoptError, match="over 10 MB"):
        readers["discovery"](["a:1 #".ljust(hosts.LARGEST_FILE_BYTES + 1)])


@pytest.mark.timeout(30)
def test_a_discovery_that_prints_without_end_is_stopped(tmp_path):
    (script := tmp_path / "endless").write_text("#!/bin/sh\nyes a:1\n")
    script.chmod(0o755)
    with pytest.raises(DistoptError, match="over 10 MB"):
        hosts.discover(str(script), 1)
