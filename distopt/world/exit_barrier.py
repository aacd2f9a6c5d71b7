"""Where the ranks wait for each other at exit, whatever has become of their groups."""

import dataclasses
import socket
import time
from collections.abc import Sequence

from distopt import _core
from distopt.base.kinds import BARRIER
from distopt.world import deadlines
from distopt.world.bootstrap import Bootstrap
from distopt.world.group import Group
from distopt.world.segment import NO_SEGMENT
from distopt.world.settings import Settings


class ExitBarrier:
    """Its engine runs no collective of the program's, so no interruption or fault breaks it.

    It also tells a rank that still works from one that has stopped.
    """

    def __init__(self, everyone: Bootstrap, settings: Settings) -> None:
        self._settings = settings
        self._job = job = everyone.duplicate(settings)
        with job.deadline(settings):
            hosts = job.allgather(socket.gethostname())
        wiring = _core.Wiring(job.rank, [0] * job.size, job.network(), NO_SEGMENT, True, True)
        patient = dataclasses.replace(settings, timeout_seconds=None)
        limits = deadlines.limits_of(patient, job.allows_threads, silence=settings.timeout_seconds)
        self._engine = _core.Engine(wiring, hosts, limits)
        self._sigterm = None
        if job.allows_threads:
            self._sigterm = _core.SigtermDelay(self._engine, settings.grace_seconds, job.aborter())

    def wait(self, broken: Sequence[Group]) -> None:
        """Returns once all ranks are here, and nothing that the broken groups sent is under way.

        No rank may finalise MPI earlier: Open MPI's launcher can hang if another then aborts.
        """
        if self._sigterm:
            self._sigterm.stop()
        self._engine.wait_until_closed()
        if not self._engine.closed:
            self._engine.run(_core.Request(BARRIER, [], None, "exit"))  # raises what broke it
        with self._job.deadline(self._settings, "all ranks to disconnect"):
            while not clear_away(broken):
                time.sleep(0.001)
            all_are_clear = self._job.begin_barrier()
            while not all_are_clear():
                clear_away(broken)
                time.sleep(0.001)
        clear_away(broken)
        self._job.close()


def clear_away(broken: Sequence[Group]) -> bool:
    """Drops the messages that have reached these groups, and says whether their own have left."""

    all_have_left = True
    for group in broken:
        assert group.bootstrap
        all_have_left &= group.engine.withdraw()
        group.bootstrap.drop_messages()
    return all_have_left
