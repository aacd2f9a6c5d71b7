"""The doctor's trial of an allreduce, in the job at hand or in one that it starts."""

import subprocess
import sys
import time

import numpy as np

import distopt
from distopt.cli import installed
from distopt.cli.findings import Finding, problem, warning
from distopt.world import lifecycle

DEADLINE_SECONDS = installed.PROBE_SECONDS + 30
_PROBE_BYTES = 4 * 2**20
_PROBE_SECONDS = 0.3
_SLOW_LINK = 50e6  # bytes a second: half of gigabit Ethernet
_LINKS = {"100 Mbit/s or less": 3e8, "About 1 Gbit/s": 3e9, "10 Gbit/s or more": np.inf}
_TRIAL = "from distopt.cli.bandwidth import try_job; try_job()"


def try_job() -> None:
    """Runs on the ranks that the doctor starts itself."""
    distopt.init()
    finding = measure()
    if distopt.rank() == 0:
        print(f"{finding.grade}: {finding.text}")


def measure() -> Finding:
    """All ranks call it."""
    world, seconds = lifecycle.current_world(), list[float]()
    values = np.empty(_PROBE_BYTES // 4, np.float32)
    while len(seconds) < 2 or (sum(seconds) < _PROBE_SECONDS and len(seconds) < 20):
        values.fill(world.place.rank == 0)
        distopt.barrier()
        begin = time.perf_counter()
        distopt.allreduce_(values, op=distopt.Sum)
        outcome = np.array([time.perf_counter() - begin, (values != 1).any()])
        slowest, is_wrong = distopt.allreduce(outcome, op=distopt.Max)
        if is_wrong:
            remedy = "Do not train here. Try DISTOPT_TRANSPORT=mpi, and another MPI library."
            return problem("Bandwidth", "an allreduce gave a wrong sum", remedy)
        seconds.append(slowest)
    speed = _PROBE_BYTES / min(seconds)
    text = (
        f"{speed / 1e6:,.0f} MB/s in an allreduce of {_PROBE_BYTES // 2**20} MiB "
        f"on {world.place.size} ranks, by {world.transport}"
    )
    if not world.spans_hosts:
        return Finding("Bandwidth", text)
    hosts = world.place.cross_size  # as rank 0 sees it, which reports
    bits = 8 * speed * 2 * (hosts - 1) / hosts
    row = next(name for name, most in _LINKS.items() if bits < most)
    text += f". The link carries {bits / 1e6:,.0f} Mbit/s: see {row!r} in docs/slow-links.md"
    if speed < _SLOW_LINK:
        return warning("Bandwidth", text, "Choose the fastest network with --network-interfaces.")
    return Finding("Bandwidth", text)


def start_trial() -> Finding:
    command = [sys.executable, "-m", "distopt.cli.run", "-H", "localhost:2"]
    command += [sys.executable, "-c", _TRIAL]
    remedy = "Run `distoptrun -np 2 --verbose distopt doctor` to see all of MPI's messages."
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=DEADLINE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return problem("Bandwidth", f"a job of 2 ranks took over {DEADLINE_SECONDS} s", remedy)
    if result.returncode == 0 and "<stdout>:ok: " in result.stdout:
        return Finding("Bandwidth", result.stdout.partition("<stdout>:ok: ")[2].splitlines()[0])
    last_words = (result.stdout + result.stderr).strip().rpartition("\n")[2]
    return problem("Bandwidth", f"a job of 2 ranks failed: {last_words}", remedy)
