"""Starts and ends jobs."""

import contextlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

import distopt

TESTS = Path(__file__).parents[1]
_FROM_OUTSIDE = ("DISTOPT_", "_DISTOPT_", "HOROVOD_", "PYTHONDONTWRITEBYTECODE")


@dataclass(frozen=True)
class Launcher:
    name: str
    command: tuple
    environment: dict

    def start(self, size, arguments, env=None, **options):
        """Runs `python *arguments` on `size` ranks, or with no launcher if that is None."""
        prefix = [] if size is None else [*self.command, "-n", str(size)]
        return subprocess.Popen(
            [*prefix, sys.executable, *map(str, arguments)],
            env={**base_environment(), **self.environment, **(env or {})},
            stdin=subprocess.DEVNULL,
            **options,
        )


_PATH = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
MPICH = Launcher("mpich", (shutil.which("mpirun", path=_PATH) or "mpirun",), {})
OPEN_MPI = Launcher(
    "openmpi",
    ("mpirun.openmpi", "--oversubscribe", "--bind-to", "none"),
    {
        "MPI4PY_LIBMPI": "libmpi.so.40",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    },
)
NO_MPI = Launcher(
    "none", (sys.executable, "-m", "harness.without_mpi"), {"MPI4PY_LIBMPI": "libnothing.so"}
)
LAUNCHERS = {launcher.name: launcher for launcher in (MPICH, OPEN_MPI, NO_MPI)}
# For a job's program: an expression for its rank, before init().
LAUNCHED_RANK = (
    "int(next(filter(None, map(os.getenv, ['PMI_RANK', 'OMPI_COMM_WORLD_RANK', 'HOROVOD_RANK']))))"
)


def base_environment():
    """The ranks import the same distopt as pytest, and get none of the developer's settings."""
    paths = [Path(distopt.__file__).parents[1], TESTS, TESTS / "parallel", TESTS / "harness/site"]
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(_FROM_OUTSIDE)},
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "OMP_NUM_THREADS": "1",
        # LLVM's work on machine code for tiny tensors. XLA's own passes still run.
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
    }


def kill_tree(process):
    """Ends a process that the tests started, and its descendants."""
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
