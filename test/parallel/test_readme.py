"""The code of the README and of the tutorials runs as it is written."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import distopt
from harness.launchers import base_environment, kill_tree

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / "README.md").read_text(), re.M | re.S)
TORCH_SCRIPT, KERAS_SCRIPT = (code for language, code in BLOCKS if language == "python")
COMMANDS = [line for language, code in BLOCKS if language == "sh" for line in code.splitlines()]

# The scripts run on ranks that have their framework loaded already, and the commands run this.
SCRIPT_WITHOUT_FRAMEWORK = """
import distopt
distopt.init()
print("ranks:", distopt.allreduce(1, op=distopt.Sum))
"""


def model_of(script):
    exec(script, names := {})
    return names["model"]


def assert_learned_together(weights):
    np.testing.assert_allclose(weights, 1, atol=0.01)
    assert len(set(distopt.allgather_object(weights.tobytes()))) == 1


def on(page, **env):
    return pytest.param(page, marks=pytest.mark.ranks(2, env=env))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "page",
    [
        on("pytorch"),
        on("lightning"),
        on("keras", KERAS_BACKEND="jax"),
        on("tensorflow", KERAS_BACKEND="tensorflow"),
    ],
)
def test_a_tutorial_learns_the_sum_of_its_inputs(page, tmp_path):
    *_, script = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        model = model_of(script)
    if hasattr(model, "get_weights"):
        weights = model.get_weights()[0].T
    else:
        weights = next(model.parameters()).detach().numpy()
    direction = weights[-1] - weights[0] * (len(weights) > 1)
    assert direction.sum() / np.linalg.norm(direction) > 0.95 * np.sqrt(8)
    assert len(set(distopt.allgather_object(weights.tobytes()))) == 1


@pytest.mark.ranks(2)
def test_the_pytorch_script():
    assert_learned_together(model_of(TORCH_SCRIPT).weight.detach().numpy())


@pytest.mark.ranks(2, env={"KERAS_BACKEND": "tensorflow"})
def test_the_keras_script():
    assert_learned_together(model_of(KERAS_SCRIPT).get_weights()[0])


@pytest.mark.parametrize("command", COMMANDS)
def test_the_commands(command, tmp_path):
    if command.startswith("make "):  # CI runs the tests by `make test`, and one of them the demo
        assert f"\n{command.split()[1]}: " in (ROOT / "Makefile").read_text()
        return
    (tmp_path / "train.py").write_text(SCRIPT_WITHOUT_FRAMEWORK)
    environment = base_environment()
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, shell=True, cwd=tmp_path, env=environment, **streams) as job:
        try:
            output, _ = job.communicate(timeout=60)
        finally:
            kill_tree(job)
    assert job.returncode == 0 and output.count(b"ranks: 2\n") == 2
