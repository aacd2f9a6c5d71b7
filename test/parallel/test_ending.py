"""A rank's end never cuts another's work short: not on a signal, and after a crash not at once."""

import os
import re
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from commands import none_left_of, wait_until
from harness.launchers import LAUNCHED_RANK, Launcher
from hosts.namespaces import hosts_or_skip

_OPENING = """
import atexit, os, signal, sys, threading, time
import numpy as np
import distopt

def mark(name):
    open(name, "w").close()

def await_mark(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def interrupt_next_wait(seconds):
    '''The thread cannot get the GIL before this one blocks, however slowly it gets there.'''
    def interrupt():
        is_due.wait()
        time.sleep(seconds)
        os.kill(os.getpid(), signal.SIGINT)

    sys.setswitchinterval(100)
    is_due = threading.Event()
    threading.Thread(target=interrupt).start()
    is_due.set()

def save():
    '''Outlasts a short grace. Only Python's own end flushes the file.'''
    global checkpoint
    checkpoint = open("checkpoint", "w")
    time.sleep(0.7)
    checkpoint.write("whole")

signal.signal(signal.SIGINT, signal.default_int_handler)
distopt.init(MEMBERS)
rank = LAUNCHED_RANK
pids = distopt.allgather_object(os.getpid())
atexit.register(mark, f"{rank} has ended")
"""
_SHORT_GRACE = {"DISTOPT_GRACE_SECONDS": "0.2"}
_LONG_GRACE = {"DISTOPT_GRACE_SECONDS": "600"}


def script(body, comm=None):
    return _OPENING.replace("MEMBERS", str(comm)).replace(
        "LAUNCHED_RANK", LAUNCHED_RANK
    ) + textwrap.dedent(body)


def distoptrun(jobs):
    if jobs.launcher.name == "none":
        return jobs.launcher
    command = ("sh", "-c", 'shift; exec "$0" -m distopt.cli.run -np "$@"', sys.executable)
    return Launcher("distoptrun", command, jobs.launcher.environment)


def launcher_named(name, jobs):
    return distoptrun(jobs) if name == "distoptrun" else jobs.launcher


def is_saved(folder):
    return Path(folder, "checkpoint").read_text() == "whole"


def only_with_full(request):
    if not request.config.option.full:
        pytest.skip("runs with --full")


@pytest.mark.parametrize(
    ("launcher", "name", "transport"),
    [("distoptrun", "SIGTERM", "auto"), ("mpirun", "SIGINT", "mpi")],
)
def test_rank_0_saves_on_a_signal_to_the_launcher(jobs, tmp_path, launcher, name, transport):
    """Rank 1 is interrupted in a collective, and rank 2 has finished."""
    body = """
        def save_and_exit(*_):
            if rank == 0:
                await_mark("1 has ended")
                save()
            sys.exit(0)

        signal.signal(signal.SIGTERM, save_and_exit)
        pair = distopt.add_process_set([0, 1])
        try:
            if rank == 0:
                await_mark("2 has ended")
                await_mark("1 is trying")
                time.sleep(0.2)
                print("ready", *pids)
                time.sleep(600)
            if rank == 1:
                mark("1 is trying")
                distopt.allreduce(np.ones(1000), process_set=pair)
        except KeyboardInterrupt:
            save_and_exit()
    """
    env = {**_SHORT_GRACE, "DISTOPT_TRANSPORT": transport}
    job = jobs.start(script(body), 3, env=env, launcher=launcher_named(launcher, jobs))
    ready = wait_until(lambda: re.search(r"ready (.*)\n", jobs.output_of(job)))
    # Open MPI's own launcher passes on no signal that it does not follow with SIGKILL.
    is_harsh = (launcher, jobs.launcher.name) == ("mpirun", "openmpi")
    with none_left_of(job):
        for pid in map(int, ready[1].split()) if is_harsh else [job.pid]:
            os.kill(pid, signal.Signals[name])
        outcome = jobs.finish(job)
    assert outcome.status == 0 and is_saved(tmp_path)
    assert not re.search("distopt|WARN|Traceback", outcome.output)


@pytest.mark.parametrize("first", ["leaves", "waits", "raises"])
def test_ctrl_c_that_comes_late_is_still_keyboard_interrupt(jobs, tmp_path, first):
    body = f"""
        if rank == 1:
            atexit.register(mark, "go")
            try:
                interrupt_next_wait(0.2)
                distopt.barrier() if {first == "waits"} else time.sleep(600)
            except KeyboardInterrupt:
                if {first == "raises"}:
                    raise
        else:
            await_mark("go")
            try:
                interrupt_next_wait(0.2)
                distopt.allreduce(1)
            except KeyboardInterrupt:
                save()
    """
    outcome = jobs.run(script(body), env=_SHORT_GRACE)
    assert outcome.status == (130 if first == "raises" else 0) and is_saved(tmp_path)
    assert not re.search("DistoptError|BAD TERMINATION", outcome.output)


def test_an_error_that_follows_from_an_interruption_is_no_crash(jobs, tmp_path):
    body = """
        if rank == 0:
            try:
                interrupt_next_wait(0.1)
                distopt.barrier()
            except KeyboardInterrupt:
                mark("interrupted")
                await_mark("1 has ended")
                save()
        else:
            await_mark("interrupted")
            distopt.allreduce(1)
            distopt.allreduce(1)
    """
    outcome = jobs.run(script(body), env=_SHORT_GRACE)
    assert outcome.status == 1 and is_saved(tmp_path)
    assert re.search("DistoptError: .*rank 0 .* interrupted", outcome.output)


def test_ctrl_c_in_one_of_two_jobs_leaves_the_other_alone(jobs, tmp_path):
    body = """
        if rank == 1:
            interrupt_next_wait(0.1)
            distopt.barrier()
        await_mark("1 has ended")
        if rank == 0:
            save()
    """
    comm = "[1, 2] if LAUNCHED_RANK else [0]"
    outcome = jobs.run(script(body, comm), 3, env=_SHORT_GRACE)
    assert outcome.status == 130 and is_saved(tmp_path)


def test_ctrl_c_between_hosts_leaves_no_message_behind(jobs, request, tmp_path):
    only_with_full(request)
    body = """
        if rank == 2:
            threading.Timer(0.3, lambda: [os.kill(pid, signal.SIGINT) for pid in pids]).start()
        try:
            while True:
                distopt.alltoall(distopt.allreduce(np.ones(300_000)))
        except KeyboardInterrupt:
            if rank == 0:
                save()
    """
    with hosts_or_skip(2) as hosts:
        launcher = hosts.launcher(jobs.launcher, [2, 1])
        outcome = jobs.run(script(body), 3, launcher=launcher)
    assert (outcome.status, outcome.output) == (0, "") and is_saved(tmp_path)


def test_a_rank_that_saves_in_a_handler_within_a_wait_still_answers(jobs):
    body = """
        distopt.shutdown()
        os.environ["DISTOPT_STALL_WARNING_SECONDS"] = "1"
        distopt.init()
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: (mark("saving"), await_mark("saved")))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            distopt.allreduce(1, name="first")
        else:
            await_mark("saving")
        second = distopt.allreduce_async(1, name="second")
        if rank == 1:
            await_mark("saved")
            distopt.allreduce(1, name="first")
        distopt.synchronize(second)
    """
    job = jobs.start(script(body))
    wait_until(lambda: re.search("rank 1 has waited.*Not there yet: rank 0", jobs.output_of(job)))
    Path(job.args[-1]).with_name("saved").touch()
    assert jobs.finish(job).status == 0


def test_sigterm_waits_for_the_one_rank_that_handles_it(jobs, tmp_path):
    body = """
        stop = threading.Event()
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: stop.set())
            for pid in reversed(pids):
                os.kill(pid, signal.SIGTERM)
        assert rank == 0 or signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        while not distopt.broadcast_object(stop.is_set()):
            continue
        if rank == 0:
            save()
    """
    outcome = jobs.run(script(body), env=_LONG_GRACE)
    assert outcome.status == 0 and is_saved(tmp_path)


@pytest.mark.parametrize("victims", ["pids", "pids[:1]"], ids=["all", "one"])
def test_sigterm_that_no_rank_handles_ends_the_job(jobs, victims):
    body = f"""
        if not (child := os.fork()):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        distopt.barrier()
        if os.getpid() in {victims}:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)
    """
    outcome = jobs.run(script(body), env=_LONG_GRACE if victims == "pids" else _SHORT_GRACE)
    assert outcome.status != 0 and "Traceback" not in outcome.output
    assert victims == "pids" or "rank 0 got SIGTERM and has no handler" in outcome.output


@pytest.mark.parametrize(
    "opening",
    ["", pytest.param("from mpi4py import MPI", marks=pytest.mark.mpi)],
    ids=["plain", "mpi4py"],
)
def test_after_a_crash_the_others_learn_why_and_save(jobs, request, tmp_path, opening):
    if opening:
        only_with_full(request)
    body = """
        if rank == 1:
            distopt.allreduce_async(np.ones(300_000), name="pending")
            1 / 0
        try:
            distopt.barrier()
        except distopt.DistoptError as error:
            print("caught", error)
            save()
    """
    outcome = jobs.run(opening + script(body), env={**_LONG_GRACE, "DISTOPT_TRANSPORT": "mpi"})
    assert outcome.status == 1 and is_saved(tmp_path) and "WARN" not in outcome.output
    assert "rank 1 failed. The other ranks have 600 s to end." in outcome.output
    assert re.search("caught .*rank 1 on .* raised ZeroDivisionError: division by", outcome.output)


def test_the_grace_runs_out_though_the_crashed_rank_cannot_exit(jobs):
    body = """
        threading.Thread(target=time.sleep, args=[600]).start()
        1 / (1 - rank)
    """
    outcome = jobs.run(script(body), env=_SHORT_GRACE)
    assert outcome.status != 0
    assert re.search("waited 0.2 s for the other ranks .*DISTOPT_GRACE_SECONDS", outcome.output)


def test_an_interrupted_rank_waits_aloud_and_not_for_one_that_has_stopped(jobs, request):
    only_with_full(request)
    body = """
        if rank == 0:
            raise KeyboardInterrupt
        await_mark("0 has ended")
        time.sleep(1.5)
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)
    """
    limits = {"DISTOPT_STALL_WARNING_SECONDS": "1", "DISTOPT_TIMEOUT_SECONDS": "8"}
    outcome = jobs.run(script(body), env={**_SHORT_GRACE, **limits})
    assert outcome.status != 0 and "waited 1 s for the other ranks to end.\n" in outcome.output
    assert re.search(r"to exit\. Not answering .*rank 1 on .* have 0.2 s", outcome.output)


@pytest.mark.parametrize(
    ("launcher", "fault", "words"),
    [
        ("mpirun", "os._exit(0)", "rank 1 on .* has vanished|rank 1 (?s:.*) exiting improperly"),
        ("distoptrun", "os._exit(0)", r"(\[1\]|rank 1).* has vanished with status 0"),
        ("distoptrun", "os.kill(pids[1], signal.SIGKILL)", r"(\[1\]|rank 1).* killed by signal 9"),
    ],
    ids=["mpirun-exit", "distoptrun-exit", "distoptrun-kill"],
)
def test_a_rank_that_vanishes_fails_the_job(jobs, request, tmp_path, launcher, fault, words):
    if launcher == "distoptrun" and "_exit" in fault:
        only_with_full(request)
    body = f"""
        if rank == 1:
            if not os.fork():  # as a data loader's worker, which outlives it
                await_mark("over")
                os._exit(0)
            mark("vanishing")
            {fault}
        await_mark("vanishing")
        save()
        checkpoint.close()
    """
    env = {"DISTOPT_GRACE_SECONDS": "2"}
    try:
        outcome = jobs.run(script(body), env=env, launcher=launcher_named(launcher, jobs))
    finally:
        (tmp_path / "over").touch()
    assert outcome.status != 0 and re.search(words, outcome.output)
    assert (launcher, jobs.launcher.name) == ("mpirun", "openmpi") or is_saved(tmp_path)


def test_distoptrun_gives_no_grace_where_no_rank_is_left(jobs):
    outcome = jobs.run(script("os._exit(3)"), env=_LONG_GRACE, launcher=distoptrun(jobs))
    assert (
        outcome.status == 3
        and len(re.findall("vanished with status 3.* to end", outcome.output)) == 2
    )


def test_the_status_of_ranks_that_vanish_is_the_jobs(jobs):
    assert jobs.run(script("os._exit(3)"), env=_SHORT_GRACE).status == 3


def test_a_rank_that_raises_before_init_ends_a_job_of_distoptrun(jobs):
    program = f"""
        import os, distopt
        1 / (1 - {LAUNCHED_RANK})
        distopt.init()
    """
    outcome = jobs.run(program, env=_LONG_GRACE, launcher=distoptrun(jobs))
    assert outcome.status != 0 and "ZeroDivisionError" in outcome.output
