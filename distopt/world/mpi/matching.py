"""Compares the launcher with the MPI library.

A launcher that the library does not understand starts N copies that each think they are alone.
They would train N separate models without any error.
"""

import os

from distopt.base.errors import DistoptError
from distopt.world.launcher import SRUN, Launcher, offers_pmi


def check_before_start(launcher: Launcher, library: str) -> None:
    """Refuses what would make MPI itself abort the process, with a less helpful message."""
    offers_only_pmix = "PMIX_RANK" in os.environ and not {"PMI_FD", "PMI_PORT"} & set(os.environ)
    lacks_pmix = "MPICH configure:" in library and "pmix" not in library.lower()
    if launcher.name == SRUN and library.startswith("Open MPI") and not offers_pmi():
        check_world_size(launcher, library, 1)
    if offers_only_pmix and lacks_pmix:
        raise DistoptError(
            f"This process was started by {launcher.name}, which {short_name(library)} "
            f"cannot talk to. {launcher.remedy}"
        )


def check_world_size(launcher: Launcher, library: str, size: int) -> None:
    if size == 1 and launcher.size not in (None, 1):
        raise DistoptError(
            f"{launcher.name} started {launcher.size} processes, but {short_name(library)} sees "
            f"each as a job of its own, so they would train separately. {launcher.remedy}"
        )


def short_name(library: str) -> str:
    return " ".join(library.splitlines()[0].split(",")[0].replace("Version:", "").split())
