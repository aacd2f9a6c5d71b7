"""Reads `-H` and host files, into the number of slots of each host."""

import re
from collections.abc import Iterable

from distopt.base.errors import DistoptError

LARGEST_FILE_BYTES = 10_000_000
MOST_RANKS = 1_000_000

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


def parse_hosts(text: str) -> dict[str, int]:
    entries = enumerate(text.split(","), 1)
    return _add_up(((f"entry {number} of -H", entry) for number, entry in entries), "-H")


def read_hostfile(path: str) -> dict[str, int]:
    source = f"the host file {path!r}"
    try:
        with open(path, "rb") as file:
            content = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise DistoptError(f"cannot read {source}: {error.strerror}.") from error
    if len(content) > LARGEST_FILE_BYTES:
        raise DistoptError(f"{source} is over 10 MB. It should have one short line for each host.")
    # Only comments can hold more than ASCII. Files that were joined have a BOM in the middle.
    text = content.decode("utf-8", "replace").replace("\ufeff", "")
    if "\0" in text:
        raise DistoptError(f"{source} has NUL characters, as UTF-16 does. Save it as UTF-8.")
    lines = enumerate(re.split(r"\r{0,2}\n|\r", text), 1)
    entries = ((f"line {number} of {source}", line.partition("#")[0]) for number, line in lines)
    return _add_up(entries, source)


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


def _add_up(entries: Iterable[tuple[str, str]], source: str) -> dict[str, int]:
    """A host that is named again gets more slots, as in the node files of schedulers."""
    slots: dict[str, int] = {}
    spellings: dict[str, str] = {}
    for place, text in entries:
        if not (entry := " ".join(text.split())):
            continue
        match = _ENTRY.fullmatch(entry)
        if not match or not 1 <= (count := int(match["slots"] or 1)) <= MOST_RANKS:
            raise DistoptError(
                f"{place} is {entry[:80]!r}. Write `host:2` or `host slots=2`, with 1 to "
                f"{MOST_RANKS:,} slots. A name has letters, digits, `_`, `.` and `-`, and starts "
                "with neither of the last two."
            )
        name = spellings.setdefault(match["name"].lower(), match["name"])
        slots[name] = slots.get(name, 0) + count
    if not slots:
        raise DistoptError(f"{source} names no host. Write `host:2` or `host slots=2` for each.")
    return slots
