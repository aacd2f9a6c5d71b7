"""Jobs in which a rank raises, exits, stalls or is interrupted."""

import os
import re
import signal
import textwrap
from pathlib import Path

import pytest

from commands import assert_no_new_segment, segments_in, wait_until
from harness.launchers import LAUNCHED_RANK

each_transport = pytest.mark.parametrize("transport", ["auto", "mpi"])

_OPENING = """
import os, signal, sys, time
import numpy as np
import distopt

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

# Short deadlines are not meant for the start of Python and MPI.
names = ["DISTOPT_STALL_WARNING_SECONDS", "DISTOPT_TIMEOUT_SECONDS"]
deadlines = {name: os.environ.pop(name) for name in names if name in os.environ}
distopt.init()
rank = distopt.rank()
distopt.barrier()
if deadlines:
    distopt.shutdown()
    os.environ.update(deadlines)
    distopt.init()
"""


def script(body):
    return _OPENING + textwrap.dedent(body)


def settings(**values):
    return {f"DISTOPT_{name.upper()}": str(value) for name, value in values.items()}


def await_output(jobs, job, pattern):
    return wait_until(lambda: re.search(pattern, jobs.output_of(job)), lambda: jobs.output_of(job))


@pytest.mark.parametrize(
    ("transport", "fault", "others", "message"),
    [
        ("auto", "1 / 0", "distopt.barrier()", "(?s)Traceback.*ZeroDivisionError.*rank 1 failed"),
        ("mpi", "1 / 0", "time.sleep(50)", "ZeroDivisionError"),
        (
            "auto",
            "sys.exit(0)",
            "distopt.allreduce(1, name='loss')",
            r"'loss'.*rank 1 on \S+ exited",
        ),
        ("mpi", "sys.exit(3)", "distopt.barrier()", r"rank 1 on \S+ exited"),
        (
            "auto",
            "os.kill(os.getpid(), signal.SIGKILL)",
            "distopt.barrier()",
            "(?i)killed|signal 9",
        ),
    ],
    ids=["raises", "raises-while-others-compute", "exits", "exits-with-3", "is-killed"],
)
def test_a_failing_rank_ends_the_job_within_seconds(jobs, transport, fault, others, message):
    before = segments_in([Path("/dev/shm")])
    body = f"if rank == 1:\n  say('fault at', time.time())\n  {fault}\n{others}"
    outcome = jobs.run(script(body), 3, env=settings(transport=transport, grace_seconds=0.5))
    assert outcome.status != 0 and re.search(message, outcome.output)
    assert outcome.ended - float(re.search(r"fault at (\S+)", outcome.output)[1]) < 5
    assert_no_new_segment([Path("/dev/shm")], before)


@each_transport
def test_rank_0_goes_on_saving_after_the_others_have_exited(jobs, transport, tmp_path):
    body = """
        if rank == 2:
            distopt.shutdown()
        if rank == 0:
            time.sleep(4.5)
            open("saved", "w").close()
    """
    env = settings(transport=transport, stall_warning_seconds=4, timeout_seconds=4)
    outcome = jobs.run(script(body), 3, env=env)
    assert (outcome.status, outcome.output) == (0, "") and (tmp_path / "saved").exists()


@each_transport
def test_exit_with_requests_that_nobody_awaits(jobs, transport):
    body = """
        import atexit
        distopt.allreduce_async(np.ones(1_000_000), name="everywhere")
        distopt.allreduce_async(np.ones(1), name=f"only on {rank}")
        atexit.register(lambda: say("at exit", distopt.allreduce(2, name="late")))
    """
    outcome = jobs.run(script(body), env=settings(transport=transport))
    assert (outcome.status, outcome.output) == (0, "at exit 2\n" * 2)


@each_transport
def test_a_slow_rank_is_named_by_one_rank_and_waited_for(jobs, transport):
    body = """
        while rank == 1 and not os.path.exists("go"):
            time.sleep(0.02)
        say("sum", distopt.allreduce(1, name="loss", op=distopt.Sum))
    """
    job = jobs.start(script(body), 3, env=settings(transport=transport, stall_warning_seconds=4))
    await_output(jobs, job, r"rank 0 has waited .* allreduce 'loss'. Not there yet: rank 1 on")
    Path(job.args[-1]).with_name("go").touch()
    outcome = jobs.finish(job)
    assert outcome.status == 0 and outcome.output.count("sum 3") == 3
    assert "rank 2 has waited" not in outcome.output


@each_transport
@pytest.mark.parametrize(
    ("stall", "words"),
    [
        ("time.sleep(50)", "Not there yet"),
        # Open MPI wakes a stopped rank before it ends it.
        ("os.kill(os.getpid(), signal.SIGSTOP); time.sleep(50)", "Not answering"),
    ],
    ids=["busy", "stopped"],
)
def test_a_deadline_follows_the_warning_and_ends_the_job(jobs, transport, stall, words):
    body = f"""
        open(f"{{rank}} is through init()", "w").close()
        if rank == 1:
            # ZeroMQ sends from a thread, so a stop could hold back this rank's last message.
            while not os.path.exists("0 is through init()"):
                time.sleep(0.01)
            {stall}
        values = np.ones(3)
        for _ in range(2):
            try:
                distopt.allreduce_(values, name="loss", op=distopt.Sum)
            except distopt.StallError as error:
                say("StallError", values, error)
    """
    # From a warning of 4 s on, a rank has 2 s to answer, which a busy machine needs.
    env = settings(transport=transport, stall_warning_seconds=4, timeout_seconds=6, grace_seconds=0)
    outcome = jobs.run(script(body), env=env, timeout=30)
    culprit = rf"allreduce 'loss'\. {words}.*: rank 1 on"
    assert re.search(f"distopt: rank 0 has waited .*{culprit}", outcome.output)
    assert len(re.findall(rf"StallError \[1. 1. 1.\] .*{culprit}", outcome.output)) == 2
    assert outcome.status != 0


@pytest.mark.parametrize(
    "opening",
    ["", pytest.param("from mpi4py import MPI", marks=pytest.mark.mpi)],
    ids=["plain", "mpi4py"],
)
def test_a_rank_that_never_calls_init(jobs, opening):
    program = f"""
        {opening}
        import os, time, distopt
        if {LAUNCHED_RANK} == 1:
            time.sleep(50)
        distopt.init()
    """
    env = settings(stall_warning_seconds=0.3, timeout_seconds=3)
    outcome = jobs.run(program, env=env, timeout=30)
    assert re.search(r"distopt: .* for all ranks to call init\(\)\.\n", outcome.output)
    assert outcome.status != 0 and "raise DISTOPT_TIMEOUT_SECONDS" in outcome.output


@pytest.mark.mpi
def test_a_deadline_before_mpi_has_reached_the_launcher_ends_the_job(jobs):
    program = """
        import os, time, distopt
        if "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
            time.sleep(50)
        distopt.world.mpi.library.load()
        from mpi4py import MPI
        MPI.Init_thread = lambda _: time.sleep(50)
        distopt.init()
    """
    outcome = jobs.run(program, env=settings(timeout_seconds=0.1), timeout=30)
    assert "raise DISTOPT_TIMEOUT_SECONDS" in outcome.output
    # MPICH's launcher only sometimes ends the others for a plain exit.
    assert outcome.status == (signal.SIGKILL if jobs.launcher.name == "mpich" else 1)


@pytest.mark.parametrize(
    ("transport", "wait"),
    [
        ("auto", "distopt.barrier()"),
        ("mpi", "distopt.allreduce(1)"),
        ("auto", "h = distopt.allreduce_async(1); time.sleep(0.1); distopt.synchronize(h)"),
    ],
    ids=["memory", "mpi", "handle"],
)
def test_ctrl_c_ends_a_wait_and_tells_the_others(jobs, transport, wait):
    body = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        while rank == 1 and not distopt.world.lifecycle.current_world().engine.broken:
            time.sleep(0.02)
        try:
            say("waiting", rank, os.getpid())
            {wait}
        except KeyboardInterrupt:
            say("interrupted")
    """
    job = jobs.start(script(body), env=settings(transport=transport, stall_warning_seconds=0.4))
    pid = int(await_output(jobs, job, r"waiting 0 (\d+)\n")[1])
    await_output(jobs, job, r"rank 0 has waited .* for (barrier|allreduce)")
    os.kill(pid, signal.SIGINT)
    outcome = jobs.finish(job, timeout=10)
    assert outcome.status != 0 and "\ninterrupted\n" in outcome.output
    assert re.search(r"DistoptError: .*rank 0 on \S+ gave up: .* interrupted", outcome.output)


@pytest.mark.parametrize("pending", ["", "ab"])
def test_a_signal_handler_runs_during_a_wait_which_then_goes_on(jobs, pending):
    body = f"""
        # With these, the progress thread is at work when the wait begins.
        handles = [distopt.allreduce_async(1, name=name) for name in {pending!r}[rank : rank + 1]]
        time.sleep(0.1)

        def handler(*_):
            try:
                distopt.barrier()
            except distopt.DistoptError as error:
                say(error)
            open("handled", "w").close()

        if rank == 0:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        while rank == 1 and not os.path.exists("handled"):
            time.sleep(0.02)
        say("sum", distopt.allreduce(1, op=distopt.Sum))
        for handle in handles:
            distopt.allreduce(1, name={pending!r}[1 - rank])
    """
    outcome = jobs.run(script(body))
    assert outcome.status == 0 and outcome.output.count("sum 2") == 2
    assert "barrier was called from a signal handler" in outcome.output


def test_a_daemon_thread_may_be_in_a_collective_at_exit(jobs):
    body = """
        import threading

        def forever():
            try:
                while True:
                    distopt.allreduce(np.ones(1000))
            except (distopt.DistoptError, ValueError):
                pass

        threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.1)
    """
    outcome = jobs.run(script(body))
    assert (outcome.status, outcome.output) == (0, "")


def test_a_daemon_thread_may_leave_the_core_while_python_ends(jobs):
    body = """
        import threading
        from distopt.world.lifecycle import current_world

        def forever(engine):
            while True:
                engine.wait_until_closed()

        engine = current_world().engine
        distopt.shutdown()
        threading.Thread(target=forever, args=[engine], daemon=True).start()
        time.sleep(0.1)
    """
    outcome = jobs.run(script(body), None)
    assert (outcome.status, outcome.output) == (0, "")
