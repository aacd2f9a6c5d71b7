"""Decides which workers make each generation. It runs in the launcher, which no loss touches.

A worker is a process, known by a number that is never used again. Workers ask, and ask again until
they get an answer; the coordinator never calls them. Questions and answers are JSON.
"""

import itertools
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distopt.world.elastic.bounds import Bounds
from distopt.world.settings import DROP_SECONDS

NO_COMMIT = -1
DROPPED = "dropped"  # the answer to every question of a worker that is not in the job any more
_ASIDES = ("beat", "late")  # questions that a worker asks while it waits for another answer
_MOST_LOSSES_WITHOUT_PROGRESS = 10
_DROPS_WHILE_NONE_WAITS = 10
_LONGEST_TICK_SECONDS = 0.5  # a launcher that was itself held up must not take all for silent


class Drop(NamedTuple):
    """A worker that the launcher is to kill."""

    worker: int
    reason: str
    blames_host: bool


class _Arrival(NamedTuple):
    commit: int
    unreachable: list[int]  # ranks of the last generation
    is_stopping: bool


@dataclass
class _Worker:
    host: str
    slot: int
    slots: int
    heard: float | None = None  # None while it starts
    is_exiting: bool = False
    is_kept_waiting: bool = False  # its last question has had no answer
    is_past_init: bool = False
    is_dismissed: bool = False
    arrival: _Arrival | None = None  # while it waits for the next generation


@dataclass
class _Generation:
    number: int = 0
    members: list[int] = field(default_factory=list)  # by rank, also those lost since
    commit: int = NO_COMMIT  # the highest before it
    failure: str | None = None  # if it is formed only to save
    ended_by: int | None = None  # the rank that was lost, or has left it
    offers: dict[int, dict[int, Any]] = field(default_factory=dict)  # by round and rank
    finished: dict[int, set[int]] = field(default_factory=dict)  # by call of the function

    def __post_init__(self) -> None:
        self.rank_of = {worker: rank for rank, worker in enumerate(self.members)}


class Coordinator:
    def __init__(
        self,
        bounds: Bounds,
        drop_seconds: float = DROP_SECONDS,
    ) -> None:
        self.is_open = True  # to newcomers
        self.failure: str | None = None  # once no generation can follow
        self._bounds, self._drop_seconds = bounds, drop_seconds
        self._workers: dict[int, _Worker] = {}
        self._generation = _Generation()
        self._commit = NO_COMMIT
        self._drops: list[Drop] = []
        self._fruitless = 0  # generations in a row that made no commit
        self._now, self._last_tick = 0.0, time.monotonic()
        self._short_since: float | None = None
        self._has_news = False

    # For the launcher

    @property
    def generation(self) -> int:
        return self._generation.number

    @property
    def members(self) -> list[int]:
        """The workers of the last generation by rank, with those that have ended since."""
        return self._generation.members

    @property
    def has_committed(self) -> bool:
        """Whether the last generation has, so that its members are known to reach each other."""
        return self._commit > self._generation.commit

    def add(self, worker: int, host: str, slots: int) -> int:
        """Returns its slot on that host, which is its local rank for life."""
        taken = {each.slot for each in self._workers.values() if each.host == host}
        slot = next(itertools.filterfalse(taken.__contains__, itertools.count()))
        self._workers[worker] = _Worker(host, slot, max(slots, slot + 1))
        return slot

    def lose(self, worker: int) -> None:
        """The job can go on without it."""
        if self._workers.pop(worker, None):
            self._end_generation_by(worker)

    def end(self, worker: int) -> None:
        """Its script has ended, well or badly. Unless it is a newcomer, so does the job."""
        if self._workers.pop(worker, None) and (worker in self.members or not self.generation):
            self.failure = self.failure or f"Worker {worker} has ended. Look at its output."
            self.close()

    def excuse(self, worker: int) -> None:
        """It is exiting, and may fall silent for long."""
        if own := self._workers.get(worker):
            own.is_exiting, own.is_kept_waiting, own.arrival = True, False, None

    def dismiss(self, worker: int) -> None:
        """It is dropped at the next commit, once another worker holds the state."""
        if worker in self._workers and worker not in self._generation.rank_of:
            self._drop(worker, "is no longer listed")
        elif worker in self._workers:
            self._workers[worker].is_dismissed = True

    def retain(self, worker: int) -> None:
        """Takes back a dismissal, if it is not too late."""
        if worker in self._workers:
            self._workers[worker].is_dismissed = False

    def close(self) -> None:
        self.is_open = False
        for worker in self._workers.keys() - set(self.members):
            self._drop(worker, "")

    def tick(self) -> list[Drop]:
        """Call this several times a second."""
        before, self._last_tick = self._last_tick, time.monotonic()
        self._now += min(self._last_tick - before, _LONGEST_TICK_SECONDS)
        self._drop_the_silent()
        self._try_to_form()
        drops, self._drops = self._drops, []
        return drops

    # For the workers

    def answer(self, worker: int, kind: str, *values: Any) -> Any:
        """None means: ask again."""
        if worker not in self._workers:
            return DROPPED
        own = self._workers[worker]
        own.heard, answer = self._now, getattr(self, f"_on_{kind}")(worker, *values)
        own.is_kept_waiting = own.is_kept_waiting if kind in _ASIDES else answer is None
        return answer

    def _on_beat(self, worker: int, commit: int) -> dict[str, Any]:
        self._commit = max(self._commit, commit)
        now = self._generation
        return {"generation": now.number, "ended_by": now.ended_by, "has_news": self._has_news}

    def _on_late(self, worker: int) -> dict[str, Any]:
        """The members that a member waits for, and how many workers wait if the job lacks some."""
        workers, members = self._workers, self.members if worker in self.members else []
        # One that has fallen silent will be dropped instead.
        busy = [w for w in members if w in workers and not workers[w].is_kept_waiting]
        late = [w for w in busy if (workers[w].heard or 0) > self._now - _LONGEST_TICK_SECONDS]
        waiting = [w for w, each in workers.items() if each.arrival]
        is_short = self._short_since is not None and waiting[:1] == [worker]
        return {"late": late, "waiting": len(waiting) if is_short else 0}

    def _on_found(self, worker: int) -> dict[str, Any] | None:
        """From `init()`. Only while no worker is further do they start the job together."""
        own = self._workers[worker]
        is_late = any(each.is_past_init for each in self._workers.values())
        if is_late and worker not in self._generation.rank_of:
            own.is_past_init = True
            rank = max(1, len(self._workers.keys() & set(self.members)))
            return {"rank": rank, "size": rank + 1, "slot": own.slot, "slots": own.slots}
        return self._on_join(worker, 0, NO_COMMIT, [], False)

    def _on_join(
        self, worker: int, last: int, commit: int, unreachable: list[int], is_stopping: bool
    ) -> dict[str, Any] | None:
        own = self._workers[worker]
        if self.failure:
            return {"failure": self.failure}
        if worker not in self._generation.rank_of or last == self.generation:
            is_first = own.arrival is None
            own.arrival = _Arrival(commit, unreachable, is_stopping)
            self._commit = max(self._commit, commit)
            self._end_generation_by(worker)
            if is_first:
                self._try_to_form()
        now = self._generation
        if worker not in now.rank_of or last == now.number:
            return None
        place = {"rank": now.rank_of[worker], "size": len(now.members)}
        about = {"generation": now.number, "commit": now.commit, "failure": now.failure}
        return {**place, "slot": own.slot, "slots": own.slots, **about}

    def _on_offer(self, worker: int, round: int, value: Any) -> list[Any] | bool | None:
        """An allgather, by which the generation connects. False once it has ended."""
        now = self._generation
        if now.ended_by is not None or self.failure:
            return False
        (offers := now.offers.setdefault(round, {}))[now.rank_of[worker]] = value
        size = len(now.members)
        return [offers[rank] for rank in range(size)] if len(offers) == size else None

    def _on_finish(self, worker: int, call: int) -> bool | None:
        """Whether all have finished. They get the same answer, whoever is lost meanwhile."""
        now = self._generation
        finished = now.finished.setdefault(call, set())
        if now.ended_by is None:
            finished.add(worker)
        if len(finished) == len(now.members):
            self.close()
            return True
        return None if now.ended_by is None and not self.failure else False

    # Forming a generation

    def _try_to_form(self) -> None:
        workers, members = self._workers, [w for w in self.members if w in self._workers]
        is_training = any(workers[member].arrival is None for member in members)
        stays = any(not workers[member].is_dismissed for member in members)
        self._has_news = any(
            each.arrival or (each.is_dismissed and stays) for each in workers.values()
        )
        if is_training or self.failure or not (members or self.is_open):
            return
        self._drop_cut_off_host()
        # Of those with the last commit the longest-serving come first, so rank 0 seldom changes.
        waiting = {w: a for w in (*members, *workers) if w in workers and (a := workers[w].arrival)}
        holders = [w for w, arrival in waiting.items() if arrival.commit > NO_COMMIT]
        if any(not workers[holder].is_dismissed for holder in holders):
            for worker in [w for w in waiting if workers[w].is_dismissed]:
                del waiting[worker]
                self._drop(worker, "is no longer listed")
        self._short_since = self._now if self._short_since is None else self._short_since
        waited, bounds = self._now - self._short_since, self._bounds
        is_overdue = waited > bounds.timeout_seconds or not self.is_open
        is_founding = not any(each.is_past_init for each in workers.values())
        wanted = bounds.min_np if self.generation else bounds.np
        wanted = max(wanted, len(workers)) if is_founding else wanted
        is_stopping = any(arrival.is_stopping for arrival in waiting.values())
        if len(waiting) < wanted and not (is_overdue or is_stopping):
            return
        failure = None
        if len(waiting) < bounds.min_np and not is_stopping:
            failure = (
                f"The job needs {bounds.min_np} ranks, and has had {len(waiting)} for {waited:.0f} "
                "s. Give it more hosts, lower --min-np, or raise --elastic-timeout."
                if self.is_open
                else f"The job needs {bounds.min_np} ranks, and takes in none after elastic.run "
                "has returned once. Do all the training in one call."
            )
        self._form(sorted(waiting, key=lambda worker: -waiting[worker].commit), failure)

    def _form(self, members: list[int], failure: str | None) -> None:
        last, limit = self._generation, self._bounds.reset_limit
        has_only_grown = set(members) > set(last.members)
        self._fruitless = 0 if self.has_committed else self._fruitless + 1 - has_only_grown
        if self._fruitless >= _MOST_LOSSES_WITHOUT_PROGRESS:
            failure = (
                f"Ranks were lost {self._fruitless} times between two commits. Look for a crash or "
                "a lack of memory that comes back, or commit more often."
            )
        if limit is not None and last.number > limit:
            failure = f"The ranks have changed more than {limit} times, which --reset-limit allows."
        failure = last.failure or failure
        if failure and not any(self._workers[member].is_past_init for member in members):
            self.failure = failure
        else:
            self._generation = _Generation(last.number + 1, members, self._commit, failure)
            self._short_since, self._has_news = None, False
            for member in members:
                self._workers[member].arrival, self._workers[member].is_past_init = None, True
        if failure:
            self.close()

    def _drop_the_silent(self) -> None:
        """Only when they hold up others, or for long: one that holds the GIL is silent too.

        A collective tells the two apart, and ends the generation if a rank has stopped.
        """
        workers, rank_of = self._workers, self._generation.rank_of
        silence = {
            w: self._now - each.heard for w, each in workers.items() if each.heard is not None
        }
        silent = {worker for worker, seconds in silence.items() if seconds > self._drop_seconds}
        others = [each for w, each in workers.items() if w in rank_of and w not in silent]
        for worker in silent:
            is_long = silence[worker] > _DROPS_WHILE_NONE_WAITS * self._drop_seconds
            if workers[worker].is_exiting:
                is_due = is_long and any(each.is_kept_waiting for each in workers.values())
            elif worker in rank_of and others:
                is_due = any(each.is_kept_waiting for each in others)
            else:
                is_due = is_long
            if is_due or workers[worker].arrival:
                self._drop(worker, f"has not been heard for {silence[worker]:.0f} s")

    def _drop_cut_off_host(self) -> None:
        """One at a time: the host in most disputes, and of those the smallest and the youngest.

        After a loss nobody is believed, since ranks that gave up early look unreachable too.
        """
        if not self._workers.keys() >= set(self.members):
            return
        members = [self._workers[member] for member in self.members]
        disputes = {
            frozenset((each.host, members[rank].host))
            for each in members
            for rank in (each.arrival.unreachable if each.arrival else ())
        }
        counts = Counter(host for pair in disputes if len(pair) == 2 for host in pair)
        holders = Counter(m.host for m in members if m.arrival and m.arrival.commit > NO_COMMIT)
        # Not by rank: a cut within a commit puts the side that has completed it first.
        by_age = (self._workers[member].host for member in sorted(self.members))
        youngest_first = reversed(dict.fromkeys(by_age))
        if counts:
            host = max(youngest_first, key=lambda host: (counts[host], -holders[host]))
            for worker in [w for w, each in self._workers.items() if each.host == host]:
                self._drop(worker, "cannot reach the other hosts", blames_host=True)

    def _drop(self, worker: int, reason: str, blames_host: bool = False) -> None:
        self.lose(worker)
        self._drops.append(Drop(worker, reason, blames_host))

    def _end_generation_by(self, worker: int) -> None:
        if self._generation.ended_by is None:
            self._generation.ended_by = self._generation.rank_of.get(worker)
