"""A real Slurm of one node, on a host of its own. It needs `--full`, root, and these packages:

apt-get install --no-install-recommends slurmctld slurmd slurm-client munge libpmix-dev
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import manual
from commands import DISTOPTRUN, DOCTOR, run, wait_until
from harness.launchers import LAUNCHERS, TESTS
from hosts.namespaces import hosts_or_skip

_INTERFACES = {"mpich": "pmi2", "openmpi": "pmix"}
_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=host0
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
TmpFS={folder}
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName=host0 CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""
_SUM = "import distopt; distopt.init(); print('sum', distopt.allreduce(1, op=distopt.Sum))"

each_mpi = pytest.mark.parametrize("mpi", _INTERFACES)


@pytest.fixture(scope="module")
def cluster(request):
    """The words and the variables with which a command reaches it."""
    if not request.config.option.full:
        pytest.skip("a real Slurm runs with --full")
    programs = ("munged", "slurmctld", "slurmd", "srun")
    if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"a real Slurm needs {', '.join(missing)}")
    with contextlib.ExitStack() as cleanup:
        # Not under pytest's folders, which are too long for the paths of sockets.
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        hosts = cleanup.enter_context(hosts_or_skip(1))
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
        # No cgroup is used, but slurmd would look for a hierarchy, or ask systemd for one.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "spool").mkdir()
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(64))
        env = {"PATH": _PATH, "SLURM_CONF": str(folder / "slurm.conf")}
        log = cleanup.enter_context(open(folder / "log", "w"))

        def start(*words):
            daemon = subprocess.Popen([*hosts.enter(0), *words], env=env, stdout=log, stderr=log)
            cleanup.callback(daemon.wait)
            cleanup.callback(daemon.kill)

        folder.chmod(0o755)
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{k}={folder / name}" for k, name in files.items()))
        wait_until((folder / "munge").exists, (folder / "log").read_text)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        state = [*hosts.enter(0), "sinfo", "--noheader", "--format=%t"]
        wait_until(
            lambda: subprocess.run(state, env=env, capture_output=True).stdout == b"idle\n",
            (folder / "log").read_text,
        )
        yield hosts.enter(0), env


@pytest.fixture
def slurm(cluster, mpi, tmp_path):
    prefix, env = cluster
    return lambda *words: run([*prefix, *words], tmp_path, {**env, **LAUNCHERS[mpi].environment})


@each_mpi
def test_the_example_script(slurm, tmp_path):
    [line] = (each for each in manual.commands() if each.startswith("sbatch "))
    *sizes, script = line.split()[1:]
    sizes += ["--nodes=1", "--ntasks-per-node=2", "--cpus-per-task=1"]  # the last ones count
    places = [f"--chdir={TESTS.parent}", f"--output={tmp_path}/log"]
    number = slurm(
        "sbatch", "--parsable", *sizes, *places, TESTS.parent / script, "--epochs", 1
    ).out.strip()

    def state():
        time.sleep(1)
        return slurm("squeue", "--noheader", "--states=all", "--format=%T", "--job", number).out

    wait_until(lambda: not state().endswith("ING\n"), state, 200)
    output = (tmp_path / "log").read_text()
    assert state() == "COMPLETED\n" and "Held-out accuracy on 2 ranks" in output, output


@pytest.mark.parametrize("mpi", ["openmpi"])
def test_the_manuals_srun(slurm, tmp_path):
    [line] = (each for each in manual.commands() if each.startswith("srun "))
    (tmp_path / "train.py").write_text(_SUM)
    assert slurm("salloc", "-n3", *line.split()).out.count("sum 3") == 3


@each_mpi
def test_srun_without_the_right_interface(slurm, mpi):
    job = slurm("srun", "--mpi=none", "-n3", "python", "-c", _SUM)
    assert job.status == 0 and job.out.count("3") == 3
    for interface in set(_INTERFACES.values()) - {_INTERFACES[mpi]}:
        job = slurm("srun", f"--mpi={interface}", "-n2", "python", "-c", _SUM)
        assert job.status != 0 and "sum" not in job.out
        # Some builds of Open MPI 4 speak PMI-2, so it is left to say that it does not.
        is_left_to_mpi = interface == "pmi2" and "not built with SLURM's PMI" in job.err
        assert is_left_to_mpi or f"--mpi={_INTERFACES[mpi]}" in job.err


@each_mpi
def test_one_task_and_a_script_without_srun_are_jobs_of_one(slurm, mpi):
    for interface in ("none", *_INTERFACES.values()):
        step = ["srun", f"--mpi={interface}", "-n1", "sh", "-c", 'python -c "$0"; python -c "$0"']
        assert slurm(*step, _SUM).out == "sum 1\n" * 2
    assert slurm("salloc", "-n2", "python", "-c", _SUM).out == "sum 1\n"


@each_mpi
def test_mpirun_and_distoptrun_inside_a_job(slurm, mpi):
    for launcher in ([*LAUNCHERS[mpi].command, "-n"], [*DISTOPTRUN, "-np"]):
        job = slurm("salloc", "-n3", *launcher, 3, "python", "-c", _SUM)
        assert job.status == 0 and job.out.count("3") == 3


@each_mpi
def test_distoptrun_inside_a_step_of_one_task(slurm, mpi):
    job = slurm("srun", "--mpi=pmix", "-n1", "-c2", *DISTOPTRUN, "-np", 2, "python", "-c", _SUM)
    assert job.status == 0 and job.out.count("sum 2") == 2


@each_mpi
@pytest.mark.parametrize("ending", ["1 / 0", "os._exit(0)", "raise KeyboardInterrupt"])
def test_rank_0_saves_after_another_has_ended(slurm, mpi, tmp_path, ending):
    program = f"""if True:
        import os, time, distopt
        os.environ["DISTOPT_GRACE_SECONDS"] = "4"
        distopt.init()
        distopt.barrier()
        if distopt.rank(): {ending}
        time.sleep(1.5)
        open("saved", "w").close()
    """
    job = slurm("srun", f"--mpi={_INTERFACES[mpi]}", "-n2", "python", "-c", program)
    assert job.status != 0 and ("has vanished" in job.err) == ("_exit" in ending)
    # Slurm's PMIx plugin kills a step as soon as it loses a task.
    assert (tmp_path / "saved").exists() or (mpi, ending) == ("openmpi", "os._exit(0)")


@each_mpi
@pytest.mark.parametrize(
    ("before_init", "after_init"),
    [("1 / 0", "pass"), ("pass", "1 / 0"), ("pass", "sys.exit()"), ("pass", "os.kill(pid, 9)")],
    ids=["raises-before-init", "raises", "exits", "is-killed"],
)
def test_a_failing_rank_ends_the_step(slurm, mpi, before_init, after_init):
    program = f"""if True:
        import os, sys, distopt
        os.environ["DISTOPT_GRACE_SECONDS"] = "1"
        pid, fails = os.getpid(), os.environ["SLURM_PROCID"] == "1"
        if fails: {before_init}
        distopt.init()
        if fails: {after_init}
        distopt.barrier()
    """
    job = slurm("srun", f"--mpi={_INTERFACES[mpi]}", "-n2", "python", "-c", program)
    assert job.status != 0
    assert ("ZeroDivisionError" in job.err) == ("1 / 0" in program)


@each_mpi
def test_the_doctor(slurm, mpi):
    job = slurm("srun", f"--mpi={_INTERFACES[mpi]}", "-n2", *DOCTOR)
    assert job.status == 0 and "srun, which matches" in job.out and "MB/s" in job.out
    job = slurm("srun", "-n2", *DOCTOR)
    assert job.status == 0 and job.out.count("ZeroMQ, not encrypted") == 1
