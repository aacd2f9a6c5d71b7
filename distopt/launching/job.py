"""A job of distopt's own launcher: starts its ranks, is their store, and ends them."""

import contextlib
import math
import queue
import secrets
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distopt.launching import environments, starter
from distopt.launching.hosts import Events, Host, ssh_options
from distopt.launching.output import LAUNCHER, Stream, note
from distopt.launching.signals import CLOSING_SECONDS, Signals
from distopt.world.aborting import ANNOUNCE_ABORT
from distopt.world.settings import read_settings

IS_LOST = "is lost, since ssh or the agent there has ended"

_SECONDS_TO_COMPLAIN = 1
_MOST_EVENTS = 256  # beyond these, ranks that print wait for the reader


@dataclass(frozen=True)
class Failure:
    rank: int
    text: str
    follows_from_others: bool = False


class Job:
    """A method `_on_...` takes each kind of report, from an agent or through it from a rank."""

    def __init__(
        self,
        plan: starter.Plan,
        ranks_on: Mapping[str, int],
        variables: Mapping[str, str],
        streams: Sequence[Stream],
        ssh: Sequence[str] = (),
    ) -> None:
        self.task = ""  # what a rank gets that asks for it
        self.outcomes: dict[int, list[Any]] = {}  # what each has then sent
        self.statuses: dict[int, int] = {}
        self.timed_out = False
        self.signals = Signals(lambda number: self._order_all("signal", number), self._stop)
        self._plan, self._ranks_on, self._streams = plan, ranks_on, streams
        self._size = sum(ranks_on.values())
        self._environment = {
            **environments.for_ranks({**variables, **plan.to_environment()}),
            ANNOUNCE_ABORT: "1",
        }
        if not self._environment.get("DISTOPT_SECRET", "").strip():
            self._environment["DISTOPT_SECRET"] = secrets.token_hex(32)
        settings = read_settings(self._environment)
        self._grace = settings.grace_seconds
        self._ssh = [*ssh_options(settings.timeout_seconds), *ssh]
        self._events = Events(_MOST_EVENTS)
        self._host_of: list[Host] = []
        self._open: list[Host] = []
        self._input: int | None = None
        self._offers: dict[int, Any] = {}
        self._tied: dict[int, bool] = {}  # whether a rank that has joined has yet to leave
        self._failures: list[Failure] = []
        self._start_by = self._stop_at = self._kill_at = math.inf

    @property
    def ranks(self) -> list[int]:
        """The keys of `outcomes` and `statuses` that count, in the order of their ranks."""
        return list(range(self._size))

    def run(self, start_timeout: float = 0, input: int | None = None) -> int:
        """The job's exit status. Whatever ends this call, no rank outlives it."""
        self._start_by = time.monotonic() + (start_timeout or math.inf)
        self._input = input
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._kill_agents)
            for name, count in self._ranks_on.items():
                ranks = range(len(self._host_of), len(self._host_of) + count)
                self._start_agent(name, [_place_of(rank, ranks, self._size) for rank in ranks])
            cleanup.callback(self._close)
            while not self._is_over() and self._kill_at == math.inf:
                self._take_event()
                self._watch()
        return self._status()

    def not_started(self) -> list[int]:
        return sorted(set(range(self._size)).difference(*(one.started for one in self._streams)))

    def first_cause(self) -> Failure | None:
        return min(self._failures, key=lambda failure: failure.follows_from_others, default=None)

    def _start_agent(self, name: str, places: Sequence[Mapping[str, int]]) -> None:
        """Ranks get their places under Horovod's names, which its users' shell scripts read."""
        ranks = range(len(self._host_of), len(self._host_of) + len(places))
        host = Host(name, ranks, self._ssh, environments.for_ranks({}), self._input)
        self._host_of += [host] * len(places)
        own = [
            [rank, {f"HOROVOD_{key}": str(value) for key, value in place.items()}]
            for rank, place in zip(ranks, places, strict=True)
        ]
        host.start(starter.command(), self._environment, own, self._events)
        self._open.append(host)  # only now, since a signal's order must not be its first

    def _is_over(self) -> bool:
        return len(self.statuses) == self._size

    def _take_event(self) -> None:
        with contextlib.suppress(queue.Empty):
            kind, rank, *values = self._events.get(timeout=0.05)
            getattr(self, f"_on_{kind}")(rank, *values)
        for stream in self._streams:
            stream.show_half_lines()

    def _watch(self) -> None:
        now = time.monotonic()
        if now > self._start_by:
            self._start_by, self.timed_out = math.inf, bool(self.not_started())
        if (
            now > self._stop_at
            or self.timed_out
            or (self.signals.status and self.not_started())
            or any(stream.tells_of_abort or not stream.has_reader for stream in self._streams)
        ):
            self._stop()

    def _stop(self) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + CLOSING_SECONDS)
        for host in self._open:
            host.stop()

    def _close(self) -> None:
        self._stop()
        # An ssh that stays behind for later logins keeps its pipe open.
        while self._open and time.monotonic() < self._kill_at:
            if self._events.empty() and all(host.has_ended() for host in self._open):
                self._kill_at = min(self._kill_at, time.monotonic() + 0.2)
            self._take_event()
        for stream in self._streams:
            stream.close()

    def _kill_agents(self) -> None:
        for host in dict.fromkeys(self._host_of):
            host.kill()

    def _order_all(self, kind: str, value: Any) -> None:
        for host in self._open:
            host.order(kind, value, None)

    def _on_output(self, rank: int, stream: int, text: str) -> None:
        self._streams[stream].add(rank, text.encode("latin-1"))

    def _on_said(self, _: int, text: bytes) -> None:
        self._streams[1].add(LAUNCHER, text)

    def _on_offer(self, rank: int, value: Any) -> None:
        if self._tied.get(rank):
            problem = f"Another process has joined as rank {rank} already. Call init() in it alone."
            return self._host_of[rank].order("answer", problem, rank)
        self._offers[rank] = value
        self._answer_offers()

    def _answer_offers(self) -> None:
        if self._offers and len(self._offers) == self._size:
            self._order_all("answer", [self._offers.pop(rank) for rank in range(self._size)])
        elif self.statuses:
            problem = f"Rank {next(iter(self.statuses))} has ended before it called init()."
            for rank in list(self._offers):
                del self._offers[rank]
                self._host_of[rank].order("answer", f"{problem} Look at its output.", rank)

    def _on_task(self, rank: int) -> None:
        self._host_of[rank].order("answer", self.task, rank)

    def _on_outcome(self, rank: int, *outcome: Any) -> None:
        self.outcomes[rank] = list(outcome)

    def _on_tied(self, rank: int) -> None:
        self._tied[rank] = True

    def _on_untied(self, rank: int) -> None:
        self._tied[rank] = False

    def _on_failed(self, rank: int, text: str, follows_from_others: bool) -> None:
        self._failures.append(Failure(rank, f"{self._name(rank)} {text}", follows_from_others))

    def _on_ended(self, rank: int, status: int) -> None:
        if self._kill_at < math.inf:  # by the launcher's own hand
            return
        has_vanished = status < 0 or self._tied.get(rank, False)
        what = starter.describe_end(status) if has_vanished else f"exited with status {status}"
        self._lose(rank, 128 - status if status < 0 else status or has_vanished, what)
        if has_vanished and not self.signals.status:
            note(f"{self._name(rank)} {what}. The other ranks have {self._grace:g} s to end.")

    def _on_gone(self, first_rank: int) -> None:
        self._open.remove(host := self._host_of[first_rank])
        for rank in host.ranks:
            if rank not in self.statuses and self._kill_at == math.inf:
                self._lose(rank, 1, IS_LOST)

    def _lose(self, rank: int, status: int, what: str) -> None:
        self.statuses[rank] = int(status)
        self._answer_offers()
        if status:
            if all(failure.rank != rank for failure in self._failures):
                self._on_failed(rank, what, False)
            # Ranks that were sent a signal take as long as they need.
            if not self.signals.status:
                # Until one has joined the job, none has anything to save.
                grace = self._grace if self._tied else min(self._grace, _SECONDS_TO_COMPLAIN)
                self._stop_at = min(self._stop_at, time.monotonic() + grace)

    def _name(self, rank: int) -> str:
        host = self._host_of[rank]
        return f"rank {rank} on {socket.gethostname() if host.is_local else host.name}"

    def _status(self) -> int:
        if not all(stream.has_reader for stream in self._streams):
            return 128 + signal.SIGPIPE
        if {self.statuses.get(rank) for rank in self.ranks} == {0}:
            return 0
        if self.signals.status:
            return self.signals.status
        cause = self.first_cause()
        return (cause and self.statuses.get(cause.rank)) or 1


def _place_of(rank: int, on_host: range, size: int) -> dict[str, int]:
    return {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank - on_host[0], "LOCAL_SIZE": len(on_host)}
