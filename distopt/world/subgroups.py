"""Groups that only their own ranks ask for, as in torch.distributed. Process sets need all ranks.

A pair needs only one of its two, since a send must not wait for the receiver to come: that rank
calls the other, whose listening thread then connects.
"""

import contextlib
import threading
import time
from collections import Counter, defaultdict

from distopt import _core
from distopt.base.errors import DistoptError
from distopt.base.kinds import BARRIER
from distopt.world import deadlines, exits, membership
from distopt.world.group import Group
from distopt.world.membership import ProcessSet
from distopt.world.registry import connect_unlisted, unlisted
from distopt.world.settings import GRACE_SECONDS

Ranks = tuple[int, ...]

_CALL, _ANSWER = 0, 1
_LISTENING_SECONDS = 0.05


class Subgroups:
    """Each list of ranks gets one group, which lasts until `shutdown()`."""

    def __init__(self, world: Group) -> None:
        """All ranks call this."""
        self._world, self._rank = world, world.place.rank
        self.uses = Counter[tuple[Ranks, str]]()  # of each name
        self._sets: dict[Ranks, ProcessSet] = {}
        self._groups: list[Group] = []
        self._connecting = defaultdict[Ranks, threading.Lock](threading.Lock)
        self._calling, self._answering = threading.Lock(), threading.Lock()
        self._has_left, self._is_closed = False, threading.Event()
        self._listener = threading.Thread(target=self._listen, name="distopt-pairs", daemon=True)
        with exits.connecting():
            self._everyone = world.bootstrap and world.bootstrap.duplicate(world.settings)
        if self._everyone and self._everyone.allows_threads:
            self._listener.start()

    def with_ranks(self, ranks: Ranks) -> ProcessSet:
        """All of `ranks` call this."""
        if ranks not in self._sets:
            with self._calling, self._connecting[ranks], exits.connecting():
                self._connect(ranks)
        return self._sets[ranks]

    def with_peer(self, peer: int) -> ProcessSet:
        """Whatever the peer's program is doing."""
        pair = min(self._rank, peer), max(self._rank, peer)
        if pair not in self._sets:
            with self._calling, self._connecting[pair], exits.connecting():
                if pair not in self._sets:
                    self._call(peer)
                    self._connect(pair)
        return self._sets[pair]

    def end(self) -> list[Group]:
        """Returns the groups that this rank has to leave."""
        with self._answering:
            self._has_left = True
        return self._groups

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._is_closed.set()
        if self._listener.is_alive():
            self._listener.join(GRACE_SECONDS)
        if self._everyone and self._world.engine.closed:
            self._everyone.drop_messages()
            self._everyone.close()

    def _connect(self, ranks: Ranks) -> None:
        if ranks in self._sets:
            return
        assert self._everyone  # a job of one has no group but its own
        registration = unlisted(ranks, self._world)
        group = connect_unlisted(registration, self._everyone, self._world)
        self._groups.append(group)
        made = ProcessSet(ranks)
        membership.bind(made, registration)
        self._sets[ranks] = made

    def _call(self, peer: int) -> None:
        everyone, engine = self._everyone, self._world.engine
        assert everyone
        if not everyone.allows_threads:
            raise DistoptError(
                "send and recv need MPI_THREAD_MULTIPLE, but MPI was started without it. Let "
                "distopt start MPI, or leave mpi4py.rc.thread_level at its default."
            )
        with deadlines.alarm(f"rank {peer} to answer", self._world.settings, everyone.aborter()):
            everyone.post(self._rank, peer, _CALL)
            while (is_there := everyone.take(_ANSWER)) is None:
                if engine.closed or engine.broken:
                    engine.run(_core.Request(BARRIER, [], None, f"calling rank {peer}"))  # says why
                time.sleep(0.001)
        if not is_there:
            raise DistoptError(
                f"Rank {peer} has exited or called shutdown(), so it can neither send nor receive. "
                "Give every send its recv."
            )

    def _listen(self) -> None:
        everyone = self._everyone
        assert everyone
        with contextlib.suppress(DistoptError):  # a rank is lost, which the engines report
            while not self._is_closed.wait(_LISTENING_SECONDS):
                while (caller := everyone.take(_CALL)) is not None:
                    with self._answering:
                        everyone.post(not self._has_left, caller, _ANSWER)
                        if not self._has_left:
                            self._accept((min(self._rank, caller), max(self._rank, caller)))

    def _accept(self, pair: Ranks) -> None:
        # Otherwise this rank is calling at the same time, and will connect.
        if self._connecting[pair].acquire(blocking=False):
            try:
                self._connect(pair)
            finally:
                self._connecting[pair].release()


def subgroups_of(world: Group) -> Subgroups | None:
    return next((each for each in world.backends if isinstance(each, Subgroups)), None)
