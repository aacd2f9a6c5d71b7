"""`distopt doctor` and `distoptrun --check-build`, on sound and on broken installations."""

import os
import re
import shutil
from importlib import metadata

import pytest

from commands import DISTOPTRUN, DOCTOR, run
from distopt import _core
from distopt.cli import installed
from harness.launchers import LAUNCHERS
from hosts.namespaces import hosts_or_skip

_TOPICS = ["MPI", "Launcher", "Topology", "Core binding", "/dev/shm", "Vectors", "Frameworks"]
_TOPICS += ["NCCL", "Bandwidth"]


@pytest.fixture
def broken_torch(tmp_path):
    """Commands in `tmp_path` find this one first, which also spares them the real one's start."""
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart.so is missing')")


def findings_of(job):
    """Triples of grade, topic and text. The text of all that is not ok ends in a remedy."""
    pattern = r"^(ok|warning|problem) +(.{14})(.*(?:\n +Remedy: .+)?)"
    found = re.findall(pattern, job.out.replace("[0]<stdout>:", ""), re.MULTILINE)
    assert all(("Remedy" in text) == (grade != "ok") for grade, _, text in found)
    assert (job.status != 0) == any(grade == "problem" for grade, _, _ in found)
    assert job.out.count("warning.") + job.out.count("warnings.") == 1
    assert "Traceback" not in job.err
    return [(grade, topic.strip(), text) for grade, topic, text in found]


def text_of(findings, grade, topic):
    return "\n".join(text for *kind, text in findings if kind == [grade, topic])


def test_alone_with_another_mpis_mpirun_on_the_path(jobs, tmp_path):
    other = next(one for one in LAUNCHERS.values() if one is not jobs.launcher)
    (tmp_path / "mpirun").symlink_to(shutil.which(other.command[0]))
    (tmp_path / "trace.json").write_text("kept")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "DISTOPT_TIMELINE": "trace.json"}
    job = run(DOCTOR, tmp_path, {**jobs.launcher.environment, **env})
    findings = findings_of(job)
    assert job.status == 0 and all(text_of(findings, "ok", topic) for topic in _TOPICS)
    assert "does not match the library" in text_of(findings, "warning", "Launcher")
    assert _core.instruction_sets()[-1] in text_of(findings, "ok", "Vectors")
    assert f"PyTorch {metadata.version('torch')}" in text_of(findings, "ok", "Frameworks")
    assert re.match(r"[\d,]+ MB/s .* on 2 ranks", text_of(findings, "ok", "Bandwidth"))
    assert (tmp_path / "trace.json").read_text() == "kept"


def test_without_mpi_the_rest_is_still_reported(broken_torch, tmp_path):
    env = {"MPI4PY_LIBMPI": "libnothing.so", "DISTOPT_TRANSPORT": "pigeon"}
    findings = findings_of(run(DOCTOR, tmp_path, env))
    assert re.search("(?s)libnothing.so.*pip install mpich", text_of(findings, "problem", "MPI"))
    assert "'pigeon'" in text_of(findings, "problem", "Settings")
    assert "libcudart.so is missing" in text_of(findings, "problem", "NCCL")
    assert text_of(findings, "ok", "/dev/shm") and text_of(findings, "ok", "Vectors")


def test_under_the_launcher_of_another_mpi(jobs, broken_torch, tmp_path):
    other = next(one for one in LAUNCHERS.values() if one is not jobs.launcher)
    env = {**other.environment, "MPI4PY_LIBMPI": None, **jobs.launcher.environment}
    findings = findings_of(run([*other.command, "-n", 2, *DOCTOR], tmp_path, env))
    assert "MPI4PY_LIBMPI" in text_of(findings, "problem", "Launcher")
    assert text_of(findings, "ok", "MPI") and text_of(findings, "ok", "/dev/shm")


def test_on_two_hosts_of_which_one_has_no_room(jobs, broken_torch, tmp_path):
    with hosts_or_skip(2, bits_per_second=2e8) as hosts:
        shrink = ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", "/dev/shm"]
        assert run([*hosts.enter(1), *shrink], tmp_path, {}).status == 0
        # MPI gets its own share first.
        program = """if True:
            import os, shutil, socket, sys, distopt
            distopt.init()
            if socket.gethostname() == "host1":
                with open("/dev/shm/filler", "wb") as file:
                    os.posix_fallocate(file.fileno(), 0, shutil.disk_usage("/dev/shm").free - 4096)
            from distopt.cli.main import main
            sys.exit(main(["doctor"]))
        """
        words = [*hosts.enter(0), *DISTOPTRUN, "-H", "host0:2,host1:1", DOCTOR[0], "-c", program]
        env = {**jobs.launcher.environment, **hosts.environment()}
        findings = findings_of(run(words, tmp_path, env))
    assert "matches the library" in text_of(findings, "ok", "Launcher")
    assert "3 ranks on 2 hosts (host0:2, host1:1)" in text_of(findings, "ok", "Topology")
    assert re.search(r"rank 0 on \d.*rank 2 on \d", text_of(findings, "ok", "Core binding"))
    assert re.match("(?s)on host1: 0.0 MiB.*--shm-size", text_of(findings, "warning", "/dev/shm"))
    bandwidth = " ".join(text_of(findings, "warning", "Bandwidth").split())
    assert "--network-interfaces" in bandwidth
    link = re.search(r"carries (\d+) Mbit/s: see '100 Mbit/s or less' in docs/slow", bandwidth)
    assert 0 < int(link[1]) <= 210


def test_check_build(jobs, broken_torch, tmp_path):
    job = run([*DISTOPTRUN, "--check-build"], tmp_path, jobs.launcher.environment)
    assert job.status == 0 and f"[X] Keras ({metadata.version('keras')})" in job.out
    assert all(line in job.out for line in ["[ ] PyTorch", "[X] MPI", "[ ] NCCL"])


def test_old_frameworks_and_too_few_gpus_get_a_remedy():
    versions = {"PyTorch": "2.3.1+cu121", "TensorFlow": "2.20.0rc1", "tf_keras": "2.19.0"}
    remedies = [finding.remedy for finding in installed.check_frameworks(versions)]
    assert remedies == [
        "",
        "Run `pip install 'torch>=2.4'`.",
        "Run `pip install 'tf_keras==2.20.*'`.",
    ]
    for gpus, remedy in [(0, "nvidia-smi"), (1, "a GPU for each rank"), (2, "")]:
        finding = installed.check_nccl(installed.TorchBuild("12.4", gpus, "2.21.5", True), 2)
        assert "2.21.5" in finding.text and remedy in finding.remedy
        assert finding.grade == ("warning" if remedy else "ok")


def test_with_no_mpi_installed_nothing_is_amiss(broken_torch, tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('no libmpi')")
    findings = findings_of(run(DOCTOR, tmp_path, {}))
    assert [topic for grade, topic, _ in findings if grade == "problem"] == ["NCCL"]
    assert text_of(findings, "ok", "Network") == "ZeroMQ"
    assert "starts the ranks itself" in text_of(findings, "ok", "Launcher")
    assert "on 2 ranks" in text_of(findings, "ok", "Bandwidth")
    findings = findings_of(run([*DISTOPTRUN, "-np", 2, *DOCTOR], tmp_path, {}))
    assert text_of(findings, "ok", "Launcher") == "distoptrun"
    assert text_of(findings, "ok", "Network") == "ZeroMQ, not encrypted"
