"""Runs a job as a command of the shell: with its signals, its input and its last words."""

import contextlib
import os
import signal
from collections.abc import Callable

from distopt.launching.job import Job
from distopt.launching.output import note

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def run(job: Job, start_timeout: float = 0) -> int:
    pass_on_signals(job.pass_on)
    input = None
    with contextlib.suppress(OSError):  # there may be none
        input = None if is_in_background() else os.dup(0)
    return job.run(start_timeout, input)


def tell_cause(job: Job) -> None:
    if cause := job.first_cause():
        note(f"the first failure: {cause.text.rstrip('.')}.")


def pass_on_signals(handler: Callable[[int], object]) -> None:
    for number in (*ENDING, signal.SIGUSR1):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, lambda number, _: handler(number))


def is_in_background() -> bool:
    """Whether reading the terminal would take input away from the shell."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False
