"""Tells a spawned worker its parent's place, and so that it is not a rank itself."""

import dataclasses
import json
import os

from distopt.world.topology import Place

_PARENT_VARIABLE = "_DISTOPT_PARENT"
_JOB_VARIABLES = (
    "PMI_RANK",
    "PMI_FD",
    "PMI_PORT",
    "PMIX_NAMESPACE",
    "PMIX_RANK",
    "SLURM_STEP_ID",
    "TORCHELASTIC_RUN_ID",
    "_DISTOPT_AGENT",
)


def hand_down(place: Place, is_launched: bool) -> None:
    own = [os.getpid(), _job(), dataclasses.asdict(place), is_launched]
    os.environ[_PARENT_VARIABLE] = json.dumps(own)


def is_worker() -> bool:
    """A child cannot join its parent's job. Where no launcher made that, it may have its own."""
    return parents_place() is not None and bool(json.loads(os.environ[_PARENT_VARIABLE])[-1])


def parents_place() -> Place | None:
    if _PARENT_VARIABLE not in os.environ:
        return None
    pid, job, place, _ = json.loads(os.environ[_PARENT_VARIABLE])
    return Place(**place) if pid != os.getpid() and job == _job() else None


def _job() -> list[str | None]:
    return [os.environ.get(variable) for variable in _JOB_VARIABLES]
