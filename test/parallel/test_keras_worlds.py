"""Keras on one rank, where nothing is exchanged, and on three."""

import numpy as np
import pytest

import distopt.keras as dist
from keras_kits import assert_in_step, data, families, kit_of, own

pytestmark = pytest.mark.ranks(1, 3)


@families("torch", "jax", "tf_keras")
def test_fit_with_accumulation_clipping_and_scaling_equals_the_large_batch(family):
    kit, (x, y) = kit_of(family), data(22)
    model, expected = kit.model(dist.rank()), kit.model(0)
    settings = {"accumulate": 2, "clip": dist.ClipNorm(0.2), "loss_scale": "dynamic"}
    model.compile(dist.DistributedOptimizer(kit.adam(), **settings), "mse")
    model.fit(*own(x, y), batch_size=6 // dist.size(), shuffle=False, verbose=0)
    expected.compile(kit.adam(global_clipnorm=0.2), "mse")
    expected.fit(x, y, batch_size=12, shuffle=False, verbose=0)
    assert_in_step(model.weights, expected.weights)
    assert np.isfinite(model.optimizer.grad_norm)
