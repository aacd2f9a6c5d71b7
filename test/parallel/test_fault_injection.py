"""A kill, a stop, an exception, Ctrl-C or a cut link inside a collective, on every transport.

The seed chooses the collective, its size, the victim and the moment. `--full` runs all cases.
"""

import contextlib
import itertools
import random
import re
import socket
from pathlib import Path

import psutil
import pytest

from commands import assert_no_new_segment, none_left_of, segments_in, wait_until
from hosts.namespaces import hosts_or_skip

_RANK = Path(__file__).with_name("faulty_rank.py")
_FAULTS = ("kill", "stop", "exception", "ctrl-c", "cut")
# Each transport's setting, and whether its three ranks are spread over two hosts.
_TRANSPORTS = {
    "memory": ("auto", False),
    "mpi": ("mpi", False),
    "hosts": ("auto", True),
    "torch": ("torch", False),
    "torch-hosts": ("torch", True),
}
_SAMPLE = [("kill", "hosts", 0), ("exception", "mpi", 2), ("ctrl-c", "memory", 1)]
_SAMPLE += [("stop", "memory", 3), ("cut", "hosts", 4)]
_DEADLINE = 3
_SLACK = 20  # for a busy machine to end the processes


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        pairs = itertools.product(_FAULTS, _TRANSPORTS)
        pairs = [pair for pair in pairs if pair[0] != "cut" or _TRANSPORTS[pair[1]][1]]
        matrix = [(*pair, 7 * index + 100 * n) for index, pair in enumerate(pairs) for n in (0, 1)]
        cases = _SAMPLE + matrix if metafunc.config.option.full else _SAMPLE
        metafunc.parametrize(("fault", "transport", "seed"), cases)


def test_a_fault_ends_the_job_and_leaves_nothing(jobs, tmp_path, fault, transport, seed):
    setting, is_spread = _TRANSPORTS[transport]
    victim, is_silent = random.Random(f"victim {seed}").randrange(3), fault in ("stop", "cut")
    with hosts_or_skip(2) if is_spread else contextlib.nullcontext() as hosts:
        folders = [hosts.shared_memory(host) for host in (0, 1)] if hosts else [Path("/dev/shm")]
        before = segments_in(folders)
        job = jobs.start(
            _RANK,
            3,
            args=[fault, victim, seed, _DEADLINE if is_silent else 0],
            env={"DISTOPT_TRANSPORT": setting, "DISTOPT_GRACE_SECONDS": "1"},
            launcher=hosts and hosts.launcher(jobs.launcher, [2, 1]),
        )

        def output():
            return jobs.output_of(job)

        def await_text(text, count=1):
            wait_until(lambda: output().count(text) == count or job.poll() is not None, output, 120)
            assert output().count(text) == count, output()

        await_text(" is ready", 3)
        with none_left_of(job):
            (tmp_path / "go").touch()
            await_text("cut the link" if fault == "cut" else "fault at")
            if fault == "cut":
                hosts.cut(1)
                wait_until(lambda: not ranks_on(hosts), output, _DEADLINE + _SLACK)
                if jobs.launcher.name == "openmpi":
                    hosts.mend(1)  # its mpirun waits for the host, long after all ranks have ended
            outcome = jobs.finish(job, _DEADLINE + _SLACK)
        if hosts:
            wait_until(lambda: not hosts.processes(), hosts.processes, _SLACK)
        assert_no_new_segment(folders, before)

    assert outcome.status != 0 and "WRONG RESULT" not in outcome.output
    if is_silent:
        missing = 2 if fault == "cut" else victim
        host = f"host{missing // 2}" if is_spread else re.escape(socket.gethostname())
        report = rf"got StallError: .*'checked'.*Not answering .*: rank {missing} on {host}\."
        assert re.search(report, outcome.output)
    elif fault != "kill":
        error = "KeyboardInterrupt" if fault == "ctrl-c" else "ArithmeticError: injected"
        assert error in outcome.output


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_a_fault_while_the_segment_is_set_up(jobs, tmp_path, fault):
    program = f"""
        import os, signal, time, distopt
        distopt.init()
        distopt.barrier()
        distopt.shutdown()
        reserve = os.posix_fallocate

        def reserve_and_fail(*arguments):
            reserve(*arguments)
            os.write(1, b"reserved")
            while not os.path.exists("go"):
                time.sleep(0.02)
            os.kill(os.getpid(), signal.{fault})

        os.posix_fallocate = reserve_and_fail
        os.environ["DISTOPT_TIMEOUT_SECONDS"] = "{_DEADLINE}"
        distopt.init()
    """
    before = segments_in([Path("/dev/shm")])
    job = jobs.start(program, env={"DISTOPT_GRACE_SECONDS": "0"})
    wait_until(lambda: "reserved" in jobs.output_of(job), lambda: jobs.output_of(job))
    with none_left_of(job):
        (tmp_path / "go").touch()
        assert jobs.finish(job, _DEADLINE + _SLACK).status != 0
    assert_no_new_segment([Path("/dev/shm")], before)


def ranks_on(hosts):
    ranks = []
    for process in hosts.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name().startswith("python"):
                ranks.append(process)
    return ranks
