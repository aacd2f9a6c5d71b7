"""On TensorFlow, the exchange travels in buckets where that pays."""

import os
from unittest import mock

import numpy as np
import pytest

import distopt.keras as dist
from keras_kits import (
    ON_TENSORFLOW,
    Twins,
    arrays,
    assert_in_step,
    by_rank,
    collectives_in,
    data,
    kit_of,
    mean,
    sampled,
)

pytestmark = pytest.mark.ranks(2)

on_tensorflow = sampled("tensorflow", of=ON_TENSORFLOW)


def in_buckets():
    return mock.patch.dict(os.environ, DISTOPT_OVERLAP="on", DISTOPT_FUSION_THRESHOLD="1")


@on_tensorflow
def test_buckets_give_the_same_update_with_weights_and_missing_gradients(family):
    kit = kit_of(family)
    for mode in ("eager", "graph", "xla"):
        with in_buckets(), collectives_in(kit) as names:
            twins = Twins(kit, lambda: kit.adam(global_clipnorm=0.5), mode)
            for update, weights in enumerate([(1.0, 1.0), (1.0, 3.0), (0.0, 2.0)]):
                gradients = by_rank(update)
                gradients[0][1] = None
                twins.step(gradients[dist.rank()], weight=weights[dist.rank()])
                twins.plain_step(mean(gradients, weights))
        twins.check()
        assert "gradients, bucket 1" in names


@on_tensorflow
def test_no_bucket_is_applied_if_the_check_fails(family):
    kit = kit_of(family)
    with in_buckets():
        twins = Twins(kit, mode="graph")
    for update in range(2):
        twins.update(by_rank(update))
    twins.variables[0].assign(twins.variables[0] + dist.rank())
    before = arrays(twins.variables)
    with pytest.raises(Exception, match="no longer training one model"):
        twins.step(by_rank(0)[dist.rank()])
    assert all(map(np.array_equal, arrays(twins.variables), before))


@on_tensorflow
def test_fit_in_buckets_with_uneven_data(family):
    kit = kit_of(family)
    model, expected = kit.model(), kit.model()
    with in_buckets():
        model.compile(dist.DistributedOptimizer(kit.adam()), "mse")
    expected.compile(kit.adam(), "mse")
    x, y = data(9)
    model.fit(x[dist.rank() :: 2], y[dist.rank() :: 2], 2, shuffle=False, verbose=0)
    expected.fit(x, y, 4, shuffle=False, verbose=0)
    assert_in_step(model.weights, expected.weights)
