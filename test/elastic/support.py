"""Runs elastic jobs, and lets their workers bring about faults and tell what they see."""

import json
import os
import signal
import socket
import sys
import textwrap
import time
from pathlib import Path

import psutil

import distopt
from commands import DISTOPTRUN, Command, wait_until

QUICK = {"DISTOPT_DROP_SECONDS": "2", "DISTOPT_GRACE_SECONDS": "5"}


class Job(Command):
    """`program` is Python's text, and runs in `folder`."""

    def __init__(self, folder, flags, program, env=None, prefix=(), launcher=DISTOPTRUN):
        self.folder = folder
        (folder / "train.py").write_text(textwrap.dedent(program))
        (folder / "starts").unlink(missing_ok=True)
        words = [*prefix, *launcher, *str(flags).split(), sys.executable, "train.py"]
        super().__init__(words, folder, {"OMP_NUM_THREADS": "1", **(env or {})})

    def starts(self):
        """What `note_start` has written."""
        path = self.folder / "starts"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return list(map(json.loads, lines))

    def generation(self, condition=bool, after=0, seconds=90):
        """Waits until all ranks of the latest one have started, and returns their notes by rank."""

        def latest():
            assert self.process.poll() is None, self.err[-3000:]
            notes = self.starts()
            number = max((note["generation"] for note in notes), default=0)
            ranks = sorted((n for n in notes if n["generation"] == number), key=lambda n: n["rank"])
            is_whole = ranks and len(ranks) == ranks[0]["size"]
            return number > after and is_whole and condition(ranks) and ranks

        return wait_until(latest, lambda: self.err[-3000:], seconds)

    def of_size(self, size, after=0):
        return self.generation(lambda ranks: len(ranks) == size, after)

    def finish(self, seconds=120):
        (self.folder / "enough").touch()
        return self.process.wait(seconds)


def run(folder, flags, program, env=None, seconds=240, **options):
    with Job(folder, flags, program, env, **options) as job:
        job.process.wait(seconds)
    return job


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def list_hosts(folder, text):
    """For a discovery script that prints the file `hosts`."""
    (folder / "hosts.new").write_text(text)
    (folder / "hosts.new").rename(folder / "hosts")


# For the workers.


def note_start(step):
    seat, process = distopt.world.lifecycle.seat(), psutil.Process()
    note = {
        "generation": seat.generation if seat else 1,
        "rank": distopt.rank(),
        "size": distopt.size(),
        "local_rank": distopt.local_rank(),
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "step": step,
        "resident": process.memory_info().rss,
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
    }
    with open("starts", "a") as file:
        file.write(json.dumps(note) + "\n")


def once(name):
    """True for the first worker that asks."""
    try:
        Path(f"once-{name}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die_once(name, rank, number=signal.SIGKILL):
    if distopt.rank() == rank % distopt.size() and once(name):
        os.kill(os.getpid(), number)


def await_ranks(state, size):
    """Training is so short that a newcomer would miss it."""
    while distopt.size() < size:
        time.sleep(0.05)
        state.check_host_updates()


def has_had_enough():
    return bool(distopt.allreduce(int(os.path.exists("enough")), op=distopt.Max))
