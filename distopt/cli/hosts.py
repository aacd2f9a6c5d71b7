"""Reads `-H`, host files and what a discovery script prints, into the slots of each host."""

import functools
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from distopt.base.errors import DistoptError
from distopt.launching.hosts import kill_with_descendants
from distopt.world.elastic.bounds import COOLDOWN_SECONDS, Bounds, Pool
from distopt.world.membership import MOST_RANKS

LARGEST_FILE_BYTES = 10_000_000
LONGEST_DISCOVERY_SECONDS = 60

# Launchers hand names to ssh and to shells, so none may look like an option or hold their syntax.
_NAME = r"[a-z0-9_][a-z0-9_.-]{0,252}"
_ENTRY = re.compile(
    rf"(?P<name>{_NAME})"
    r"(?:(?: ?: ?| slots ?= ?)(?P<slots>[0-9]{1,9}))?"
    r"(?: max[_-]slots ?= ?[0-9]+)?",
    re.ASCII | re.IGNORECASE,
)


def place(hosts: str | None, hostfile: str | None, size: int | None) -> dict[str, int]:
    """The ranks on each host, by default as many as it has slots. Empty if no host is given."""
    if hosts is None and hostfile is None:
        return {}
    slots = read_hostfile(hostfile or "") if hosts is None else parse_hosts(hosts)
    return fill(slots, size or min(sum(slots.values()), MOST_RANKS))


def pool_of(
    bounds: Bounds,
    hosts: str | None,
    hostfile: str | None,
    script: str | None,
    slots_per_host: int | None,
    cooldown: Sequence[float] | None,
) -> Pool:
    """For an elastic job. It runs the script once, so that a wrong one is an error."""
    if script is not None:
        again = functools.partial(discover, script, slots_per_host or 1)
        return Pool(again(), again, cooldown or COOLDOWN_SECONDS)
    slots = place(hosts, hostfile, None) or {"localhost": bounds.max_np}
    fill(slots, bounds.np)
    return Pool(slots, None, cooldown or COOLDOWN_SECONDS)


def key_file(path: str | None) -> Path | None:
    if path is None:
        return None
    key = Path(os.path.abspath(os.path.expanduser(path)))
    if not key.is_file() or not os.access(key, os.R_OK):
        raise DistoptError(f"ssh's key {str(key)!r} is not a file that you can read.")
    return key


def ssh_words(port: int | None, key: Path | None) -> list[str]:
    return ([] if port is None else ["-p", str(port)]) + ([] if key is None else ["-i", str(key)])


def discover(script: str, slots_per_host: int) -> dict[str, int]:
    """It may print no host at all. A line that it repeats counts once."""
    try:
        output = _output_of(os.path.abspath(os.path.expanduser(script)))
    except OSError as error:
        raise DistoptError(
            f"cannot run {script!r}: {error.strerror}. It must be an executable file, with "
            "Unix line ends, whose first line is such as `#!/bin/sh`."
        ) from error
    except subprocess.SubprocessError as error:
        raise DistoptError(f"the host discovery has failed: {error}") from error
    lines = _lines_of(output, f"the output of {script!r}")
    distinct = {" ".join(text.lower().split()): (place, text) for place, text in lines}
    return _add_up(distinct.values(), slots_per_host)


def _output_of(script: str) -> bytes:
    """Through a file, since what the script leaves running would keep a pipe open."""
    deadline = time.monotonic() + LONGEST_DISCOVERY_SECONDS
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen([script], stdin=subprocess.DEVNULL, stdout=output) as process,
    ):
        try:
            while (
                process.poll() is None and os.fstat(output.fileno()).st_size <= LARGEST_FILE_BYTES
            ):
                if time.monotonic() > deadline:
                    raise subprocess.TimeoutExpired(script, LONGEST_DISCOVERY_SECONDS)
                time.sleep(0.005)
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, script)
        finally:
            kill_with_descendants(process)
        output.seek(0)
        return output.read(LARGEST_FILE_BYTES + 1)


def parse_hosts(text: str) -> dict[str, int]:
    entries = enumerate(text.split(","), 1)
    return _some(_add_up((f"entry {number} of -H", entry) for number, entry in entries), "-H")


def read_hostfile(path: str) -> dict[str, int]:
    source = f"the host file {path!r}"
    try:
        with open(path, "rb") as file:
            content = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise DistoptError(f"cannot read {source}: {error.strerror}.") from error
    return _some(_add_up(_lines_of(content, source)), source)


def _lines_of(content: bytes, source: str) -> Iterable[tuple[str, str]]:
    if len(content) > LARGEST_FILE_BYTES:
        raise DistoptError(f"{source} is over 10 MB. It should have one short line for each host.")
    # Only comments can hold more than ASCII. Files that were joined have a BOM in the middle.
    text = content.decode("utf-8", "replace").replace("\ufeff", "")
    if "\0" in text:
        raise DistoptError(f"{source} has NUL characters, as UTF-16 does. Save it as UTF-8.")
    lines = enumerate(re.split(r"\r{0,2}\n|\r", text), 1)
    return ((f"line {number} of {source}", line.partition("#")[0]) for number, line in lines)


def fill(slots: dict[str, int], size: int) -> dict[str, int]:
    """The number of ranks on each host that gets any. Hosts fill up in their order."""
    if size > sum(slots.values()):
        raise DistoptError(
            f"-np asks for {size} ranks, but the hosts have {sum(slots.values())} slots. "
            "Lower -np, or give the hosts more, as in `host:4`."
        )
    ranks = {}
    for host, count in slots.items():
        if size > 0:
            ranks[host] = min(count, size)
        size -= count
    return ranks


def _add_up(entries: Iterable[tuple[str, str]], default: int = 1) -> dict[str, int]:
    """A host that is named again gets more slots, as in the node files of schedulers."""
    slots: dict[str, int] = {}
    spellings: dict[str, str] = {}
    for place, text in entries:
        if not (entry := " ".join(text.split())):
            continue
        match = _ENTRY.fullmatch(entry)
        if not match or not 1 <= (count := int(match["slots"] or default)) <= MOST_RANKS:
            raise DistoptError(
                f"{place} is {entry[:80]!r}. Write `host:2` or `host slots=2`, with 1 to "
                f"{MOST_RANKS:,} slots. A name has letters, digits, `_`, `.` and `-`, and starts "
                "with neither of the last two."
            )
        name = spellings.setdefault(match["name"].lower(), match["name"])
        slots[name] = slots.get(name, 0) + count
    return slots


def _some(slots: dict[str, int], source: str) -> dict[str, int]:
    if not slots:
        raise DistoptError(f"{source} names no host. Write `host:2` or `host slots=2` for each.")
    return slots
