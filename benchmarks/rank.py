"""Runs one suite on this rank. Rank 0 writes its rows as JSON."""

import dataclasses
import importlib
import json
import sys
from pathlib import Path

from mpi4py import MPI


def main(suite: str, output: str) -> None:
    rows = list(importlib.import_module(f"benchmarks.suites.{suite}").run())
    if MPI.COMM_WORLD.rank == 0:
        Path(output).write_text(json.dumps([dataclasses.asdict(row) for row in rows]))


if __name__ == "__main__":
    main(*sys.argv[1:])
