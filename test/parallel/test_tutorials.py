"""The scripts of the README and of the tutorials run as they are written."""

import os

import numpy as np
import pytest

import distopt
from manual import recipes, run

TORCH_SCRIPT, KERAS_SCRIPT = recipes("README")


def assert_learned_together(weights):
    np.testing.assert_allclose(weights, 1, atol=0.01)
    assert len(set(distopt.allgather_object(weights.tobytes()))) == 1


def tutorial(name, scripts, **env):
    """Its last script is the distributed one."""
    marks = pytest.mark.ranks(2, env=env)
    yield pytest.param(scripts[-1], marks=marks, id=name)
    for script in scripts[:-1]:
        yield pytest.param(script, marks=marks, id=f"{name} before")


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "script",
    [
        *tutorial("pytorch", recipes("pytorch")),
        *tutorial("lightning", recipes("lightning")),
        *tutorial("keras", recipes("keras"), KERAS_BACKEND="jax"),
        *tutorial("tensorflow", recipes("tensorflow"), KERAS_BACKEND="tensorflow"),
    ],
)
def test_a_tutorial_learns_the_sum_of_its_inputs(script, tmp_path):
    is_distributed = "distopt" in script
    if distopt.rank() and not is_distributed:
        return
    os.chdir(tmp_path)
    model = run(script)["model"]
    if hasattr(model, "get_weights"):
        weights = model.get_weights()[0].T
    else:
        weights = next(model.parameters()).detach().numpy()
    direction = weights[-1] - weights[0] * (len(weights) > 1)
    assert direction.sum() / np.linalg.norm(direction) > 0.95 * np.sqrt(8)
    if is_distributed:
        assert len(set(distopt.allgather_object(weights.tobytes()))) == 1


@pytest.mark.ranks(2)
def test_the_pytorch_script():
    assert_learned_together(run(TORCH_SCRIPT)["model"].weight.detach().numpy())


@pytest.mark.ranks(2, env={"KERAS_BACKEND": "tensorflow"})
def test_the_keras_script():
    assert_learned_together(run(KERAS_SCRIPT)["model"].get_weights()[0])
