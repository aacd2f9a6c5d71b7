"""The MPI library that mpi4py loads, and the mpirun that belongs to it."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from distopt.base.errors import DistoptError
from distopt.world.mpi import library as mpi
from distopt.world.mpi.matching import short_name

OPEN_MPI = "Open MPI"
HYDRA = "Hydra"  # the launcher of MPICH, Intel MPI and MVAPICH

_LIBRARY_FILE = re.compile(r"libmpi(ch|_abi|_ibm)?\.so[.0-9]*")
_INSTALL_MPI = "Load your cluster's MPI module, or run `pip install mpich`."

# Where two MPIs share a folder, as on Debian, the plain name belongs to only one of them.
_PROGRAMS = {
    OPEN_MPI: ("mpirun.openmpi", "mpirun", "mpiexec"),
    HYDRA: ("mpiexec.hydra", "mpirun", "mpiexec"),
}


@dataclass(frozen=True)
class Library:
    name: str
    family: str
    path: Path | None

    @property
    def version(self) -> str:
        return _version_in(self.name)


@dataclass(frozen=True)
class Mpirun:
    path: str
    family: str | None
    version: str


def load_library() -> Library:
    """Loads the library as the ranks will, without starting MPI."""
    if cause := mpi.load():
        raise DistoptError(f"no MPI library could be loaded ({cause}). {_INSTALL_MPI}")
    name = short_name(mpi.version())
    paths = (Path(each.path) for each in psutil.Process().memory_maps())
    path = next((each for each in paths if _LIBRARY_FILE.fullmatch(each.name)), None)
    family = OPEN_MPI if "Open MPI" in name or "Spectrum" in name else HYDRA
    return Library(name, family, path)


def identify(path: str) -> Mpirun:
    try:
        text = subprocess.run(
            [path, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        text = ""
    if re.search("Open MPI|OpenRTE|Spectrum", text):
        return Mpirun(path, OPEN_MPI, _version_in(text))
    return Mpirun(path, HYDRA if re.search("HYDRA|Intel", text) else None, _version_in(text))


def find_mpirun(library: Library) -> Mpirun:
    """One of the library's own version if there is one, or else the nearest of its family."""
    relatives = []
    for mpirun in map(identify, dict.fromkeys(_candidates(library))):
        if mpirun.family == library.family:
            if mpirun.version == library.version:
                return mpirun
            relatives.append(mpirun)
    if not relatives:
        raise DistoptError(
            f"mpi4py loads {library.name} from {library.path}, but there is no mpirun of that MPI "
            "beside it or on PATH. Add its bin folder to PATH, pass --gloo to do without MPI, or "
            "start the job with the cluster's own launcher, such as srun."
        )
    return relatives[0]


def _candidates(library: Library) -> Iterator[str]:
    # Libraries lie up to three levels below the prefix, as in lib/x86_64-linux-gnu/mpich.
    prefixes = library.path.parents[1:4] if library.path else ()
    for folder in [*(str(prefix / "bin") for prefix in prefixes), *os.get_exec_path()]:
        for program in _PROGRAMS[library.family]:
            if found := shutil.which(program, path=folder):
                yield os.path.abspath(found)


def _version_in(text: str) -> str:
    found = re.search(r"\d+(\.\d+)+", text)
    return found[0] if found else ""
