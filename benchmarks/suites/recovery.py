"""Going on after `kill -9` of one of 3 ranks."""

import contextlib
import math
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.rows import Row, format_seconds
from commands import DISTOPTRUN, Command, wait_until

HOSTS = (1,)  # the peers listen on all addresses
LINKS = (None,)

_WORKER = str(Path(__file__).with_name("_recovering.py"))
_TORCHFT = str(Path(sys.prefix, "torchft"))  # with dependencies that TensorFlow cannot have
_TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
_JOBS = {
    "distopt": [*DISTOPTRUN, "-np", "3", "--min-np", "2", sys.executable, _WORKER, "distopt"],
    "torchft": [sys.executable, _WORKER, "torchft_job", "60000", "5000"],
    "torchft, tuned": [sys.executable, _WORKER, "torchft_job", "100", "500"],
    "torchrun": [*_TORCHRUN, "--max-restarts=99", _WORKER, "torchrun"],
}
_KILLS, _TARGET_SECONDS = 3, 0.5
_SECONDS_BETWEEN_KILLS, _SECONDS_OF_TRAINING = (30, 15), 30
# For the model of 1,000 ranks.
_STEP_SECONDS, _SAVE_SECONDS, _COMMIT_SHARE, _GROWTH = 1.0, 10.0, 0.1, math.log(1000, 3)


@contextlib.contextmanager
def _training(name: str, sleep_seconds: float) -> Iterator[tuple[Command, Path]]:
    outer = {key: None for key in os.environ if key.startswith(("PMI_", "MPI_LOCAL"))}
    env = {**outer, "OMP_NUM_THREADS": "1", "SLEEP_SECONDS": str(sleep_seconds)}
    env |= {"PYTHONPATH": _TORCHFT} if name.startswith("torchft") else {}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(None),
        Command(_JOBS[name], Path(folder), env) as job,
    ):
        wait_until(lambda: len(_events(job, "update")) > 10, lambda: job.err)
        time.sleep(3 * name.startswith("torchft"))  # it starts as soon as two are there
        yield job, Path(folder)


def _events(job: Command, kind: str) -> list[tuple[int, float]]:
    return [(int(step), float(at)) for step, at in re.findall(rf" {kind} (\d+) (\S+) ", job.out)]


def _recovery(name: str) -> float:
    with _training(name, 0.005) as (job, folder):
        (folder / "kill").touch()
        [(last, killed_at)] = wait_until(lambda: _events(job, "kill"))

        def next_updates() -> list[float]:
            return [at for step, at in _events(job, "update") if at > killed_at and step != last]

        return wait_until(next_updates, lambda: job.err)[0] - killed_at


def _rate(name: str, between_kills: float) -> float:
    """The updates that count, per second."""
    seconds = _SECONDS_OF_TRAINING if between_kills < math.inf else 5
    with _training(name, 0.05) as (job, folder):
        first, start = _events(job, "update")[-1][0], time.monotonic()
        while (left := start + seconds - time.monotonic()) > 0.01:
            if between_kills < math.inf:
                (folder / "kill").touch()
            time.sleep(min(left, between_kills))
        return (max(_events(job, "update"))[0] - first) / seconds


def _plot(measured: Mapping[str, list[float]], pauses: Mapping[str, float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    here, large = figure.subplots(1, 2, sharey=True)
    for name, shares in measured.items():
        here.plot([0, *(3600 / each for each in _SECONDS_BETWEEN_KILLS)], shares, "o-", label=name)
    hourly = np.geomspace(0.1, 300)
    rate = hourly / 3600
    # A loss and its replacement are two changes of the ranks.
    own = 2 * _GROWTH * pauses["distopt"] + _STEP_SECONDS / 2
    large.semilogx(hourly, (1 - _COMMIT_SHARE) / (1 + rate * own), label="distopt")
    interval = np.sqrt(2 * _SAVE_SECONDS / rate)  # Young's
    wasted = _SAVE_SECONDS / interval + rate * (interval / 2 + pauses["torchrun"] + _SAVE_SECONDS)
    large.semilogx(hourly, 1 / (1 + wasted), label="torchrun")
    for name in ("torchft", "torchft, tuned"):
        large.semilogx(hourly, 1 / (1 + rate * (pauses[name] + _STEP_SECONDS)), label=name)
    here.set(title="Measured on 3 ranks", ylabel="useful time", ylim=(0, 1.05))
    large.set(title="Modelled for 1,000 ranks")
    for axes in (here, large):
        axes.set_xlabel("failures in an hour")
        axes.legend()
    report.save(figure, "useful_time")


def run() -> Iterator[Row]:
    pauses = {name: statistics.median(_recovery(name) for _ in range(_KILLS)) for name in _JOBS}
    own = pauses["distopt"]
    for peer, theirs in {"the target": _TARGET_SECONDS, **pauses}.items():
        if peer != "distopt":
            figures = map(format_seconds, (own, theirs))
            yield Row("from the kill to the next update", peer, *figures, theirs / own, target=1)

    shares = {}
    for name in ("distopt", "torchrun"):
        rates = [_rate(name, between) for between in (math.inf, *_SECONDS_BETWEEN_KILLS)]
        shares[name] = [rate / rates[0] for rate in rates]
    for turn, between in enumerate(_SECONDS_BETWEEN_KILLS, 1):
        ours, theirs = (each[turn] for each in shares.values())
        case = f"useful time with a kill every {between} s"
        yield Row(case, "torchrun", f"{ours:.0%}", f"{theirs:.0%}", ours / max(theirs, 0.01))
    if report.IS_PUBLISHING in os.environ:
        _plot(shares, pauses)
