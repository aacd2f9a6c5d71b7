"""Where the ranks wait for each other at exit, whatever has become of their groups."""

from __future__ import annotations

import dataclasses
import socket
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from distopt import _core
from distopt.collectives.arguments import BARRIER
from distopt.world import communicators, mpi
from distopt.world.group import Group
from distopt.world.segment import NO_SEGMENT
from distopt.world.settings import Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class ExitBarrier:
    """Its engine runs no collective of the program's, so no interruption or fault breaks it.

    It also tells a rank that still works from one that has stopped.
    """

    def __init__(self, everyone: Intracomm, settings: Settings) -> None:
        self._comm = comm = communicators.duplicate(everyone, settings)
        with mpi.alarm("all ranks to connect", settings):
            hosts = comm.allgather(socket.gethostname())
        network, is_concurrent = mpi.network_of(comm), mpi.allows_concurrent_calls()
        wiring = _core.Wiring(comm.rank, [0] * comm.size, network, NO_SEGMENT, True, True)
        patient = dataclasses.replace(settings, timeout_seconds=None)
        limits = mpi.limits_of(patient, is_concurrent, silence=settings.timeout_seconds)
        self._engine = _core.Engine(wiring, hosts, limits)
        self._sigterm = None
        if is_concurrent:
            self._sigterm = _core.SigtermDelay(self._engine, settings.grace_seconds, mpi.aborter())

    def wait(self, broken: Sequence[Group]) -> None:
        """Returns once all ranks are here, and nothing that the broken groups sent is under way.

        No rank may finalise MPI earlier: Open MPI's launcher can hang if another then aborts.
        """
        if self._sigterm:
            self._sigterm.stop()
        self._engine.wait_until_closed()
        if not self._engine.closed:
            self._engine.run(_core.Request(BARRIER, [], None, "exit"))  # raises what broke it
        while not clear_away(broken):
            time.sleep(0.001)
        all_are_clear = self._comm.Ibarrier()
        while not all_are_clear.Test():
            clear_away(broken)
            time.sleep(0.001)
        clear_away(broken)
        self._comm.Free()


def clear_away(broken: Sequence[Group]) -> bool:
    """Drops the messages that have reached these groups, and says whether their own have left."""
    from mpi4py import MPI

    all_have_left, status = True, MPI.Status()
    for group in broken:
        assert group.comm is not None
        all_have_left &= group.engine.withdraw()
        while message := group.comm.Improbe(status=status):
            message.Recv(bytearray(status.Get_count()))
    return all_have_left
