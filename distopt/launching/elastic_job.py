"""A job of distopt's own launcher whose workers come and go. Each has an agent of its own."""

import itertools
import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distopt.base.errors import DistoptError
from distopt.launching import starter
from distopt.launching.job import IS_LOST, Failure, Job
from distopt.launching.output import Stream, make_folder, note
from distopt.world.elastic.bounds import Bounds, Pool
from distopt.world.elastic.coordinator import DROPPED, Coordinator
from distopt.world.launcher import ELASTIC
from distopt.world.settings import read_settings

_DISCOVERY_SECONDS = 1.0
_TICK_SECONDS = 0.05
_SECONDS_TO_DIE = 3.0  # after which its ssh is killed


class ElasticJob(Job):
    """What `Job` calls a rank is here a worker's number, which also tags its output."""

    def __init__(
        self,
        plan: starter.Plan,
        bounds: Bounds,
        pool: Pool,
        variables: Mapping[str, str],
        streams: Sequence[Stream],
        ssh: Sequence[str] = (),
        output_folder: str | None = None,
    ) -> None:
        super().__init__(plan, {}, {**variables, ELASTIC: "1"}, streams, ssh)
        self._bounds, self._pool, self._output_folder = bounds, pool, output_folder
        self._coordinator = Coordinator(bounds, read_settings(self._environment).drop_seconds)
        self._slots, self._is_ending = pool.slots, threading.Event()
        self._running: dict[int, float] = {}  # by when each must have started
        self._dismissed: set[int] = set()
        self._dying: dict[int, float] = {}
        self._strikes, self._barred_until = Counter[str](), dict[str, float]()
        self._on_trial: set[str] = set()  # the hosts of a generation that has yet to commit
        self._generation, self._tick_at, self._start_seconds = 0, 0.0, math.inf

    @property
    def ranks(self) -> list[int]:
        return self._coordinator.members

    def run(self, start_timeout: float = 0, input: int | None = None) -> int:
        self._start_seconds = start_timeout or math.inf
        if self._pool.discover:
            threading.Thread(target=self._discover, args=[self._pool.discover], daemon=True).start()
        try:
            return super().run(0, input)
        finally:
            self._is_ending.set()

    def not_started(self) -> list[int]:
        return []

    def _is_over(self) -> bool:
        return not (self._coordinator.is_open or self._running)

    def _watch(self) -> None:
        super()._watch()
        coordinator, now = self._coordinator, time.monotonic()
        if now < self._tick_at:
            return
        self._tick_at = now + _TICK_SECONDS
        if self.signals.status:
            coordinator.close()
        for worker, reason, blames_host in coordinator.tick():
            self._remove(worker, 1, reason, blames_host)
        for worker, deadline in list(self._running.items()):
            if now > deadline and not any(worker in each.started for each in self._streams):
                self._remove(worker, 1, f"has not started in {self._start_seconds:g} s", True)
        for worker in [worker for worker, end in self._dying.items() if now > end]:
            del self._dying[worker]
            self._host_of[worker].kill()
        if coordinator.generation != self._generation:
            self._begin_generation()
        while self._on_trial and coordinator.has_committed:
            del self._strikes[self._on_trial.pop()]
        if coordinator.is_open:
            self._follow_slots(now)

    def _begin_generation(self) -> None:
        self._generation, members = self._coordinator.generation, self._coordinator.members
        if self._generation > 1:
            self._failures = [each for each in self._failures if each.rank in members]
            note(f"the job goes on with {len(members)} ranks: the workers {members!s:.200}.")
        self._on_trial = {self._host_of[member].name for member in members}

    def _follow_slots(self, now: float) -> None:
        slots, used = self._slots, Counter[str]()
        room = self._bounds.max_np
        # One that has yet to leave stays after all if its host is listed again.
        for worker in sorted(self._running, key=self._dismissed.__contains__):
            if room and used[host := self._host_of[worker].name] < slots.get(host, 0):
                used[host], room = used[host] + 1, room - 1
                self._dismissed.discard(worker)
                self._coordinator.retain(worker)
            else:
                self._dismissed.add(worker)
                self._coordinator.dismiss(worker)
        used.update(self._host_of[worker].name for worker in self._dismissed)
        for host, count in slots.items():
            if now >= self._barred_until.get(host, 0):
                share = min(count, self._bounds.max_np)
                for _ in itertools.islice(range(used[host], count), room):
                    room -= 1
                    self._start_worker(host, share)

    def _start_worker(self, host: str, slots: int) -> None:
        worker = len(self._host_of)
        slot = self._coordinator.add(worker, host, slots)
        if self._output_folder is not None:
            folder = make_folder(self._output_folder, f"rank.{worker}")
            for stream in self._streams:
                stream.copy_to(worker, folder)
        self._running[worker] = time.monotonic() + self._start_seconds
        place = {"RANK": worker, "SIZE": self._bounds.np, "LOCAL_RANK": slot}
        self._start_agent(host, [{**place, "LOCAL_SIZE": max(slots, slot + 1)}])

    def _discover(self, discover: Callable[[], Mapping[str, int]]) -> None:
        last_problem = None
        while not self._is_ending.wait(_DISCOVERY_SECONDS):
            try:
                self._slots, last_problem = discover(), None
            except DistoptError as error:
                if last_problem != (last_problem := str(error)):
                    note(f"{error} The hosts stay as they were.")

    def _on_ask(self, worker: int, *question: Any) -> None:
        answer = self._coordinator.answer(worker, *question)
        self._host_of[worker].order("answer", answer, worker)
        if answer == DROPPED or self._coordinator.generation != self._generation:
            self._tick_at = 0  # so that the cause is told before what follows from it

    def _on_untied(self, worker: int) -> None:
        super()._on_untied(worker)
        self._coordinator.excuse(worker)

    def _on_ended(self, worker: int, status: int) -> None:
        if worker not in self._running or self._kill_at < math.inf:
            return
        is_member = worker in self._coordinator.members
        if status < 0 or self._tied.get(worker):
            what = starter.describe_end(status)
            self._remove(worker, 128 - status if status < 0 else status or 1, what, not is_member)
        elif status == 128 + signal.SIGTERM and is_member:
            self._remove(worker, status, "has left after SIGTERM", False)
        elif is_member or not self._coordinator.generation:
            self._coordinator.end(worker)
            self._let_go(worker)
            self._lose(worker, status, f"exited with status {status}")
        else:
            self._remove(worker, status, f"exited with status {status} before it joined", True)

    def _on_gone(self, worker: int) -> None:
        self._open.remove(host := self._host_of[worker])
        if self._kill_at == math.inf:
            self._remove(worker, 1, IS_LOST, True)
        host.stop()

    def _remove(self, worker: int, status: int, what: str, blames_host: bool) -> None:
        """The job goes on without it, if it can."""
        if worker not in self._running:
            return
        self._coordinator.lose(worker)
        self._let_go(worker)
        self.statuses[worker], host = status, self._host_of[worker].name
        if not what or self.signals.status:
            return
        self._on_failed(worker, what, False)
        if blames_host and time.monotonic() >= self._barred_until.get(host, 0):
            first, longest = self._pool.cooldown_seconds
            seconds = min(first * 2 ** min(self._strikes[host], 30), longest)
            self._strikes[host] += 1
            self._barred_until[host] = time.monotonic() + seconds
            what += f". That host gets no new worker for {seconds:g} s"
        note(f"{self._name(worker)} {what}.")

    def _let_go(self, worker: int) -> None:
        del self._running[worker]
        self._dismissed.discard(worker)
        self._dying[worker] = time.monotonic() + _SECONDS_TO_DIE
        self._host_of[worker].stop()

    def _name(self, worker: int) -> str:
        return super()._name(worker).replace("rank", "worker", 1)

    def first_cause(self) -> Failure | None:
        """Where the job has given up, its members tell why."""
        members = self._coordinator.members
        of_members = [each for each in self._failures if not members or each.rank in members]
        if not self._coordinator.generation and self._coordinator.failure and not self._failures:
            return Failure(-1, self._coordinator.failure)
        causes = of_members or self._failures
        return min(causes, key=lambda failure: failure.follows_from_others, default=None)
