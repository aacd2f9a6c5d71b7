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
from harness.launchers import LAUNCHED_RANK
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


_STOPS_BEFORE_A_WAIT = f"""
    import atexit, itertools, os, signal, sys, time

    def mark_end_of_phase():
        os.write(1, f"phase ends at {{waits[-1]}}\\n".encode() * is_victim)

    atexit.register(mark_end_of_phase)  # before the import, to run after distopt's own
    import distopt
    from distopt.world.mpi.communicator import Communicator
    from distopt.world.zeromq.peers import Peers

    is_victim, waits = {LAUNCHED_RANK} == 1, [0]

    def count(library, name):
        def counted(*arguments, wait=getattr(library, name)):
            waits.append(len(waits))
            if is_victim and waits[-1] == int(sys.argv[1]):
                os.write(1, b"stopping\\n")
                os.kill(os.getpid(), signal.SIGSTOP)
                time.sleep(600)  # Open MPI wakes a stopped rank before it ends it
            return wait(*arguments)

        setattr(library, name, counted)

    for library in (Communicator, Peers):
        for name in ("allgather", "begin_barrier", "duplicate", "on_this_host", "split"):
            count(library, name)

    # The deadline is not meant for the start of Python.
    marks = [f"{{sys.argv[1]}} {{each}}" for each in (is_victim, not is_victim)]
    open(marks[0], "w").close()
    while not os.path.exists(marks[1]):
        time.sleep(0.01)
    distopt.init()
    mark_end_of_phase()
    distopt.add_process_set([0])
    mark_end_of_phase()
"""


def test_every_wait_outside_the_engine_has_the_deadline(jobs, request):
    env = {"DISTOPT_TIMEOUT_SECONDS": "5", "DISTOPT_GRACE_SECONDS": "0"}
    whole = jobs.run(_STOPS_BEFORE_A_WAIT, args=[0], env=env)
    last_waits = sorted(map(int, set(re.findall(r"phase ends at (\d+)", whole.output))))
    assert whole.status == 0 and len(last_waits) == 3  # of init(), the set and the exit
    for wait in range(1, last_waits[-1] + 1) if request.config.option.full else last_waits:
        outcome = jobs.run(_STOPS_BEFORE_A_WAIT, args=[wait], env=env, timeout=5 + _SLACK)
        assert outcome.status != 0 and "stopping\n" in outcome.output
        assert "raise DISTOPT_TIMEOUT_SECONDS" in outcome.output


def ranks_on(hosts):
    ranks = []
    for process in hosts.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name().startswith("python"):
                ranks.append(process)
    return ranks
