"""Runs the command lines that it is given, and checks that each has trained one good model."""

import runpy
import sys
from pathlib import Path

import distopt
from distopt.horovod.modules import SOURCES

if __name__ == "__main__":
    for command in sys.argv[1:]:
        sys.argv = command.split()
        outcome = runpy.run_path(str(Path(__file__).with_name(sys.argv[0])), run_name="__main__")
        weights = b"".join(array.tobytes() for array in outcome["weights"])
        assert outcome["accuracy"] > 0.9, (command, outcome["accuracy"])
        assert len(set(distopt.allgather_object((weights, outcome["accuracy"])))) == 1, command

    # Costs nothing here, where the framework is loaded.
    for name in SOURCES:
        if ".".join(name.split(".")[:2]) in sys.modules:
            exec(f"from {name} import *", {})
