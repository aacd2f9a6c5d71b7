"""From what the first release saved, training goes on as it would have there."""

import importlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import distopt.torch as dist
import stored_runs

# Three models and optimizers after two steps, and their weights and scales three steps later.
SAVED = Path(__file__).parents[1] / "data/optimizers_1.pickle"
RUNS = SAVED.parent / "runs_1"


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["adam", "sgd", "swa"])
def test_a_pickled_optimizer_resumes(name):
    saved, expected = pickle.loads(SAVED.read_bytes())
    model, optimizer = pickle.loads(saved)[name]
    assert isinstance(optimizer, dist.DistributedOptimizer)
    for step in range(2, 5):
        inputs = torch.arange(6.0).double().reshape(2, 3) * (step + 1) / 10
        optimizer.zero_grad()
        optimizer.backward(model(inputs).square().mean(), weight=2)
        optimizer.step()
    weights, scale = expected[name]
    torch.testing.assert_close(
        [p.tolist() for p in model.parameters()], weights, rtol=1e-12, atol=0
    )
    assert optimizer.loss_scale == scale


def assert_ends_alike(name, weights, scale):
    expected_weights, expected_scale = json.loads((RUNS / "ends.json").read_text())[name]
    assert scale == expected_scale
    for each, expected in zip(weights, expected_weights, strict=True):
        np.testing.assert_allclose(each, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.ranks(1, 2)
def test_a_loss_scale_and_a_sampler_resume_within_an_epoch():
    parts = stored_runs.torch_parts()
    for name, state in torch.load(RUNS / "torch.pt").items():
        parts[name].load_state_dict(state)
    assert_ends_alike("torch.pt", *stored_runs.train_in_torch(parts, 5))


@pytest.mark.ranks(2, env={"KERAS_BACKEND": "tensorflow"})
@pytest.mark.parametrize("name", stored_runs.KERAS_FILES)
def test_a_keras_file_resumes_with_its_scale_and_its_local_weights(name):
    import distopt.keras

    importlib.import_module(stored_runs.KERAS_FILES[name])
    # The ranks have the same data, so a local gradient is halved unless that is turned off.
    model = distopt.keras.load_model(RUNS / name, scale_local_gradients=False)
    assert_ends_alike(name, *stored_runs.train_in_keras(model, 3))
    model.weights[1].assign(np.full(2, dist.rank(), "float32"))
    model.optimizer.broadcast_replica()
    assert model.get_weights()[1].tolist() == [dist.rank()] * 2
