"""Least squares by SGD with momentum, in NumPy, and the same by one plain process."""

import time

import numpy as np

import distopt
from elastic.support import has_had_enough, note_start

SAMPLES, BATCH, FEATURES = 50, 16, 6
_random = np.random.RandomState(0)
X, Y = _random.randn(SAMPLES, FEATURES), _random.randn(SAMPLES)


def fresh():
    """Training forgets an error, so `path` and `seen` keep it."""
    arrays = {name: np.zeros(FEATURES) for name in ("weights", "momentum", "path")}
    return {**arrays, "seen": np.zeros(SAMPLES, np.int64), "step": 0}


def make_state(**options):
    distopt.init()
    sampler = distopt.BatchSampler(SAMPLES, distopt.plan_batches(BATCH, 3), seed=5)
    return distopt.elastic.ObjectState(sampler=sampler, **fresh(), **options)


@distopt.elastic.run
def train(state, steps=None, at=lambda place, step: None, pause=0.0):
    """Without `steps`, until the test has had enough. `at` may bring about a fault."""
    note_start(state.step)
    while True:
        for micro_batches in state.sampler.steps() if state.step != steps else ():
            own = [index for indices in micro_batches for index in indices]
            at("before the exchange", state.step)
            sums = [X[own].T @ (X[own] @ state.weights - Y[own]), np.bincount(own, None, SAMPLES)]
            gradient, seen = distopt.grouped_allreduce(sums, op=distopt.Sum)
            _update(vars(state), gradient, seen)
            at("in the update", state.step)
            state.commit()
            at("after the commit", state.step)
            time.sleep(pause)
            if state.step == steps or (steps is None and has_had_enough()):
                break
        else:
            if state.step != steps:
                continue
        if distopt.rank() == 0:
            np.savez("result", **{name: getattr(state, name) for name in fresh()})
        return state.step


def undisturbed(steps):
    values, epoch = fresh(), 0
    while True:
        order = np.random.RandomState(np.array([0, 5, 0, epoch], np.uint32)).permutation(SAMPLES)
        for own in np.split(order, range(BATCH, SAMPLES, BATCH)):
            if values["step"] == steps:
                return values
            gradient = sum((X[i] @ values["weights"] - Y[i]) * X[i] for i in own)
            _update(values, gradient, np.isin(range(SAMPLES), own))
        epoch += 1


def assert_undisturbed(folder, steps=None):
    result = np.load(folder / "result.npz")
    assert result["step"] == (steps or result["step"]) > 0
    for name, value in undisturbed(int(result["step"])).items():
        np.testing.assert_allclose(result[name], value, rtol=1e-9, atol=1e-11, err_msg=name)


def _update(values, gradient, seen):
    values["momentum"] *= 0.5
    values["momentum"] += gradient / seen.sum()
    values["weights"] -= 0.05 * values["momentum"]
    values["path"] += values["weights"]
    values["seen"] += seen
    values["step"] += 1
