"""The parts of a plain Keras script, and of the one process that it must equal."""

import numpy as np

import distopt.keras as dist


def compiled(kit, model=None, loss="mse", optimizer=None, *, compile=None, **settings):
    """With a wrapped optimizer."""
    optimizer = dist.DistributedOptimizer(optimizer or kit.adam(), **settings)
    model = model or kit.model(dist.rank())
    model.compile(optimizer, loss, **(compile or {}))
    return model


def plain(kit, model=None, loss="mse", optimizer=None, **options):
    model = model or kit.model()
    # Tracing takes longer than these few steps.
    model.compile(optimizer or kit.adam(), loss, run_eagerly=kit.family != "jax", **options)
    return model


def fit(model, *data, **options):
    return model.fit(*data, **{"shuffle": False, "verbose": 0, **options}).history


def assert_same_logs(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert dist.allgather_object(repr(ours)) == [repr(ours)] * dist.size()
    for key in theirs:
        np.testing.assert_allclose(ours[key], theirs[key], rtol=2e-5, atol=1e-6, err_msg=key)
