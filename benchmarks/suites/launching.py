"""Starting a job without MPI, and noticing a killed rank."""

import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.measure import Timings
from benchmarks.rows import Row, format_seconds
from distopt.launching.environments import for_ranks
from harness.launchers import MPICH

RANKS = 1

_DISTOPTRUN = [sys.executable, "-m", "distopt.cli.run"]
_LAUNCHERS = {
    "distopt": [*_DISTOPTRUN, "--gloo", "-np"],
    "mpirun": [*MPICH.command, "-n"],
    "distoptrun --mpi": [*_DISTOPTRUN, "--mpi", "-np"],
}
_START = "import time, distopt; distopt.init(); distopt.barrier(); print(f' at {time.time()} ')"
_KILL = """
import os, time, distopt
distopt.init()
distopt.barrier()
if distopt.rank() == 2:
    time.sleep(0.3)
    print(f" at {time.time()} ")
    os.kill(os.getpid(), 9)
try:
    distopt.barrier()
except distopt.DistoptError as error:
    assert "rank 2 on" in str(error)
    print(f" at {time.time()} ")
"""
_NAMED_WITHIN_SECONDS = 0.2
# The peers are MPICH's, also where Open MPI has started this suite.
_OF_OPEN_MPI = ("OMPI_", "PMIX_", "MPI4PY_LIBMPI")


def _moments(launcher: str, size: int, program: str) -> list[float]:
    """Those that the ranks print, counted from the start."""
    words, begin = [*_LAUNCHERS[launcher], str(size), sys.executable, "-c", program], time.time()
    env = {name: text for name, text in for_ranks({}).items() if not name.startswith(_OF_OPEN_MPI)}
    output = subprocess.run(words, env=env, capture_output=True, text=True).stdout
    moments = sorted(float(moment) - begin for moment in re.findall(r" at (\S+) ", output))
    assert len(moments) == size, output
    return moments


def run() -> Iterator[Row]:
    times: dict[str, list[float]] = {name: [] for name in _LAUNCHERS}
    for _ in range(9):
        for name, taken in times.items():
            taken.append(_moments(name, 4, _START)[-1])
    for peer in ("mpirun", "distoptrun --mpi"):
        yield Timings(times).compare("the first collective of 4 ranks", peer, 1)

    fewer, per_rank = 4, statistics.median(times["distopt"]) / 4
    for size in (16, 64):
        own = statistics.median(_moments("distopt", size, _START)[-1] for _ in range(3)) / size
        figures = (f"{format_seconds(each)} a rank" for each in (own, per_rank))
        yield Row(f"the same of {size} ranks", f"{fewer} ranks", *figures, per_rank / own, target=1)
        fewer, per_rank = size, own

    runs = [_moments("distopt", 4, _KILL) for _ in range(9)]
    slowest = max(moments[-1] - moments[0] for moments in runs)
    figures = map(format_seconds, (slowest, _NAMED_WITHIN_SECONDS))
    case = "until all name a killed rank, at worst"
    yield Row(case, "the target", *figures, _NAMED_WITHIN_SECONDS / slowest, target=1)
