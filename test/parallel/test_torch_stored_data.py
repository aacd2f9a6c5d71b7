"""Optimizers that the first release pickled train on as they would have there."""

import pickle
from pathlib import Path

import pytest
import torch

import distopt.torch as dist

# Three models and optimizers after two steps, and their weights and scales three steps later.
SAVED = Path(__file__).parents[1] / "data/optimizers_1.pickle"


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
