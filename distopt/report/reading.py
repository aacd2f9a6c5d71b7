"""Reads a timeline's file, also one that ends in the middle of a write."""

import bisect
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from distopt.base.errors import DistoptError

LARGEST_FILE_BYTES = 500_000_000
_LARGEST_NUMBER = 2**63
_MICROSECOND = 1e-6
_OPENING, _SEPARATOR, _CLOSING = map(re.compile, (r"\s*\[\s*", r"\s*,?\s*", r"\]\s*\Z"))
_REMEDY = "Give the file that DISTOPT_TIMELINE or start_timeline() wrote, as it was written."


@dataclass(slots=True)
class Call:
    """One rank's part in a collective. Times are in seconds, by that rank's clock."""

    rank: int
    process_set: int
    tensor: str
    nbytes: int
    outcome: str
    is_external: bool  # NCCL or Gloo moves its data, unseen
    submitted: float
    begun: float  # once the calls before it had ended
    agreed: float
    done: float
    blocked: float | None  # the last part of that, in which the program waited


@dataclass
class Timeline:
    calls: dict[int, list[Call]] = field(default_factory=dict)  # by rank, as they began
    hosts: dict[int, str] = field(default_factory=dict)
    dropped: int = 0
    untimed: set[int] = field(default_factory=set)  # ranks whose first calls all have the time 0
    is_cut_short: bool = False


def read_timeline(path: Path) -> Timeline:
    timeline = Timeline()
    rows: dict[tuple[int, int], list[Call]] = defaultdict(list)
    transfers = []
    for number, event in enumerate(_events_in(_text_of(path), timeline), 1):
        try:
            if event["ph"] == "M":
                _read_label(event, timeline)
            elif event.get("cat") == "wait":
                call = _call_of(event)
                rows[call.rank, call.process_set].append(call)
            elif event.get("cat") == "transfer":
                transfers.append((_row_of(event), *_span_of(event)))
        except (KeyError, TypeError, ValueError) as error:
            fault = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise DistoptError(f"Event {number} is not distopt's: {fault}. {_REMEDY}") from None
    if not rows:
        raise DistoptError(
            "It holds none of distopt's collectives. Record some steps with DISTOPT_TIMELINE, or "
            "between start_timeline() and stop_timeline()."
        )
    begun = attrgetter("begun")
    for calls in rows.values():
        calls.sort(key=begun)
    for row, start, end in transfers:
        if position := bisect.bisect_right(rows[row], start, key=begun):
            call = rows[row][position - 1]
            call.done = max(call.done, end)
    for (rank, _), calls in sorted(rows.items()):
        if calls:
            timeline.calls.setdefault(rank, []).extend(calls)
    for rank, calls in timeline.calls.items():
        calls.sort(key=begun)
        if not calls[0].done:
            timeline.untimed.add(rank)
    return timeline


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            is_too_large = path.stat().st_size > LARGEST_FILE_BYTES
            data = b"" if is_too_large else file.read(LARGEST_FILE_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise DistoptError(f"It cannot be read: {error.strerror}. {_REMEDY}") from None
    if is_too_large or len(data) > LARGEST_FILE_BYTES:
        raise DistoptError(
            f"It is larger than the limit of {LARGEST_FILE_BYTES // 10**6} MB. Record fewer steps, "
            "between start_timeline() and stop_timeline()."
        )
    return data.decode(json.detect_encoding(data), "replace")


def _events_in(text: str, timeline: Timeline) -> Iterator[dict[str, Any]]:
    """One at a time, since all together take ten times the file's size."""
    if not (gap := _OPENING.match(text)):
        raise DistoptError(f"It is not a list of events in JSON. {_REMEDY}")
    decoder = json.JSONDecoder()
    while gap and not _CLOSING.match(text, start := gap.end()):
        try:
            event, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            # A job that is killed while it writes leaves a part of one event.
            if text.count('"ph"', start) <= 1:
                timeline.is_cut_short = True
                return
            event = None
        if not isinstance(event, dict):
            line = text.count("\n", 0, start) + 1
            raise DistoptError(f"What starts on line {line} is not an event in JSON. {_REMEDY}")
        yield event
        gap = _SEPARATOR.match(text, end)


def _read_label(event: dict[str, Any], timeline: Timeline) -> None:
    if event["name"] == "process_name":
        timeline.hosts[_count(event, "pid")] = _text(event["args"], "name").partition(" on ")[2]
    elif event["name"] == "dropped":
        timeline.dropped += _count(event["args"], "collectives")


def _call_of(event: dict[str, Any]) -> Call:
    details = event["args"]
    begun, agreed = _span_of(event)
    return Call(
        *_row_of(event),
        tensor=_text(details, "tensor"),
        nbytes=_count(details, "bytes"),
        outcome=_text(details, "outcome"),
        is_external=details.get("external") is True,
        submitted=begun - _seconds(details, "queued_us"),
        begun=begun,
        agreed=agreed,
        done=agreed,
        blocked=_seconds(details, "blocked_us") if "blocked_us" in details else None,
    )


def _row_of(event: dict[str, Any]) -> tuple[int, int]:
    return _count(event, "pid"), _count(event, "tid")


def _span_of(event: dict[str, Any]) -> tuple[float, float]:
    start = _seconds(event, "ts")
    return start, start + _seconds(event, "dur")


def _seconds(fields: dict[str, Any], name: str) -> float:
    return _number(fields, name) * _MICROSECOND


def _count(fields: dict[str, Any], name: str) -> int:
    if (value := _number(fields, name)) % 1:
        raise ValueError(f"{name!r} must be a whole number, not {value}")
    return int(value)


def _number(fields: dict[str, Any], name: str) -> float:
    value: float = fields[name]
    if type(value) not in (int, float) or not 0 <= value < _LARGEST_NUMBER:
        raise ValueError(f"{name!r} must be a number from 0 to 2**63, not {value!a:.40}")
    return value


def _text(fields: dict[str, Any], name: str) -> str:
    if not isinstance(value := fields[name], str):
        raise ValueError(f"{name!r} must be text, not {value!a:.40}")
    return sys.intern(value)
