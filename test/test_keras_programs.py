"""Whole programs: the Keras examples, and what importing distopt.keras loads."""

import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def accuracy_in(outcome):
    assert outcome.status == 0
    return float(re.search(r"accuracy on 2 ranks: ([\d.]+)%", outcome.output)[1])


@pytest.mark.full
def test_keras_3_learns_the_digits_and_its_file_opens_without_distopt(jobs, tmp_path):
    env, saved = {"KERAS_BACKEND": "jax"}, tmp_path / "digits.keras"
    trained = jobs.run(EXAMPLES / "digits_keras.py", args=["--save", saved], env=env, timeout=200)
    assert accuracy_in(trained) > 95
    program = f"""
        import sys, warnings
        sys.modules["distopt"] = None
        import keras
        warnings.filterwarnings("error", "Skipping")
        optimizer = keras.models.load_model({str(saved)!r}).optimizer
        print(type(optimizer) is keras.optimizers.AdamW, int(optimizer.iterations.numpy()))
    """
    assert "True 270" in jobs.run(program, None, env=env, timeout=200).output


def test_a_legacy_optimizer_learns_the_digits(jobs):
    assert accuracy_in(jobs.run(EXAMPLES / "digits_keras_legacy.py", timeout=200)) > 95


def test_only_the_framework_in_use_is_imported(jobs):
    program = """
        import sys
        import distopt.keras as dist

        frameworks = {"keras", "tf_keras", "tensorflow", "torch", "jax"}
        assert not frameworks & set(sys.modules)
        import keras

        loaded_by_keras = frameworks & set(sys.modules)
        dist.init()
        variable = keras.Variable([1.0])
        optimizer = dist.DistributedOptimizer(keras.optimizers.SGD(1.0), accumulate=2)
        for gradient in (1.0, 3.0):
            optimizer.apply([keras.ops.array([gradient])], [variable])
        assert frameworks & set(sys.modules) == loaded_by_keras
        print("weights:", variable.numpy())
    """
    assert "weights: [-1.]" in jobs.run(program, None, env={"KERAS_BACKEND": "jax"}).output
