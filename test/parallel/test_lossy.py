"""int8, PowerSGD and DiLoCo in each framework, against their formulas in NumPy."""

import numpy as np
import pytest

import distopt
from distopt import Compression, DiLoCo, DistoptError, MismatchError
from keras_kits import BACKENDS
from lossy_learners import QUICK, learner_of, on_each
from lossy_references import (
    Apart,
    Int8Mean,
    PowerSgdMean,
    Together,
    assert_close,
    assert_close_but_for_ties,
    exact_mean,
    noise,
    start,
    weighed,
)

pytestmark = pytest.mark.ranks(2)

COMPRESSIONS = {
    "int8": (Compression.int8, Int8Mean, assert_close_but_for_ties),
    "powersgd": (Compression.powersgd(2, start=1), lambda: PowerSgdMean(2, 1), assert_close),
}
EACH_COMPRESSION = pytest.mark.parametrize("method", COMPRESSIONS)
STREAMING = DiLoCo(every=4, fragments=2, delay=1)
FRAGMENTS = [[0], [1, 2, 3, 4]]
METHODS = {
    "int8": {"compression": Compression.int8},
    "powersgd": {"compression": Compression.powersgd(2, start=1)},
    "diloco": {"local_steps": DiLoCo(every=3)},
    "streaming": {"local_steps": STREAMING, "compression": Compression.int8},
}


def by_rank(*seed):
    return [noise(rank, *seed) for rank in range(distopt.size())]


def overflowing(gradients):
    gradients[-1][0][3, 4] = np.inf
    return gradients


def follow_the_formula(kind, method, **settings):
    compression, mean, check = COMPRESSIONS[method]
    learner, expected = learner_of(kind, compression=compression, **settings), Together(mean())
    for update in range(5):
        learner.step(by_rank(update)[distopt.rank()])
        expected.step(by_rank(update))
    check(learner.weights(), expected.weights)
    assert learner.is_same_on_all_ranks()


@on_each(*QUICK)
@EACH_COMPRESSION
def test_compression_follows_its_formula(kind, method):
    follow_the_formula(kind, method)


@on_each("torch", of=("tensorflow", "torch", "jax"))
@EACH_COMPRESSION
def test_keras_compresses_eagerly_too(kind, method):
    follow_the_formula(kind, method, mode="eager")


@pytest.mark.ranks(3, 4, transports=["auto", "mpi"])
@EACH_COMPRESSION
def test_more_ranks_compress(method):
    follow_the_formula("pytorch", method)


@on_each(*QUICK)
@EACH_COMPRESSION
def test_compression_with_passes_weights_a_clip_and_an_overflow(kind, method):
    compression, mean, check = COMPRESSIONS[method]
    scale = distopt.LossScale(64, growth_interval=2)
    settings = {"accumulate": 2, "clip": distopt.ClipNorm(5), "loss_scale": scale}
    learner, expected = learner_of(kind, compression=compression, **settings), Together(mean(), 5)
    for update in range(6):
        passes, items = [by_rank(update, 0), by_rank(update, 1)], np.array([[1, 3], [update, 2]])
        if update == 3:
            overflowing(passes[1])
        for gradients, counts in zip(passes, items, strict=True):
            learner.step(gradients[distopt.rank()], int(counts[distopt.rank()]))
        if update != 3:
            own = [
                exact_mean(weighed([p[rank] for p in passes], items[:, rank])) for rank in (0, 1)
            ]
            expected.step(own, items.sum(0))
    check(learner.weights(), expected.weights)
    assert learner.is_same_on_all_ranks()


@on_each(*QUICK)
@pytest.mark.parametrize("settings", [DiLoCo(every=3), STREAMING], ids=["whole", "streaming"])
@pytest.mark.parametrize("compression", [Compression.none, Compression.int8], ids=["exact", "int8"])
def test_diloco_follows_its_formula(kind, settings, compression):
    is_exact = compression is Compression.none
    learner = learner_of(kind, local_steps=settings, compression=compression)
    fragments = FRAGMENTS if settings.fragments > 1 else None
    expected = Apart(2, settings, exact_mean if is_exact else Int8Mean, fragments)
    for update in range(10):
        items = [1 + update % 3, 2]
        learner.step_with_decay(by_rank(update)[distopt.rank()], items[distopt.rank()])
        expected.step(by_rank(update), items)
        check = assert_close if is_exact else assert_close_but_for_ties
        check(learner.weights(), expected.weights[distopt.rank()])
        if kind != "optax":  # whose updates are differences, which round
            assert learner.is_same_on_all_ranks() == (not settings.delay and update % 3 == 2)


@on_each("optax", "torch", of=("optax", *BACKENDS))
def test_an_outer_step_leaves_a_weight_alone_that_is_no_longer_trained(kind):
    learner = learner_of(kind, local_steps=DiLoCo(every=2, delay=1))
    for update in range(12):
        first, *others = by_rank(update)[distopt.rank()]
        if update >= 3:
            first = 0 * first if kind == "optax" else None
        learner.step([first, *others])
        if update == 5:
            frozen = learner.weights()[0]
    np.testing.assert_array_equal(learner.weights()[0], frozen)


@on_each("pytorch")
def test_diloco_with_one_plain_outer_step_for_each_update_is_data_parallelism(kind):
    learner = learner_of(kind, local_steps=DiLoCo(every=1, lr=1, momentum=0))
    expected = Together(exact_mean)
    for update in range(3):
        learner.step(by_rank(update)[distopt.rank()], 1 + distopt.rank())
        expected.step(by_rank(update), [1, 2])
    assert_close(learner.weights(), expected.weights)


@on_each(*QUICK)
def test_a_worker_that_overflows_skips_alone_and_still_meets_the_others(kind):
    settings = DiLoCo(every=2)
    learner, expected = (
        learner_of(kind, local_steps=settings, loss_scale="dynamic"),
        Apart(2, settings),
    )
    for update in range(4):
        gradients = overflowing(by_rank(update)) if update == 1 else by_rank(update)
        learner.step_with_decay(gradients[distopt.rank()])
        expected.step([gradients[0], None if update == 1 else gradients[1]])
    assert_close(learner.weights(), expected.weights[0])


@on_each(*QUICK)
def test_merge_takes_the_mean_of_the_workers_and_leaves_the_next_outer_step_as_it_was(kind):
    settings = DiLoCo(every=3)
    learner, expected = learner_of(kind, local_steps=settings), Apart(2, settings)
    for update in range(6):
        learner.step_with_decay(by_rank(update)[distopt.rank()], 1 + distopt.rank())
        expected.step(by_rank(update), [1, 2])
        if update == 3:
            learner.merge()
            expected.weights = [exact_mean(weighed(expected.weights, [1, 2])) for _ in range(2)]
            expected.items[...] = expected.items.mean()
            assert learner.is_same_on_all_ranks()
        assert_close(learner.weights(), expected.weights[distopt.rank()])


@on_each(*QUICK)
@EACH_COMPRESSION
def test_merge_keeps_what_the_ranks_still_owe(kind, method):
    """So after updates without a gradient, the weights are those of exact training."""
    learner, exact = learner_of(kind, **METHODS[method]), Together(exact_mean)
    for update in range(3):
        learner.step(by_rank(update)[distopt.rank()])
        exact.step(by_rank(update))
    assert np.abs(learner.weights()[0] - exact.weights[0]).max() > 1e-4
    learner.merge()
    for _ in range(30):
        learner.step(list(map(np.zeros_like, start())))
    assert_close(learner.weights(), exact.weights)


@on_each("pytorch", "optax", of=("pytorch", "optax"))
@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_equals_an_unbroken_one(kind, method):
    """From each rank's own state, and after `merge()` from that of the last rank."""
    unbroken, resumed = (learner_of(kind, **METHODS[method]) for _ in range(2))
    for first, merges in ((0, False), (10, True)):
        for update in range(first, first + 4):
            unbroken.step_with_decay(by_rank(update)[distopt.rank()])
        if merges:
            unbroken.merge()
        resumed.load(distopt.broadcast_object(unbroken.save(), 1) if merges else unbroken.save())
        for update in range(first + 4, first + 10):
            for learner in (unbroken, resumed):
                learner.step_with_decay(by_rank(update)[distopt.rank()])
        for ours, theirs in zip(resumed.weights(), unbroken.weights(), strict=True):
            np.testing.assert_array_equal(ours, theirs)


@on_each("pytorch", "torch", of=("pytorch", "torch"))
def test_ranks_that_have_made_different_numbers_of_updates_cannot_merge(kind):
    learner = learner_of(kind, local_steps=DiLoCo(every=5))
    for update in range(2 + distopt.rank()):
        learner.step(noise(update))
    before = learner.weights()
    with pytest.raises(MismatchError, match="same number of updates"):
        learner.merge()
    assert_close(learner.weights(), before)


@on_each(*QUICK)
def test_what_cannot_be_right_is_refused_when_wrapping(kind):
    refused = [
        ({"local_steps": 50}, "must be a DiLoCo"),
        ({"compression": Compression.powersgd}, "Call it"),
        ({"local_steps": DiLoCo(), "compression": Compression.fp16}, "too small for float16"),
        ({"local_steps": DiLoCo(), "compression": Compression.powersgd()}, "not of low rank"),
    ]
    if kind != "optax":
        refused += [
            (settings | {"op": op}, "needs op=Average")
            for settings in METHODS.values()
            for op in (distopt.Sum, distopt.Adasum)
        ]
    if kind == "pytorch":
        refused += [(settings | {"shard": True}, "Drop one") for settings in METHODS.values()]
    for settings, text in refused:
        with pytest.raises((TypeError, ValueError), match=text):
            learner_of(kind, **settings)


def test_bad_settings_name_their_limits():
    for make, text in (
        (lambda: DiLoCo(every=0), "every"),
        (lambda: DiLoCo(every=4, fragments=5), "fragments"),
        (lambda: DiLoCo(every=4, delay=4), "delay"),
        (lambda: DiLoCo(lr=float("nan")), "lr"),
        (lambda: DiLoCo(momentum=1), "momentum"),
        (lambda: Compression.powersgd(0), "rank"),
        (lambda: distopt.allreduce(np.ones(3), compression=Compression.int8), "only a Distrib"),
    ):
        with pytest.raises((TypeError, ValueError, DistoptError), match=text):
            make()
