"""Runs a job as a command of the shell: with its signals, its input and its last words."""

import contextlib
import os

from distopt.launching.job import Job
from distopt.launching.output import note


def run(job: Job, start_timeout: float = 0) -> int:
    job.signals.listen()
    input = None
    with contextlib.suppress(OSError):  # there may be none
        input = None if is_in_background() else os.dup(0)
    return job.run(start_timeout, input)


def tell_cause(job: Job) -> None:
    if cause := job.first_cause():
        note(f"the first failure: {cause.text.rstrip('.')}.")


def is_in_background() -> bool:
    """Whether reading the terminal would take input away from the shell."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False
