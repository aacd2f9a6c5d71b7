"""Runs benchmark suites, each as an MPI job, and prints their tables."""

import argparse
import ast
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.rows import Row

_SUITES = {path.stem: path for path in sorted(Path(__file__).parent.glob("suites/[!_]*.py"))}
_MPIS = {
    "mpich": ("MPICH", [str(Path(sys.executable).with_name("mpirun"))], {}),
    "openmpi": (
        "Open MPI",
        ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
        {"MPI4PY_LIBMPI": "libmpi.so.40"},
    ),
}


def _constant(source: ast.Module, name: str, default: Any) -> Any:
    for statement in source.body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
            return ast.literal_eval(statement.value)
    return default


def _hardware(mpi: str) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"Measured on {cores} cores of {model[1] if model else platform.machine()}, with {mpi}."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(_SUITES)}; by default all")
    parser.add_argument("--mpi", choices=_MPIS, default="mpich")
    parser.add_argument("--publish", action="store_true", help="update docs/performance.md")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(_SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(_SUITES)}")

    mpi, launcher, mpi_environment = _MPIS[args.mpi]
    for suite in args.suites or _SUITES:
        source = ast.parse(_SUITES[suite].read_text())
        if not args.suites and _constant(source, "ONLY_ON_REQUEST", False):
            continue
        title = (ast.get_docstring(source) or suite).splitlines()[0].rstrip(".")
        environment = {"OMP_NUM_THREADS": "1", **_constant(source, "ENVIRONMENT", {})}
        with tempfile.NamedTemporaryFile("r") as output:
            # With `-m mpi4py`, an exception on one rank ends all.
            program = [sys.executable, "-m", "mpi4py", "-m", "benchmarks.rank", suite, output.name]
            subprocess.run(
                [*launcher, "-n", str(_constant(source, "RANKS", 2)), *program],
                env={**os.environ, **mpi_environment, **environment},
                check=True,
            )
            rows = [Row(**fields) for fields in json.load(output)]
        print(f"\n{title}\n\n{report.table(rows)}", flush=True)
        if args.publish:
            report.publish(suite, title, rows, _hardware(mpi))


if __name__ == "__main__":
    main()
