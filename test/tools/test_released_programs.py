"""The examples and the README's programs of the first release, which must never be edited."""

import re
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import distopt
from parallel import test_finetune_example as finetuning
from parallel.test_tutorials import assert_learned_together

pytestmark = pytest.mark.full

RELEASED = Path(__file__).parents[1] / "data/released"


@pytest.mark.parametrize(
    "name", ["digits", "digits_keras", "digits_keras_legacy", "tensorflow_loop"]
)
def test_an_example_learns_the_digits(jobs, name):
    outcome = jobs.run(RELEASED / f"{name}.py", env={"KERAS_BACKEND": "tensorflow"}, timeout=200)
    assert outcome.status == 0
    assert float(re.search(r"accuracy on 2 ranks: ([\d.]+)%", outcome.output)[1]) > 95


def test_least_squares(jobs):
    truth = runpy.run_path(f"{RELEASED}/least_squares.py")["TRUTH"]
    assert f"on 2 ranks: {truth.tolist()}" in jobs.run(RELEASED / "least_squares.py").output


@pytest.mark.ranks(2)
def test_finetuning_has_the_losses_of_one_process(tmp_path):
    if distopt.rank() == 0:
        finetuning.write_inputs(tmp_path)
    distopt.barrier()
    with mock.patch.object(finetuning, "EXAMPLE", RELEASED / "finetune.py"):
        losses = finetuning.run_example(tmp_path)
    np.testing.assert_allclose(losses, finetuning.train_plainly(tmp_path), atol=1e-4)


@pytest.mark.ranks(2)
def test_the_readmes_program_for_pytorch():
    model = runpy.run_path(f"{RELEASED}/readme_torch.py")["model"]
    assert_learned_together(model.weight.numpy(force=True))


@pytest.mark.ranks(2, env={"KERAS_BACKEND": "jax"})
def test_the_readmes_program_for_keras():
    assert_learned_together(runpy.run_path(f"{RELEASED}/readme_keras.py")["model"].get_weights()[0])
