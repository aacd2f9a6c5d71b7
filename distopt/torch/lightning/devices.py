"""Fits a `Trainer`'s devices to the job, and starts a job for them where there is none."""

import os
import sys
from typing import NoReturn

import torch
from lightning.pytorch.accelerators import Accelerator

from distopt.base.errors import DistoptError
from distopt.base.log import logger
from distopt.launching import foreground, output, starter
from distopt.launching.job import Job
from distopt.world import queries
from distopt.world.launcher import find_launcher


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
