"""Every line that the manual gives to a shell."""

import re
import sys
from pathlib import Path

import pytest

import manual
from commands import run
from hosts.namespaces import hosts_or_skip
from parallel.test_finetune_example import write_inputs

pytestmark = pytest.mark.full

# What takes a framework's script runs this one, since `test_tutorials.py` runs those.
_TRAIN = """
import distopt

distopt.init()
count = lambda state: print("ranks:", distopt.allreduce(1, op=distopt.Sum), flush=True)
distopt.elastic.run(count)(distopt.elastic.ObjectState())
"""
_ELSEWHERE = {
    "make ": "CI runs `make test`, and test_demo.py the demo",
    "horovodrun ": "is what users come from",
    "srun ": "test_slurm.py",
    "sbatch ": "test_slurm.py",
    "distopt report ": "follows the line that writes a timeline",
    "distoptrun -np 3 --min-np 2 python examples/elastic.py": "elastic/test_torch.py",
}
_LINES = [line for line in manual.commands() if not line.startswith(tuple(_ELSEWHERE))]
_PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin"


def lines(pattern):
    """Each line goes to the first test that asks for it."""
    taken = [line for line in _LINES if re.search(pattern, line)]
    _LINES[:] = [line for line in _LINES if line not in taken]
    assert taken
    return taken


def shell(line, folder, prefix=(), **env):
    (folder / "train.py").write_text(_TRAIN)
    job = run([*prefix, "sh", "-c", line], folder, {"PATH": _PATH, **env})
    assert job.status == 0
    return job.out


def assert_all_ranks_met(line, output):
    size = int(re.search(r" -np? (\d+)", line)[1])
    assert output.count(f"ranks: {size}\n") == size


@pytest.mark.parametrize("line", lines("^distoptrun .*-(H|-host)"))
def test_on_two_hosts(line, tmp_path):
    names = re.findall(r"(\w+):\d", line) or ["node1", "node2"]
    (tmp_path / "hosts").write_text("node1 slots=2\nnode2 slots=2\n")
    (tmp_path / "hosts.sh").write_text("#!/bin/sh\necho node1:2\necho node2:2\n")
    (tmp_path / "hosts.sh").chmod(0o755)
    with hosts_or_skip(names) as hosts:
        env = hosts.environment() | {"PATH": f"{hosts.ssh.parent}:{_PATH}"}
        output = shell(line, tmp_path, hosts.enter(0), **env)
    assert_all_ranks_met(f"{line} -np 4", output)


_FINE_TUNING = lines("examples/finetune.py")


def test_fine_tuning(tmp_path):
    write_inputs(tmp_path)
    (tmp_path / "distilbert").mkdir()  # a folder of that name comes before the hub
    (tmp_path / "model").rename(tmp_path / "distilbert/distilgpt2")
    (tmp_path / "examples").symlink_to(manual.ROOT / "examples")
    alone, weighted, unweighted = (
        list(map(float, re.findall(r"^step.* (\S+)$", shell(line, tmp_path), re.M)))
        for line in _FINE_TUNING
    )
    assert len(alone) == 30 and weighted == pytest.approx(alone, abs=1e-5)
    assert unweighted != pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("line", lines("distopt doctor"))
def test_the_doctor(line, tmp_path):
    assert "allreduce" in shell(line, tmp_path)


@pytest.mark.parametrize("line", lines("DISTOPT_TIMELINE"))
def test_a_timeline_and_its_report(line, tmp_path):
    [report] = (each for each in manual.commands() if each.startswith("distopt report "))
    assert "3 ranks" in shell(f"{line} && {report}", tmp_path)
    assert (tmp_path / "trace.png").exists()


@pytest.mark.parametrize("line", lines(""))
def test_on_one_host(line, tmp_path):
    assert_all_ranks_met(line, shell(line, tmp_path))
