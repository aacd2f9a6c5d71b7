"""With op=Adasum, each rank makes its own update, and the updates are combined by the formula."""

import copy

import pytest
import torch
from torch import nn

import distopt.torch as dist
from twins import assert_equal_models, assert_same_on_all_ranks, batch, mean_loss, mlp


def adasum(changes):
    """Maleki et al. (2021), over a tree of neighbouring ranks."""
    if len(changes) == 1:
        return changes[0]
    a, b = adasum(changes[: len(changes) // 2]), adasum(changes[len(changes) // 2 :])
    dot = (a * b).sum()
    return sum((1 - dot / (2 * v.square().sum())) * v if v.any() else v for v in (a, b))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.1)


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("passes", [1, 2])
def test_the_update_is_the_adasum_of_the_ranks_own(passes):
    model = nn.ModuleList([mlp(0), mlp(1), mlp(2).requires_grad_(False)])
    expected, copies = copy.deepcopy(model), [copy.deepcopy(model) for _ in range(dist.size())]
    locals_ = list(map(adam, copies))
    optimizer = dist.DistributedOptimizer(
        adam(model), op=dist.Adasum, backward_passes_per_step=passes, clip=dist.ClipValue(0.1)
    )
    optimizer.register_step_post_hook(lambda *_: assert_same_on_all_ranks(model.parameters()))

    def backward(nets, step, rank):
        for number in range(passes):
            used = nets if rank == step else nets[:1]
            sum(mean_loss(net, batch(step, rank, number)) for net in used).backward()

    for step in range(3):
        optimizer.zero_grad()
        if step == 1:
            optimizer.step(lambda: backward(model, 1, dist.rank()))
        else:
            backward(model, step, dist.rank())
            optimizer.synchronize()
            optimizer.step()
        for rank, (nets, local) in enumerate(zip(copies, locals_, strict=True)):
            nets.load_state_dict(expected.state_dict())
            local.zero_grad()
            backward(nets, step, rank)
            nn.utils.clip_grad_value_(nets.parameters(), 0.1)
            local.step()
        for name, start in expected.state_dict().items():
            start += adasum([nets.state_dict()[name] - start for nets in copies])
    assert_equal_models(model, expected)


@pytest.mark.ranks(2, transports=["auto", "torch"])
@pytest.mark.parametrize("compression", [dist.Compression.none, dist.Compression.fp16])
def test_orthogonal_updates_add_up_and_equal_ones_do_not(compression):
    apart, alike = (nn.Parameter(torch.zeros(2)) for _ in range(2))
    optimizer = torch.optim.SGD([apart, alike], lr=1)
    dist.DistributedOptimizer(optimizer, op=dist.Adasum, compression=compression)
    (apart[dist.rank()] + alike.sum()).backward()
    optimizer.step()
    assert apart.tolist() == alike.tolist() == [-1, -1]


@pytest.mark.ranks(2)
def test_a_step_that_fails_leaves_the_parameters():
    model = mlp()
    clip = dist.ClipNorm(1.0 + dist.rank())
    optimizer = dist.DistributedOptimizer(adam(model), op=dist.Adasum, clip=clip)
    mean_loss(model, batch(dist.rank())).backward()
    with pytest.raises(dist.MismatchError, match="max_norm"):
        optimizer.step()
    assert_equal_models(model, mlp())


@pytest.mark.ranks(1)
def test_an_optimizer_with_averages_is_refused():
    params, averages = (list(mlp(dtype=torch.float32).parameters()) for _ in range(2))
    with pytest.raises(ValueError, match="copies or averages"):
        dist.DistributedOptimizer(dist.FusedAdamSWA(params, params, averages, 0.9), op=dist.Adasum)
