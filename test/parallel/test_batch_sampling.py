import itertools
import math

import pytest
import torch
from torch.utils.data import DataLoader

import distopt.torch as dist


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_resumes_after_the_last_update_however_far_it_has_read(workers):
    def start():
        sampler = dist.BatchSampler(range(29), dist.plan_batches(7, 2), seed=1)
        return sampler, DataLoader(range(29), batch_sampler=sampler, num_workers=workers)

    def gather(micro_batches):
        return sorted(dist.allgather(torch.cat([torch.arange(0), *micro_batches])).tolist())

    sampler, loader = start()
    seen = [gather(update) for update in itertools.islice(sampler.steps(loader), 2)]
    state = sampler.state_dict()
    sampler, loader = start()
    sampler.load_state_dict(state)
    seen += [gather(update) for _ in range(2) for update in sampler.steps(loader)]

    alone = dist.BatchSampler(29, dist.plan_batches(7, 7, world_size=1), seed=1, rank=0)
    assert seen == [sorted(batch) for _ in range(2) for [batch] in alone.steps()]


@pytest.mark.ranks(2)
def test_ranks_with_different_samplers_are_told():
    sampler = dist.BatchSampler(20, dist.plan_batches(4, 2), seed=dist.rank())
    with pytest.raises(dist.MismatchError, match=r"(?s)seed=0.*seed=1"):
        next(sampler.steps())
    with pytest.raises(ValueError, match="plan is for 3 ranks, but the job has 2"):
        dist.BatchSampler(20, dist.plan_batches(4, 2, world_size=3))


@pytest.mark.ranks(1)
def test_a_loader_that_does_not_follow_the_sampler_is_refused():
    def run(make_loader):
        sampler = dist.BatchSampler(8, dist.plan_batches(4, 2))
        return list(sampler.steps(make_loader(sampler)))

    with pytest.raises(ValueError, match="batch_sampler=sampler"):
        run(lambda sampler: DataLoader(range(8), batch_size=2))
    with pytest.raises(ValueError, match="in_order"):
        run(lambda sampler: DataLoader(range(8), batch_sampler=sampler, in_order=False))
    with pytest.raises(dist.DistoptError, match="fewer"):
        run(lambda sampler: range(3))
    with pytest.raises(dist.DistoptError, match="more"):
        run(lambda sampler: range(5))


@pytest.mark.ranks
@pytest.mark.parametrize("length", [2, 23])
def test_evaluation_counts_each_sample_once(length):
    values = torch.arange(length, dtype=torch.float64, requires_grad=True) ** 2
    mean = dist.WeightedMean()
    for batch in DataLoader(values, batch_size=3, sampler=dist.evaluation_split(values)):
        mean.add({"value": batch.mean(), "odd": (batch % 2).mean().item()}, weight=len(batch))
    expected = {"value": values.mean().item(), "odd": length // 2 / length}
    means = mean.compute()
    assert means == pytest.approx(expected, rel=1e-14)
    assert dist.allgather_object(means) == [means] * dist.size()


@pytest.mark.ranks(2)
def test_metrics_without_weight_do_not_count():
    mean = dist.WeightedMean()
    mean.add({"loss": math.nan, "never": 1.0}, weight=torch.tensor(0))
    if dist.rank() == 1:
        mean.add({"loss": 2.0}, weight=5)
    for metrics, weight in [({"loss": 9}, -1), ({"loss": 9}, math.nan), (9.0, 1)]:
        with pytest.raises((ValueError, TypeError), match="must be"):
            mean.add(metrics, weight)
    with pytest.raises(TypeError, match="'wide' must be a real number"):
        mean.add({"loss": 9, "wide": torch.ones(2)}, 1)
    assert mean.compute() == pytest.approx({"loss": 2.0, "never": math.nan}, nan_ok=True)
