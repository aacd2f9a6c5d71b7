import itertools
import pickle
import random

import numpy as np
import pytest

from distopt import BatchSampler, evaluation_split, plan_batches


def all_sizes(plan):
    return [plan.sizes(rank) for rank in range(plan.world_size)]


def test_plans_are_exact_even_and_shortest():
    rng = random.Random(0)
    small = itertools.product(range(1, 40), range(1, 9), range(1, 6))
    large = [(rng.randint(64, 9999), rng.randint(1, 300), rng.randint(1, 64)) for _ in range(100)]
    for batch, limit, ranks in [*small, *large]:
        if batch < ranks:
            continue
        plan = plan_batches(batch, limit, ranks)
        by_rank = all_sizes(plan)
        sizes = list(itertools.chain(*by_rank))
        assert sum(sizes) == batch
        assert 1 <= min(sizes) <= max(sizes) <= min(limit, min(sizes) + 1)
        assert max(map(sum, by_rank)) - min(map(sum, by_rank)) <= 1
        assert plan.passes == max(map(len, by_rank))
        assert plan.passes == next(k for k in itertools.count(1) if k * limit * ranks >= batch)
        covered = [
            i for rank in range(ranks) for part in plan.slices(rank) for i in range(batch)[part]
        ]
        assert sorted(covered) == list(range(batch))


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        ((33, 32, 1), [[17, 16]]),
        ((101, 32, 2), [[26, 25], [25, 25]]),
        ((3, 1, 2), [[1, 1], [1]]),
        ((np.int64(8), np.int32(99), 2), [[4], [4]]),
    ],
)
def test_known_plans(request_, expected):
    assert all_sizes(plan_batches(*request_)) == expected


def test_a_huge_prime_needs_no_search():
    plan = plan_batches(2**89 - 1, 2**86, 4)
    assert plan.passes == 2
    assert plan.sizes(3) == [2**86, 2**86 - 1]


@pytest.mark.parametrize(
    ("request_", "error", "words"),
    [
        ((3, 8, 4), ValueError, "global batch of 3 .* 4 ranks"),
        ((0, 8, 1), ValueError, "global_batch must be at least 1, not 0"),
        ((8, -2, 1), ValueError, "max_micro_batch must be at least 1, not -2"),
        ((8, 2, 0), ValueError, "world_size"),
        ((8.0, 2, 1), TypeError, "global_batch must be an integer"),
    ],
)
def test_impossible_plans_name_the_numbers(request_, error, words):
    with pytest.raises(error, match=words):
        plan_batches(*request_)


def test_a_plan_knows_only_its_own_ranks():
    with pytest.raises(ValueError, match="from 0 to 1, not 2"):
        plan_batches(8, 2, 2).sizes(2)


def samplers(length, batch, limit, ranks, **options):
    plan = plan_batches(batch, limit, ranks)
    return [BatchSampler(length, plan, rank=rank, **options) for rank in range(ranks)]


def global_batches(group, count=None):
    updates = zip(*(sampler.steps() for sampler in group), strict=True)
    return [
        sorted(index for micro_batches in update for part in micro_batches for index in part)
        for update in itertools.islice(updates, count)
    ]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("length", [13, 39, 40, 47])
def test_global_batches_depend_on_neither_ranks_nor_limit(length, drop_last):
    options = {"seed": 5, "drop_last": drop_last}
    expected = global_batches(samplers(length, 13, 13, 1, **options))
    rest = [length % 13] if length % 13 and not drop_last else []
    assert [len(batch) for batch in expected] == [13] * (length // 13) + rest
    assert len(set(itertools.chain(*expected))) == sum(map(len, expected))
    for ranks, limit in itertools.product([1, 2, 3, 13], [1, 2, 5, 99]):
        group = samplers(length, 13, limit, ranks, **options)
        for sampler in group:
            assert len(sampler) == len(list(sampler))
            assert sampler.steps_per_epoch == len(expected)
            assert all(1 <= len(part) <= limit for part in sampler)
        assert global_batches(group) == expected


def test_each_seed_and_epoch_has_an_order_of_its_own():
    orders = set()
    for seed in (0, 1, 2**32, 2**64 - 1):
        [sampler] = samplers(30, 30, 30, 1, seed=seed)
        for epoch in range(3):
            assert sampler.epoch == epoch
            [[order]] = sampler.steps()
            orders.add(tuple(order))
    assert len(orders) == 12


def test_the_order_is_part_of_the_saved_format():
    [sampler] = samplers(8, 8, 8, 1, seed=3)
    sampler.load_state_dict(
        {"format": 1, "length": 8, "shuffle": True, "seed": 3, "epoch": 2, "position": 0}
    )
    assert list(sampler) == [np.random.RandomState([0, 3, 0, 2]).permutation(8).tolist()]


def test_without_shuffling_batches_are_consecutive():
    assert global_batches(samplers("abcde", 3, 1, 2, shuffle=False)) == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize("done", [0, 2, 5])
def test_resuming_on_other_ranks_continues_the_same_batches(done):
    whole = samplers(45, 10, 10, 1)
    expected = global_batches(whole) + global_batches(whole)
    before, after = samplers(45, 10, 2, 2), samplers(45, 10, 3, 3)
    seen = global_batches(before, done)
    assert before[0].state_dict() == before[1].state_dict()
    for sampler in after:
        sampler.load_state_dict(before[0].state_dict())
        assert len(sampler) == len(list(sampler))
    for epoch in range(after[0].epoch, 2):
        for sampler in after:
            sampler.set_epoch(epoch)
        seen += global_batches(after)
    assert seen == expected


def test_resuming_with_another_global_batch_still_uses_each_sample_once():
    before, after = samplers(45, 10, 4, 1), samplers(45, 7, 4, 1)
    seen = global_batches(before, 2)
    after[0].load_state_dict(before[0].state_dict())
    assert sorted(itertools.chain(*seen, *global_batches(after))) == list(range(45))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "saved with seed 1, but this sampler has 0"),
        ({"length": 21}, "length 21"),
        ({"shuffle": False}, "shuffle False"),
        ({"format": 2}, "upgrade"),
        ({"position": 21}, "position must be from 0 to 20"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, words):
    [sampler] = samplers(20, 4, 4, 1)
    state = sampler.state_dict()
    with pytest.raises(ValueError, match=words):
        sampler.load_state_dict({**state, "epoch": 7, **change})
    assert sampler.state_dict() == state


def test_samplers_without_a_batch_are_refused():
    with pytest.raises(ValueError, match="empty"):
        samplers([], 4, 4, 1)
    with pytest.raises(ValueError, match="3 samples make no global batch of 4"):
        samplers(3, 4, 4, 1, drop_last=True)
    with pytest.raises(TypeError, match="plan_batches"):
        BatchSampler(8, 4, rank=0)


def test_the_evaluation_split_covers_each_sample_once_and_in_order():
    for length, ranks in itertools.product(range(12), range(1, 6)):
        runs = [evaluation_split(length, rank=rank, world_size=ranks) for rank in range(ranks)]
        assert list(itertools.chain(*runs)) == list(range(length))
        assert max(map(len, runs)) - min(map(len, runs)) <= 1
    with pytest.raises(ValueError, match="both"):
        evaluation_split(5, rank=0)


def test_the_next_epoch_follows_a_dataset_that_has_grown():
    dataset = list(range(4))
    sampler = BatchSampler(dataset, plan_batches(2, 2, world_size=1), rank=0)
    next(steps := sampler.steps())
    before = sampler.state_dict()
    dataset += [4, 5]
    assert len(list(steps)) == 1
    assert sorted(row for [rows] in sampler.steps() for row in rows) == dataset
    sampler.load_state_dict(before)
    assert len(list(sampler.steps())) == 1
    assert len(sampler) == len(pickle.loads(pickle.dumps(sampler))) == 3
    restarted = BatchSampler(dataset[:4], sampler.plan, rank=0)
    restarted.load_state_dict(sampler.state_dict())
    assert (restarted.epoch, len(restarted)) == (1, 2)
