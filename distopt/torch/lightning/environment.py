"""Tells Lightning where the ranks are, and fits its devices to them."""

import os
import sys
from typing import NoReturn

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch.accelerators import Accelerator

from distopt.base.errors import DistoptError
from distopt.base.log import logger
from distopt.launching import foreground, output, starter
from distopt.launching.job import Job
from distopt.world import queries
from distopt.world.launcher import find_launcher
from distopt.world.lifecycle import current_place, is_initialized

_NO_RENDEZVOUS = "Ranks have met before DistoptStrategy starts, so there is no main address."


class Environment(ClusterEnvironment):
    """The launcher has decided the ranks, so Lightning cannot set them."""

    def __init__(self) -> None:
        self.place = current_place()

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        raise DistoptError(_NO_RENDEZVOUS)

    @property
    def main_port(self) -> int:
        raise DistoptError(_NO_RENDEZVOUS)

    @staticmethod
    def detect() -> bool:
        return is_initialized()

    def world_size(self) -> int:
        return self.place.size

    def set_world_size(self, size: int) -> None:
        pass

    def global_rank(self) -> int:
        return self.place.rank

    def set_global_rank(self, rank: int) -> None:
        pass

    def local_rank(self) -> int:
        return self.place.local_rank

    def node_rank(self) -> int:
        return self.place.cross_rank


def fit_devices(devices: list[torch.device], accelerator: Accelerator | None) -> list[torch.device]:
    """One device for each rank of this host, out of those that the Trainer was given."""
    ranks, is_cpu = queries.local_size(), devices[0].type == "cpu"
    if len(devices) > 1 and find_launcher() is None:
        _run_script_on(len(devices))
    # A scheduler may show each rank only its own GPU.
    sees_one = accelerator is not None and accelerator.auto_device_count() == 1
    if len(devices) == 1 and (is_cpu or sees_one):
        return devices * ranks
    if len(devices) < ranks or (is_cpu and len(devices) > ranks):
        raise ValueError(
            f"The Trainer has devices={len(devices)}, but the number of ranks on this host is "
            f"{ranks}. Leave devices out, and leave the number to the launcher."
        )
    if len(devices) > ranks and queries.local_rank() == 0:
        logger.warning(
            "Only %d of this host's %d devices are used. Start one rank for each.",
            ranks,
            len(devices),
        )
    return devices[:ranks]


def _run_script_on(ranks: int) -> NoReturn:
    """This process becomes the launcher. As rank 0, it would have begun as a job of one."""
    main = sys.modules["__main__"]
    if hasattr(sys, "ps1") or not os.path.isfile(getattr(main, "__file__", "")):
        raise DistoptError(
            f"The Trainer has devices={ranks}, but there is no script to start for each. In a "
            f"notebook, make the Trainer in a function, and call distopt.launch(function, {ranks})."
        )
    program = ["-m", main.__spec__.name] if main.__spec__ else [str(main.__file__)]
    plan = starter.Plan.here([sys.executable, *program, *sys.argv[1:]])
    job = Job(plan, {"localhost": ranks}, {}, output.standard_streams())
    sys.stdout.flush()
    if status := foreground.run(job):
        foreground.tell_cause(job)
    raise SystemExit(status)
