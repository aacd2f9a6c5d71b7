"""Runs benchmark suites, each as an MPI job, and prints their tables."""

import argparse
import ast
import contextlib
import dataclasses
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
from benchmarks.rows import LINK, Row

_TESTS = str(Path(__file__).parents[1] / "test")
sys.path.insert(0, _TESTS)

from harness.launchers import LAUNCHERS, MPICH, Launcher  # noqa: E402
from hosts.namespaces import Hosts, why_unavailable  # noqa: E402

_SUITES = {path.stem: path for path in sorted(Path(__file__).parent.glob("suites/[!_]*.py"))}
_MPI_NAMES = {"mpich": "MPICH", "openmpi": "Open MPI", "zeromq": "ZeroMQ"}
# The suites take their turns and their peers from MPI, so it starts the ranks all the same.
_ZEROMQ = dataclasses.replace(MPICH, environment={**MPICH.environment, "DISTOPT_NETWORK": "zeromq"})


def _constant(source: ast.Module, name: str, default: Any) -> Any:
    for statement in source.body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
            return ast.literal_eval(statement.value)
    return default


def _hardware(mpi: str) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"Measured on {cores} cores of {model[1] if model else platform.machine()}, with {mpi}."


def _count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _run(suite: str, source: ast.Module, launcher: Launcher, speed: float | None) -> list[Row]:
    size = _constant(source, "RANKS", 2)
    if size == "one for each GPU":
        size = max(2, _count_gpus())
    with tempfile.NamedTemporaryFile("r") as output, contextlib.ExitStack() as cleanup:
        if ranks := _constant(source, "HOSTS", None):
            hosts = cleanup.enter_context(Hosts(len(ranks), speed))
            launcher, size = hosts.launcher(launcher, ranks), sum(ranks)
        # With `-m mpi4py`, an exception on one rank ends all.
        program = [sys.executable, "-m", "mpi4py", "-m", "benchmarks.rank", suite, output.name]
        environment = {
            **os.environ,
            **launcher.environment,
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _TESTS])),
            "OMP_NUM_THREADS": "1",
            LINK: str(speed),
            **_constant(source, "ENVIRONMENT", {}),
        }
        subprocess.run([*launcher.command, "-n", str(size), *program], env=environment, check=True)
        return [Row(**fields) for fields in json.load(output)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(_SUITES)}; by default all on the CPU"
    )
    parser.add_argument("--mpi", choices=_MPI_NAMES, default="mpich")
    parser.add_argument("--publish", action="store_true", help="update docs/performance.md")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(_SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}; choose from {', '.join(_SUITES)}")
    if args.publish:
        os.environ[report.IS_PUBLISHING] = "1"

    launcher = LAUNCHERS.get(args.mpi, _ZEROMQ)
    for suite in args.suites or _SUITES:
        source = ast.parse(_SUITES[suite].read_text())
        title = (ast.get_docstring(source) or suite).splitlines()[0].rstrip(".")
        if _constant(source, "HOSTS", None) and (reason := why_unavailable()):
            print(f"\n{title}\n\nSkipped: {reason}.", flush=True)
            continue
        if _constant(source, "GPUS", False) and not args.suites:
            continue
        speeds = _constant(source, "LINKS", (1e9,))
        rows = [row for each in speeds for row in _run(suite, source, launcher, each)]
        print(f"\n{title}\n\n{report.table(rows)}", flush=True)
        place = suite if args.mpi == "mpich" else f"{suite}_{args.mpi}"
        # The page shows another network only where it carries data or is the peer.
        if args.publish and (place == suite or report.has_place(place)):
            report.publish(place, title, rows, _hardware(_MPI_NAMES[args.mpi]))


if __name__ == "__main__":
    main()
