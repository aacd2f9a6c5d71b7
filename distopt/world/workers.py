"""Tells a spawned worker its parent's place, and so that it is not a rank itself."""

import dataclasses
import json
import os

from distopt.world.topology import Place

_PARENT_VARIABLE = "_DISTOPT_PARENT"
_JOB_VARIABLES = ("PMI_RANK", "PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PMIX_RANK", "SLURM_STEP_ID")


def hand_down(place: Place) -> None:
    os.environ[_PARENT_VARIABLE] = json.dumps([os.getpid(), _job(), dataclasses.asdict(place)])


def parents_place() -> Place | None:
    if _PARENT_VARIABLE not in os.environ:
        return None
    pid, job, place = json.loads(os.environ[_PARENT_VARIABLE])
    return Place(**place) if pid != os.getpid() and job == _job() else None


def _job() -> list[str | None]:
    return [os.environ.get(variable) for variable in _JOB_VARIABLES]
