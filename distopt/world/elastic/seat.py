"""A worker's side of an elastic job: it keeps in touch with the coordinator, and connects."""

import dataclasses
import functools
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from distopt import _core
from distopt.base.errors import DistoptError, PeerLostError
from distopt.base.log import logger
from distopt.world import deadlines, lifeline, topology
from distopt.world.elastic.coordinator import DROPPED, NO_COMMIT
from distopt.world.group import Group
from distopt.world.settings import Settings
from distopt.world.zeromq import mesh
from distopt.world.zeromq.peers import Peers, channel_named

_BEAT_SECONDS = 0.25
_DROPS_UNTIL_ORPHANED = 20  # so long may the coordinator be silent
_PING_TAG = 0


class Seat:
    def __init__(self, ask: Callable[..., Any], settings: Settings) -> None:
        self.place = topology.Place()
        self.commit = NO_COMMIT  # the last that this worker holds
        self.jobs_commit = NO_COMMIT  # the last that any had made, when this generation began
        self.generation = 0
        self.failure: str | None = None  # of the job, if this generation is only to save
        self.has_news = False  # whether ranks are waiting to join or to leave
        self.everyone: Peers | None = None  # of the last generation with several ranks
        self._ask_now, self._settings = ask, dataclasses.replace(settings, is_elastic=True)
        self._questions = queue.SimpleQueue[tuple[tuple[Any, ...], queue.SimpleQueue[Any]]]()
        self._mesh: tuple[int, _core.Mesh] | None = None  # with its generation
        self._connect_by: float | None = None
        self._has_given_up, self._calls = False, 0
        self._unreachable: list[int] = []
        lifeline.tie(0, settings.grace_seconds)
        threading.Thread(target=self._keep_in_touch, name="distopt-elastic", daemon=True).start()

    def found(self) -> Group | None:
        """For `init()`. None for a newcomer, whose `place` is where it is likely to be."""
        return self._enter(self._poll(lambda: ("found",)))

    def join(self, is_stopping: Callable[[], bool]) -> Group:
        """Waits for the next generation."""

        def question() -> tuple[Any, ...]:
            return "join", self.generation, self.commit, self._unreachable, is_stopping()

        while (world := self._enter(self._poll(question))) is None:
            continue
        return world

    def finish(self) -> None:
        if not self._poll(lambda: ("finish", self._calls)):
            raise PeerLostError("A rank was lost before all had finished.")
        self._calls += 1

    def hang_up(self) -> None:
        if self._mesh:
            self._mesh[1].close()
        self._mesh = None

    def _enter(self, answer: dict[str, Any]) -> Group | None:
        if "rank" not in answer:
            raise DistoptError(answer["failure"])
        on_host = {"local_rank": answer["slot"], "local_size": answer["slots"]}
        cores = topology.place_alone()[0].cores
        self.place = topology.Place(answer["rank"], answer["size"], cores=cores, **on_host)
        if "generation" not in answer:
            return None
        self.generation, self.jobs_commit = answer["generation"], answer["commit"]
        self.failure, self.has_news, self._unreachable = answer["failure"], False, []
        try:
            world = self._connect(answer["rank"], answer["size"])
        except PeerLostError:
            self.hang_up()
            return None
        finally:
            self._connect_by = None
        # Its GPU must stay the same, whoever else is on the host.
        self.place = dataclasses.replace(world.place, local_rank=answer["slot"])
        return world

    def _connect(self, rank: int, size: int) -> Group:
        if size == 1:
            return Group.alone(self._settings)
        allgather = functools.partial(self._allgather, itertools.count())
        try:
            own, hosts = mesh.connect(allgather, rank, self._settings)
        except DistoptError as error:
            if self.generation == 1 or isinstance(error, PeerLostError):
                raise
            logger.warning("this rank cannot connect to the others. %s", error)
            self._unreachable = list(range(size))
            raise PeerLostError(str(error)) from error
        self._has_given_up, self._mesh = False, (self.generation, own)
        self._connect_by = time.monotonic() + 2 * self._settings.drop_seconds
        if hosts.index(hosts[rank]) == rank:
            self._ping_other_hosts(own, hosts, rank)
        self.everyone = Peers(own, hosts, rank, list(range(size)))
        return Group.connect(self.everyone, self._settings)

    def _ping_other_hosts(self, own: _core.Mesh, hosts: list[str], rank: int) -> None:
        """A collective that hangs does not tell which link is down."""
        channel = own.channel(channel_named("pings"), list(range(len(hosts))))
        silent = sorted({hosts.index(host) for host in set(hosts)} - {rank})
        end = time.monotonic() + self._settings.drop_seconds / 2
        for peer in silent:
            channel.post(b"", peer, _PING_TAG)
        try:
            while silent and time.monotonic() < end:
                silent = [peer for peer in silent if channel.take(peer, _PING_TAG, 0.002) is None]
        except PeerLostError:
            lost = None if self._has_given_up else channel.lost()
            self._unreachable = [] if lost is None else [lost]
            raise
        if silent:
            self._unreachable = silent
            raise PeerLostError(f"The ranks {silent} cannot be reached.")

    def _allgather(self, rounds: "itertools.count[int]", own: Any) -> list[Any]:
        question = "offer", next(rounds), own
        if not (by_rank := self._poll(lambda: question)):
            raise PeerLostError("A rank was lost while the ranks were connecting.")
        return list(by_rank)

    def _poll(self, question: Callable[[], tuple[Any, ...]]) -> Any:
        start, stall = time.monotonic(), deadlines.Stall(self._settings)
        while (answer := self._await_answer(question())) is None:
            stall.check(self._describe_wait)
            time.sleep(min(0.001 + (time.monotonic() - start) / 10, _BEAT_SECONDS / 2))
        return answer

    def _describe_wait(self, seconds: float) -> str | None:
        """A wait for more workers has a limit of its own."""
        news = self._await_answer(("late",))
        if news["waiting"] and self._settings.warns_of_stalls:
            logger.warning(
                "the job has %d workers, and waits for more until --elastic-timeout.",
                news["waiting"],
            )
        if not news["late"]:
            return None
        return (
            f"rank {self.place.rank} has waited {seconds:.0f} s for the workers "
            f"{news['late']!s:.200}, which are alive but busy outside distopt."
        )

    def _await_answer(self, question: tuple[Any, ...]) -> Any:
        answers = queue.SimpleQueue[Any]()
        patience = _DROPS_UNTIL_ORPHANED * self._settings.drop_seconds
        self._questions.put((question, answers))
        try:
            return answers.get(timeout=patience)
        except queue.Empty:
            _end(f"the launcher has not answered for {patience:g} s")

    def _keep_in_touch(self) -> None:
        """One thread asks everything, so an interrupted wait leaves no answer behind."""
        interval = min(_BEAT_SECONDS, self._settings.drop_seconds / 10)
        while True:
            try:
                question, answers = self._questions.get(timeout=interval)
            except queue.Empty:
                self._beat()
            else:
                answers.put(self._ask(*question))

    def _beat(self) -> None:
        news = self._ask("beat", self.commit)
        if news["generation"] == self.generation:
            self.has_news = news["has_news"]
        if (connected := self._mesh) and connected[0] == news["generation"]:
            is_late = time.monotonic() > (self._connect_by or float("inf"))
            if is_late or news["ended_by"] is not None:
                self._has_given_up = True
                connected[1].lose(self.place.rank if is_late else news["ended_by"])

    def _ask(self, *question: Any) -> Any:
        try:
            answer = self._ask_now(*question)
        except Exception as error:
            _end(f"the launcher is gone ({error!r})")
        return _end("the job has gone on without it") if answer == DROPPED else answer


def _end(reason: str) -> NoReturn:
    """With no exit handler, since it must not write anything that the job would trust."""
    logger.error("this rank ends, because %s.", reason)
    os._exit(1)
