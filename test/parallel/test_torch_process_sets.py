"""An optimizer trains with the ranks of its process set, and alone on any other."""

import copy
import pickle

import pytest
import torch
from torch import nn

import distopt.torch as dist
from twins import batch, mean_loss, mlp, momentum_with_decay, overlapping


def train(model, optimizer, ranks, steps=range(3), backward=torch.Tensor.backward):
    for step in steps:
        optimizer.zero_grad()
        backward(mean_loss(model, torch.cat([batch(step, rank) for rank in ranks])))
        optimizer.step()


def assert_trained_with(model, ranks, steps=3):
    expected = mlp(seed=ranks[0])
    train(expected, momentum_with_decay(expected.parameters()), ranks, range(steps))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-10, atol=1e-12)


@pytest.mark.ranks(4, transports=["auto", "torch"])
def test_members_train_together_and_others_alone():
    odd = dist.add_process_set([1, 3])
    team = odd.ranks if odd.included() else [dist.rank()]
    for options in ({}, {"loss_scale": 8}, {"shard": True}):
        model = mlp(seed=dist.rank())
        optimizer = momentum_with_decay(model.parameters())
        with overlapping():
            dist.DistributedOptimizer(optimizer, process_set=odd, **options)
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
        backward = optimizer.backward if options else torch.Tensor.backward
        train(model, optimizer, [dist.rank()], backward=backward)
        assert_trained_with(model, team)


@pytest.mark.ranks(3)
def test_a_copy_keeps_its_set():
    pair = dist.add_process_set([1, 2])
    model = mlp(seed=dist.rank())
    optimizer = dist.DistributedOptimizer(momentum_with_decay(model.parameters()), process_set=pair)
    for step, clone in enumerate([copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))]):
        model, optimizer = clone((model, optimizer))
        train(model, optimizer, [dist.rank()], [step])
    assert_trained_with(model, pair.ranks if pair.included() else [0], 2)
    dist.remove_process_set(pair)
    if dist.rank():
        with pytest.raises(ValueError, match="has been removed"):
            train(model, optimizer, [dist.rank()])


@pytest.mark.ranks(4)
def test_every_rank_wraps_an_optimizer_for_each_of_two_sets():
    sets = [dist.add_process_set(ranks) for ranks in ([0, 2], [1, 3])]
    model = mlp(seed=dist.rank())
    optimizers = [
        dist.DistributedOptimizer(momentum_with_decay(model.parameters()), process_set=each)
        for each in sets
    ]
    train(model, optimizers[dist.rank() % 2], [dist.rank()])
    assert_trained_with(model, sets[dist.rank() % 2].ranks)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_one_pass_for_optimizers_of_sets_that_overlap(is_weighted):
    sets = [dist.global_process_set, *map(dist.add_process_set, ([0, 1], [1, 2]))]
    models = [mlp(seed=dist.rank()) for _ in sets]
    optimizers = [
        dist.DistributedOptimizer(momentum_with_decay(model.parameters()), process_set=each)
        for model, each in zip(models, sets, strict=True)
    ]
    for step in range(3):
        loss = sum(mean_loss(model, batch(step, dist.rank())) for model in models)
        optimizers[0].backward(loss, 4) if is_weighted else loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for model, each in zip(models, sets, strict=True):
        assert_trained_with(model, each.ranks if each.included() else [dist.rank()])
