"""What works on a model in one process gives the same result wrapped."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distopt.torch as dist
from twins import (
    Twins,
    assert_equal_models,
    assert_same_on_all_ranks,
    batch,
    mean_loss,
    mlp,
    momentum_with_decay,
)


def heads(count):
    return nn.ModuleList([mlp(seed) for seed in range(count)])


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_parameters_unused_on_some_ranks_or_on_all(set_to_none):
    twins = Twins(heads(5))

    def loss_of(model, rank):
        chosen = random.Random(twins.steps * 10 + rank).sample(range(4), 1 + twins.steps % 2)
        return sum(twins.loss(model[head], rank) for head in chosen)

    for _ in range(6):
        twins.zero_grad(set_to_none=set_to_none)
        twins.backward(loss_of)
        twins.check_gradients()
        twins.step()
    twins.check()
    assert all(param.grad is None for param in twins.model[4].parameters())


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("passes", [1, 2])
def test_a_rank_without_any_pass_counts_as_zero(passes):
    twins = Twins(backward_passes_per_step=passes)
    for idle in range(dist.size()):
        twins.zero_grad()
        for rank in set(range(dist.size())) - {idle}:
            (twins.loss(twins.reference, rank) / dist.size()).backward()
        if dist.rank() != idle:
            twins.loss(twins.model, dist.rank()).backward()
        twins.step()
    twins.check()


@pytest.mark.ranks(2, 3)
def test_freezing_and_thawing_in_mid_run():
    model = mlp()
    model[0].requires_grad_(False)
    twins = Twins(model)
    for first, second in [(False, True), (True, False), (True, True), (False, True)]:
        for each in (twins.model, twins.reference):
            each[0].requires_grad_(first)
            each[2].requires_grad_(second)
        twins.train(2)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("way", ["add_param_group", "append to a group"])
def test_parameters_that_join_in_mid_run(way):
    twins = Twins(heads(1))
    twins.train(2, lambda model, rank: twins.loss(model[0], rank))
    twins.model.append(mlp(seed=7 + (dist.rank() if way == "add_param_group" else 0)))
    twins.reference.append(mlp(seed=7))
    for model, optimizer in [(twins.model, twins.optimizer), (twins.reference, twins.plain)]:
        if way == "add_param_group":
            optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.03})
        else:
            optimizer.param_groups[0]["params"].extend(model[1].parameters())
    twins.train(2, lambda model, rank: twins.loss(model[1], rank))
    twins.train(2, lambda model, rank: twins.loss(model[0], rank) * twins.loss(model[1], rank))


@pytest.mark.ranks(2)
def test_a_model_converted_after_wrapping():
    twins = Twins(mlp(dtype=torch.float32), make=torch.optim.SGD)
    twins.model.double()
    twins.reference.double()
    twins.dtype = torch.float64
    twins.zero_grad()
    twins.backward()
    twins.check_gradients()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("on", ["all ranks", "one rank"])
def test_channels_last(on):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Conv2d(3, 4, 2)).double()
    if on == "all ranks" or dist.rank() == 1:
        model.to(memory_format=torch.channels_last)
    twins = Twins(model, lambda params: torch.optim.Adam(params, lr=0.01))

    def loss_of(model, rank):
        return model(batch(twins.steps, rank, rows=6).reshape(2, 2, 3, 3)).square().mean()

    twins.train(3, loss_of)
    assert all(param.grad.stride() == param.stride() for param in model.parameters())


@pytest.mark.ranks(2, 3)
def test_strided_scalar_and_empty_parameters():
    def build():
        torch.manual_seed(0)
        values = [torch.randn(4, 6).double().t(), torch.randn(9, 4).double()[::2, 1:]]
        values += [torch.tensor(0.5).double(), torch.zeros(0, 3).double(), torch.randn(5)]
        return nn.ParameterList(values)

    twins = Twins(build())
    twins.train(3, lambda params, rank: sum((p * (rank + 1)).sin().sum() for p in params))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("kind", ["one tensor", "overlapping views", "expanded"])
def test_gradients_that_share_memory(kind):
    params = [nn.Parameter(torch.zeros(4)) for _ in range(2)]
    optimizer = dist.DistributedOptimizer(torch.optim.SGD(params, lr=1), op=dist.Sum)
    base = torch.arange(6.0) + 1
    gradients = {
        "one tensor": [base[:4]] * 2,
        "overlapping views": [base[:4], base[2:]],
        "expanded": [base[0].expand(4), base[1].expand(4)],
    }[kind]
    expected = [-gradient * dist.size() for gradient in gradients]
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient
    optimizer.step()
    torch.testing.assert_close([param.detach() for param in params], expected)


@pytest.mark.ranks(2, 3)
def test_shared_weights():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)).double()
    model[2].weight = model[0].weight
    Twins(model).train()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("passes", [1, 2])
def test_activation_checkpointing_is_one_pass(reentrant, passes):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3)).double()
    twins = Twins(layers, op=dist.Sum, backward_passes_per_step=passes)

    def loss_of(model, rank, number):
        def twice(values):
            return checkpoint(model[1], model[0](values), use_reentrant=reentrant)

        values = batch(twins.steps, rank, number).requires_grad_()
        for layer in (twice, model[2], model[0]):
            values = checkpoint(layer, values, use_reentrant=reentrant)
        return values.square().mean() / 4

    for _ in range(2):
        twins.zero_grad()
        for number in range(passes):
            loss_of(twins.model, dist.rank(), number).backward()
            for rank in range(dist.size()):
                loss_of(twins.reference, rank, number).backward()
        twins.check_gradients()
        twins.step()
    twins.check()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("passes", [1, 2])
def test_a_gradient_penalty_is_no_pass_of_its_own(passes):
    twins = Twins(backward_passes_per_step=passes)

    def loss_of(model, rank):
        loss = twins.loss(model, rank)
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return loss + sum(gradient.square().sum() for gradient in gradients)

    twins.train(3, loss_of)


@pytest.mark.ranks(2, 3)
def test_gradients_that_the_script_assigns():
    twins = Twins()
    for _ in range(3):
        mean = sum(twins.loss(twins.reference, rank) for rank in range(dist.size())) / dist.size()
        own = twins.loss(twins.model, dist.rank())
        for model, loss in [(twins.model, own), (twins.reference, mean)]:
            params = list(model.parameters())
            for param, gradient in zip(params, torch.autograd.grad(loss, params), strict=True):
                param.grad = gradient
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
def test_a_gradient_assigned_after_backward_is_averaged_too():
    twins = Twins(heads(2))
    twins.backward(lambda model, rank: twins.loss(model[0], rank))
    twins.model[1][0].bias.grad = torch.full((8,), float(dist.rank())).double()
    twins.reference[1][0].bias.grad = torch.full((8,), 0.5).double()
    twins.step()
    twins.check()


@pytest.mark.ranks(2)
def test_second_order_through_kept_gradients():
    twins = Twins()
    own = twins.loss(twins.model, dist.rank())
    mean = sum(twins.loss(twins.reference, rank) for rank in range(2)) / 2
    for model, loss in [(twins.model, own), (twins.reference, mean)]:
        loss.backward(create_graph=True)
        sum(param.grad.square().sum() for param in model.parameters()).backward()
    twins.check_gradients()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("clear", ["optimizer", "model"])
def test_gan(passes, clear):
    torch.manual_seed(0)
    nets = nn.ModuleList([nn.Sequential(nn.Linear(6, 6), nn.Tanh()), mlp()]).double()
    reference = copy.deepcopy(nets)

    def train(nets, optimizers, ranks):
        generator, critic = nets
        for step in range(3):
            for turn in (1, 0):
                (optimizers if clear == "optimizer" else nets)[turn].zero_grad()
                for number in range(passes):
                    noise = torch.cat([batch(step, rank, number) for rank in ranks])
                    fake = generator(noise).detach() if turn else generator(noise)
                    ((critic(fake) - turn).square() + turn * critic(noise).sin()).mean().backward()
                optimizers[turn].step()

    wrapped = [
        dist.DistributedOptimizer(
            momentum_with_decay(net.parameters()), backward_passes_per_step=passes
        )
        for net in nets
    ]
    train(nets, wrapped, [dist.rank()])
    train(reference, [momentum_with_decay(n.parameters()) for n in reference], range(dist.size()))
    assert_equal_models(nets, reference)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("groups", [[(0,), (1,), (2,)], [(0, 1), (0, 2)]], ids=["apart", "shared"])
def test_optimizers_that_ranks_reach_in_different_passes(groups):
    nets = heads(3)
    reference = copy.deepcopy(nets)

    def optimizers_for(nets):
        return [momentum_with_decay(p for i in g for p in nets[i].parameters()) for g in groups]

    def loss_of(nets, step, rank):
        inputs = batch(step, rank)
        return mean_loss(nets[0], inputs) * mean_loss(nets[1 + (step // 2 + rank) % 2], inputs)

    wrapped = list(map(dist.DistributedOptimizer, optimizers_for(nets)))
    plain = optimizers_for(reference)
    for step in range(4):
        nets.zero_grad()
        reference.zero_grad()
        loss_of(nets, step, dist.rank()).backward()
        for rank in range(dist.size()):
            (loss_of(reference, step, rank) / dist.size()).backward()
        for optimizer in (*wrapped, *plain):
            optimizer.step()
    assert_equal_models(nets, reference)


@pytest.mark.ranks(2)
def test_lazy_modules():
    torch.manual_seed(0)
    model = nn.LazyLinear(3, dtype=torch.float64)
    optimizer = momentum_with_decay(model.parameters())
    with pytest.raises(ValueError, match="run a lazy module once"):
        dist.DistributedOptimizer(optimizer)
    dist.DistributedOptimizer(optimizer, broadcast=False)
    for step in range(2):
        mean_loss(model, batch(step, dist.rank())).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_on_all_ranks(model.parameters())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("what", ["model", "whole step", "optimizer.backward"])
def test_torch_compile(what):
    twins = Twins()
    model, optimizer = twins.model, twins.optimizer
    if what == "model":
        model = torch.compile(model, backend="aot_eager")

    def step(inputs):
        optimizer.zero_grad()
        loss = mean_loss(model, inputs)
        optimizer.backward(loss, weight=4) if what == "optimizer.backward" else loss.backward()
        optimizer.step()

    if what != "model":
        step = torch.compile(step, backend="aot_eager")
    for number in range(3):
        step(batch(number, dist.rank()))
        twins.plain.zero_grad()
        mean_loss(twins.reference, torch.cat([batch(number, 0), batch(number, 1)])).backward()
        twins.plain.step()
    twins.check()
