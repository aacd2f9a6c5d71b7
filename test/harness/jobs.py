"""Jobs of their own, for what cannot share processes: launching, exiting and faults."""

import subprocess
import textwrap
import time
from dataclasses import dataclass

import pytest

from harness.launchers import kill_tree


@dataclass
class Outcome:
    status: int
    output: str  # standard output and error, of all ranks
    ended: float  # by time.time()


class Jobs:
    def __init__(self, launcher, folder):
        self.launcher = launcher
        self._folder = folder
        self._outputs = {}

    def run(self, program, size=2, *, timeout=60, **details):
        return self.finish(self.start(program, size, **details), timeout)

    def start(self, program, size=2, *, args=(), env=None, launcher=None):
        """`program` is a script's path, or source text. With `size=None` there is no launcher."""
        stem = self._folder / f"job{len(self._outputs)}"
        if isinstance(program, str):
            stem.with_suffix(".py").write_text(textwrap.dedent(program))
            program = stem.with_suffix(".py")
        with open(stem.with_suffix(".log"), "wb") as log:
            process = (launcher or self.launcher).start(
                size,
                [program, *args],
                env,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=self._folder,
            )
        self._outputs[process] = stem.with_suffix(".log")
        return process

    def output_of(self, process):
        return self._outputs[process].read_text(errors="replace")

    def finish(self, process, timeout=60):
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"The job took over {timeout} s:\n{self.output_of(process)}")
        outcome = Outcome(status, self.output_of(process), time.time())
        print(outcome.output)
        return outcome

    def close(self):
        for process in self._outputs:
            kill_tree(process)
