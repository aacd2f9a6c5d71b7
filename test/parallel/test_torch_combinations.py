"""Where two features meet: shared or local parameters, sharding, weights and the loss scale."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, RMSprop
from torch.testing import assert_close

import distopt.torch as dist
from twins import batch, mean_loss, mlp

pytestmark = pytest.mark.ranks(2)


def own_loss(model, step=0):
    return mean_loss(model, batch(step, dist.rank()))


def whole_loss(model, step=0):
    return sum(mean_loss(model, batch(step, rank)) for rank in range(2)) / 2


def test_weighted_passes_reach_an_optimizer_that_shares_a_sharded_ones_parameters():
    model, reference = mlp(), mlp()
    first = dist.DistributedOptimizer(SGD(model[0].parameters(), 0.1))
    second = dist.DistributedOptimizer(Adam(model.parameters()), model, shard=True)
    second.backward(own_loss(model), weight=24)
    whole_loss(reference).backward()
    for each in second, first, Adam(reference.parameters()), SGD(reference[0].parameters(), 0.1):
        each.step()
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("order", [1, -1])
def test_an_optimizer_skips_an_overflow_in_the_parameters_that_it_shares(order):
    model = mlp()
    first = dist.DistributedOptimizer(SGD(model[0].parameters(), 0.1))
    second = dist.DistributedOptimizer(Adam(model.parameters()), model, loss_scale="dynamic")
    scale = second.loss_scale
    second.backward(own_loss(model) * (torch.inf if dist.rank() else 1))
    for each in (first, second)[::order]:
        each.step()
    assert_close(model.state_dict(), mlp().state_dict())
    assert not first.stepped and second.loss_scale == scale / 2


def test_clamping_the_gradients_does_not_hide_an_overflow():
    weight = nn.Parameter(torch.ones(2))
    sharing = dist.DistributedOptimizer(SGD([weight], 0.1))
    optimizer = dist.DistributedOptimizer(SGD([weight], 0.1), loss_scale="dynamic")
    for factor, is_applied in (1e38, False), (1.0, True):
        optimizer.zero_grad()
        optimizer.backward(weight.sum() * factor)
        optimizer.synchronize()
        nn.utils.clip_grad_value_([weight], 0.5)
        optimizer.step()
        sharing.step()
        assert optimizer.stepped == sharing.stepped == is_applied
    assert_close(weight.data, torch.full([2], 0.9))


def test_a_hook_may_clear_the_gradients_of_a_sharded_step():
    model, reference = mlp(), mlp()
    optimizer = dist.DistributedOptimizer(RMSprop(model.parameters()), model, shard=True)
    plain = RMSprop(reference.parameters())
    optimizer.register_step_post_hook(lambda each, *_: each.zero_grad())
    for step in range(2):
        own_loss(model, step).backward()
        optimizer.step()
        plain.zero_grad()
        whole_loss(reference, step).backward()
        plain.step()
    assert_close(model.state_dict(), reference.state_dict())


def after_a_look_at_the_gradients(model, optimizer, loss):
    optimizer.zero_grad()
    loss.backward(retain_graph=True)
    torch.autograd.grad(loss, list(model.parameters()))


def by_assignment(model, optimizer, loss):
    params = list(model.parameters())
    for param, gradient in zip(params, torch.autograd.grad(loss, params), strict=True):
        param.grad = gradient


def by_a_functional_gradient(model, optimizer, loss):
    twin = copy.deepcopy(model)
    twin.zero_grad()
    own_loss(twin).backward()
    for param, other in zip(model.parameters(), twin.parameters(), strict=True):
        param.grad = other.grad


def with_a_frozen_trunk_and_no_zero_grad(model, optimizer, loss):
    model[0].requires_grad_(False)
    optimizer.backward(own_loss(model))


@pytest.mark.parametrize(
    "differentiate",
    [
        after_a_look_at_the_gradients,
        by_assignment,
        by_a_functional_gradient,
        with_a_frozen_trunk_and_no_zero_grad,
    ],
)
def test_a_local_gradient_is_that_of_the_mean_of_the_ranks_losses(differentiate):
    model = mlp()
    optimizer = dist.DistributedOptimizer(SGD(model.parameters(), 0.1), model, local=[model[2]])
    for _ in range(3):
        twin = copy.deepcopy(model)
        [gradient] = torch.autograd.grad(own_loss(twin) / 2, [twin[2].weight])
        differentiate(model, optimizer, own_loss(model))
        optimizer.step()
        assert_close(model[2].weight, twin[2].weight - 0.1 * gradient)


def test_a_local_name_covers_what_is_added_under_it():
    model = nn.ModuleDict({"trunk": mlp(), "heads": nn.ModuleDict({"old": mlp()})})
    optimizer = dist.DistributedOptimizer(SGD(model.parameters(), 0.1), model, local=["heads"])
    model["heads"]["new"] = mlp(dist.rank())
    optimizer.add_param_group({"params": model["heads"]["new"].parameters()})
    own_loss(model["trunk"]).backward()
    optimizer.step()
    assert_close(model["heads"]["new"].state_dict(), mlp(dist.rank()).state_dict())


def test_a_local_state_stays_through_a_broadcast():
    plain = SGD((model := mlp()).parameters(), 0.1, momentum=0.9)
    own_loss(model).backward()
    plain.step()
    before = plain.state[model[0].weight]["momentum_buffer"].clone()
    optimizer = dist.DistributedOptimizer(plain, model, local=["optimizer.state"])
    optimizer.broadcast_replica()
    assert torch.equal(optimizer.state[model[0].weight]["momentum_buffer"], before)
