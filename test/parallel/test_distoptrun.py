"""Jobs that distoptrun starts, on this host and on others."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time

import pytest

from commands import DISTOPTRUN, Command, none_left_of, run, wait_until
from distopt.launching.starter import cores_of
from harness.launchers import base_environment
from hosts.namespaces import hosts_or_skip

_ARGUMENTS = [
    "a b",
    ":",
    "",
    "'",
    '"x"',
    "$HOME `id` *",
    "-np",
    "--",
    "two\nlines",
    "é\udcff",
    "%r",
]
_VALUES = {"ODD": "a \"b\" 'c';\nd=e,$f\\", "QUOTED": '"q"', "EMPTY": "", "LONG": "x" * 20_000}
_REPORT = f"""
import json, os, socket, sys
import distopt
distopt.init()
names = {[*_VALUES, "OMP_NUM_THREADS", "PATH", "NCCL_SOCKET_IFNAME", "FROM_FLAG"]}
print(json.dumps({{
    "arguments": sys.argv[1:],
    "variables": {{name: os.environ.get(name) for name in names}},
    "cpus": sorted(os.sched_getaffinity(0)),
    "folder": os.getcwd(),
    "host": socket.gethostname(),
    "sum": int(distopt.allreduce(1, op=distopt.Sum)),
}}))
print("rank", distopt.rank(), file=sys.stderr)
"""


@pytest.fixture
def mpi(jobs, tmp_path_factory):
    """The variables that choose the library, or hide that there is any."""
    if jobs.launcher.name == "none":
        (folder := tmp_path_factory.mktemp("hidden") / "mpi4py").mkdir()
        (folder / "__init__.py").write_text("raise ImportError('no libmpi')")
        return {"PYTHONPATH": f"{folder.parent}:{base_environment()['PYTHONPATH']}"}
    return {name: text for name, text in jobs.launcher.environment.items() if "MPI4PY" in name}


def reports_of(job, size):
    assert job.status == 0
    return [json.loads(line) for rank in range(size) for line in job.lines_of(rank)]


def assert_cores_are_shared(reports):
    cpus = os.sched_getaffinity(0)
    if len(reports) <= len(cpus):
        assert sorted(cpu for report in reports for cpu in report["cpus"]) == sorted(cpus)
    for report in reports:
        threads = int(report["variables"]["OMP_NUM_THREADS"])
        assert 1 <= threads <= max(1, len(cores_of(cpus)) // len(reports))


def test_arguments_environment_cores_and_files(mpi, tmp_path):
    arguments = [*_ARGUMENTS, *["y" * 50_000] * 3]
    extra = "-x FROM_FLAG='a b'" if mpi else "-genv FROM_FLAG 'a b'"
    has_mpi = "PYTHONPATH" not in mpi
    flags = ["-np", 2, "--output-filename", "my logs", "--autotune", "--verbose"]
    flags += ["--mpi-args", extra] * has_mpi
    words = [*DISTOPTRUN, *flags, sys.executable, "-c", _REPORT, *arguments]
    job = run(words, tmp_path, {**mpi, **_VALUES, "FROM_FLAG": "overridden" if has_mpi else "a b"})
    reports = reports_of(job, 2)
    assert_cores_are_shared(reports)
    assert (
        "--autotune has no effect" in job.err and ("distoptrun: through: /" in job.err) == has_mpi
    )
    for rank, report in enumerate(reports):
        assert (report["arguments"], report["sum"]) == (arguments, 2)
        expected = {**_VALUES, "PATH": os.environ["PATH"], "FROM_FLAG": "a b"}
        assert report["variables"].items() >= expected.items()
        assert f"[{rank}]<stderr>:rank {rank}\n" in job.err
        folder = tmp_path / "my logs" / f"rank.{rank}"
        assert json.loads((folder / "stdout").read_text()) == report
        assert (folder / "stderr").read_text() == f"rank {rank}\n"


def test_other_hosts(mpi, tmp_path):
    (tmp_path / "bin").mkdir()
    (key := tmp_path / "my key").write_text("the key")
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbfhost0 slots=1\r\nhost1:4 # two are idle\r\n")
    with hosts_or_skip(2) as hosts:
        # As the real one does, it starts in another folder and with a bare environment.
        (ssh := tmp_path / "bin" / "ssh").write_text(
            f"""#!/bin/sh
            cd {shlex.quote(str(tmp_path))} && echo "$@" > asked
            for word; do [ "$last" = -i ] && cp "$word" used; last=$word; done
            cd / && exec env -i HOME=/ PATH=/usr/bin:/bin {hosts.ssh} "$@"
            """
        )
        ssh.chmod(0o755)
        env = {**mpi, **hosts.environment(), **_VALUES, "PATH": f"{ssh.parent}:/usr/bin:/bin"}
        flags = ["-np", 3, "--hostfile", "hosts", "-p", 2222, "-i", key, "--tcp"]
        flags += ["--network-interfaces", "eth0"]
        words = [*hosts.enter(0), *DISTOPTRUN, *flags, sys.executable, "-c", _REPORT, *_ARGUMENTS]
        reports = reports_of(run(words, tmp_path, env), 3)
    assert [report["host"] for report in reports] == ["host0", "host1", "host1"]
    assert_cores_are_shared(reports[:1])
    assert_cores_are_shared(reports[1:])
    for report in reports:
        assert (report["arguments"], report["sum"]) == (_ARGUMENTS, 3)
        assert report["folder"] == str(tmp_path)
        expected = {**_VALUES, "PATH": env["PATH"], "NCCL_SOCKET_IFNAME": "eth0"}
        assert report["variables"].items() >= expected.items()
    assert re.search(r"-p 2222 -i \S+.* host1", (tmp_path / "asked").read_text())
    assert (tmp_path / "used").read_text() == "the key"


@pytest.mark.parametrize(
    ("ssh", "cause"),
    [
        ("exec sleep 100", "after 1 s"),
        ("exit 255", "when the job ended"),
        # MPICH's launcher may drop what ssh writes as it exits, so this one waits to be heard.
        ("echo Denied >&2; sleep 1; until grep -q Denied err-*; do sleep 1; done; false", "Denied"),
    ],
    ids=["hangs", "fails", "fails-late"],
)
def test_a_host_that_does_not_start_is_named(mpi, tmp_path, ssh, cause):
    (tmp_path / "ssh").write_text(f"#!/bin/sh\n{ssh}\n")
    (tmp_path / "ssh").chmod(0o755)
    with hosts_or_skip(2) as hosts:
        flags = ["-H", "host0:1,host1:2", "--start-timeout", 1 if "exec" in ssh else 100]
        words = [*hosts.enter(0), *DISTOPTRUN, *flags, "sleep", "100"]
        job = run(words, tmp_path, {**mpi, "PATH": f"{tmp_path}:/usr/bin:/bin"})
        assert job.status != 0 and re.search(
            r"of the ranks had not started .* host1: `ssh", job.err
        )
        assert cause in job.err
        wait_until(lambda: not hosts.processes(), hosts.processes, 30)


def test_a_cut_link_ends_the_job_though_ssh_hangs(mpi, request, tmp_path):
    if not request.config.option.full:
        pytest.skip("waits for two deadlines, so it runs with --full")
    program = """if True:
        import os, time, distopt
        distopt.init()
        distopt.barrier()
        distopt.shutdown()
        os.environ["DISTOPT_TIMEOUT_SECONDS"] = "3"
        distopt.init()
        print("ready")
        while True:
            distopt.barrier()
            time.sleep(0.05)
    """
    with hosts_or_skip(2) as hosts:
        (tmp_path / "ssh").write_text(
            f'#!/bin/sh\n{hosts.ssh} "$@"\n[ ! -e cut ] || exec sleep 200'
        )
        (tmp_path / "ssh").chmod(0o755)
        words = [*hosts.enter(0), *DISTOPTRUN, "-H", "host0,host1", sys.executable, "-c", program]
        env = {**mpi, **hosts.environment(), "PATH": f"{tmp_path}:/usr/bin:/bin"}
        env["DISTOPT_GRACE_SECONDS"] = "1"
        with Command(words, tmp_path, env) as job:
            wait_until(lambda: job.out.count("ready") == 2, lambda: job.err)
            with none_left_of(job.process):
                (tmp_path / "cut").touch()
                hosts.cut(1)
                assert job.status == 1
    assert re.search("StallError: barrier .*Not answering .*rank 1 on host1", job.err)
    assert "\x1e" not in job.err


def test_output_exit_status_and_a_users_own_threads(mpi, tmp_path):
    script = (
        "seq 5000; echo '[1,1]<stdout>:' $OMP_NUM_THREADS; grep Cpus_allowed: /proc/self/status"
    )
    words = [*DISTOPTRUN, "-H", "localhost:2", "sh", "-c", script]
    job = run(words, tmp_path, {**mpi, "OMP_NUM_THREADS": "4096"})
    with open("/proc/self/status") as status:
        unbound = re.search("Cpus_allowed:.*", status.read())[0]
    for rank in range(2):
        assert job.lines_of(rank) == [*map(str, range(1, 5001)), "[1,1]<stdout>: 4096", unbound]
    script = '[ "$PMI_RANK$OMPI_COMM_WORLD_RANK$HOROVOD_RANK" = 0 ] || exit 7'
    assert run([*DISTOPTRUN, "-np", 2, "sh", "-c", script], tmp_path, mpi).status == 7
    job = run([*DISTOPTRUN, "-np", 1, "-prefix-timestamp", "no such program"], tmp_path, mpi)
    assert job.status == 127
    assert re.search(r"\d\d:\d\d \[0\]<stderr>:distoptrun: cannot run 'no such program'", job.err)


@pytest.mark.parametrize(
    ("sent", "handled", "status"),
    [
        ("USR1 INT", "USR1 INT", 0),
        ("TERM", "TERM", 0),
        ("HUP", "", 128 + signal.SIGHUP),
        ("KILL", "", -signal.SIGKILL),
    ],
)
def test_signals_reach_the_ranks(mpi, tmp_path, sent, handled, status):
    program = f"""if True:
        import signal, time
        def handler(number, _):
            print(signal.Signals(number).name[3:])
            if number != signal.SIGUSR1:
                raise SystemExit
        for name in {handled.split()}:
            signal.signal(signal.Signals["SIG" + name], handler)
        print("ready")
        while True:
            time.sleep(0.1)
    """
    words = [*DISTOPTRUN, "-np", 2, sys.executable, "-S", "-c", program]
    with Command(words, tmp_path, {**mpi, "TMPDIR": str(tmp_path)}) as job:
        wait_until(lambda: job.out.count("ready") == 2, lambda: job.err)
        with none_left_of(job.process):
            for name in sent.split():
                job.process.send_signal(signal.Signals[f"SIG{name}"])
                if handled:
                    wait_until(lambda name=name: job.out.count(f":{name}\n") == 2)
            assert job.status == status


def test_a_signal_that_comes_twice_at_once_counts_once(mpi, tmp_path):
    child = "sh -c 'echo ready; exec sleep 600'"  # which has lost the trap once it is ready
    script = f"trap 'echo saving; sleep 1; echo saved; exit' TERM; {child} & wait"
    with Command([*DISTOPTRUN, "-np", 2, "sh", "-c", script], tmp_path, mpi) as job:
        wait_until(lambda: job.out.count("ready") == 2, lambda: job.err)
        job.process.terminate()
        time.sleep(0.1)
        job.process.terminate()
        assert job.status in (0, 143) and job.out.count("saved") == 2


def test_a_reader_that_leaves_ends_the_job(mpi):
    words = [*DISTOPTRUN, "-np", "2", "sh", "-c", "while echo more; do sleep 0.01; done"]
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(words, env={**base_environment(), **mpi}, **options) as job:
        assert job.stdout.readline().endswith(b"]<stdout>:more\n")
        with none_left_of(job):
            job.stdout.close()
            assert job.wait(60) == 128 + signal.SIGPIPE


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        ([], {"MPI4PY_LIBMPI": "libnothing.so"}, "no MPI library could be loaded"),
        (["--log-level", "loud"], {}, "must be one of trace"),
        (["-i", "nothing"], {}, "not a file that you can read"),
        (["--output-filename", "/dev/null"], {}, "needs a folder"),
    ],
)
def test_errors_before_the_start(mpi, tmp_path, flags, env, message):
    job = run([*DISTOPTRUN, "-np", 2, *flags, "touch", "ran"], tmp_path, {**mpi, **env})
    assert job.status == 1 and message in job.err and "Traceback" not in job.err
    assert not (tmp_path / "ran").exists()
