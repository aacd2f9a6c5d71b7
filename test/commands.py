"""Runs distopt's commands as a user does, and watches what a job leaves behind."""

import contextlib
import re
import subprocess
import sys
import time

import psutil

from harness.launchers import base_environment, kill_tree

DISTOPTRUN = (sys.executable, "-m", "distopt.cli.run")
DOCTOR = (sys.executable, "-m", "distopt", "doctor")


class Command:
    """A variable in `env` that is None is unset. The outputs go to files in `folder`."""

    def __init__(self, words, folder, env):
        environment = {**base_environment(), "OMP_NUM_THREADS": None, **env}
        self._paths = [folder / f"{name}-{time.monotonic_ns()}" for name in ("out", "err")]
        with open(self._paths[0], "wb") as out, open(self._paths[1], "wb") as err:
            self.process = subprocess.Popen(
                list(map(str, words)),
                env={name: value for name, value in environment.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                cwd=folder,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        kill_tree(self.process)
        print(self.out[-5000:], self.err[-5000:])

    @property
    def out(self):
        return self._paths[0].read_text(errors="replace")

    @property
    def err(self):
        return self._paths[1].read_text(errors="replace")

    @property
    def status(self):
        return self.process.wait(120)

    def lines_of(self, rank):
        return re.findall(rf"^\[{rank}\]<stdout>:(.*)$", self.out, re.MULTILINE)


def run(words, folder, env):
    with Command(words, folder, env) as command:
        command.process.wait(120)
    return command


def wait_until(condition, explain=str, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def none_left_of(process):
    """By the end of the block, or soon after, all present descendants of `process` have ended."""
    members = psutil.Process(process.pid).children(recursive=True)

    def survivors():
        return [member for member in members if is_alive(member)]

    try:
        yield
        wait_until(lambda: not survivors(), lambda: f"left behind: {survivors()}", 30)
    finally:
        for member in survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def segments_in(folders):
    return {path for folder in folders for path in folder.glob("distopt*")}


def assert_no_new_segment(folders, before):
    """That of another test's job has a name for a moment."""
    wait_until(lambda: segments_in(folders) <= before, lambda: segments_in(folders) - before, 10)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
