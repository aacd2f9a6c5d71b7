"""distoptrun without MPI, where its surroundings are unkind."""

import signal
import subprocess
import sys
import time

import psutil

from commands import DISTOPTRUN, Command, none_left_of, run, wait_until
from hosts.namespaces import hosts_or_skip
from launchers.support import SUM


def test_signals_pass_a_reader_that_has_stopped(tmp_path):
    script = "trap 'touch told' TERM; echo ready; sleep 0.5; yes & while :; do sleep 0.1; done"
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "cwd": tmp_path}
    words = [*DISTOPTRUN, "--gloo", "-np", "1", "sh", "-c", f"exec 2>/dev/null; {script}"]
    with subprocess.Popen(words, **options) as job:
        assert job.stdout.readline().endswith(b"ready\n")
        time.sleep(1)
        with none_left_of(job):
            job.terminate()
            wait_until((tmp_path / "told").exists)
            job.send_signal(signal.SIGINT)
            assert job.wait(60) == 128 + signal.SIGTERM


def test_a_scheduler_may_signal_the_agent_too(tmp_path):
    script = "trap 'sleep 0.3; echo saved; exit' USR1; echo ready; while :; do sleep 0.1; done"
    with Command([*DISTOPTRUN, "--gloo", "-np", 2, "sh", "-c", script], tmp_path, {}) as job:
        wait_until(lambda: job.out.count("ready") == 2, lambda: job.err)
        [agent] = psutil.Process(job.process.pid).children()
        for process in agent, *agent.children():
            process.send_signal(signal.SIGUSR1)
        assert job.status == 0 and job.out.count("saved") == 2


def test_a_script_with_many_open_files(tmp_path):
    program = f"""if True:
        import os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        files = [os.dup(0) for _ in range(1100)]
        {SUM}
    """
    job = run([*DISTOPTRUN, "--gloo", "-np", 2, sys.executable, "-c", program], tmp_path, {})
    assert job.status == 0 and job.out.count("sum 2") == 2


def test_a_job_that_encrypts_is_not_started_by_mpirun(tmp_path):
    job = run([*DISTOPTRUN, "--verbose", "-np", 1, "true"], tmp_path, {"DISTOPT_ENCRYPT": "1"})
    assert job.status == 0 and "MPI: none" in job.err


def test_an_interface_that_does_not_exist(tmp_path):
    flags = ["--gloo", "-H", "host0,host1", "--network-interfaces", "ib1"]
    with hosts_or_skip(2) as hosts:
        words = [*hosts.enter(0), *DISTOPTRUN, *flags, sys.executable, "-c", SUM]
        job = run(words, tmp_path, hosts.environment())
    assert job.status == 1 and job.err.count("is 'ib1', but the interfaces that are up") >= 2
