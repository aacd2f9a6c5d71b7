"""`FusedAdamSWA` with loss scaling, clipping and sharding."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import distopt.torch as dist
from twins import assert_same_on_all_ranks, batch, mean_loss, mlp


class Subclass(dist.FusedAdamSWA):
    """Takes the path that CUDA tensors would."""


def wrap(model, kind=dist.FusedAdamSWA, dtype=None, eps=1e-8, **options):
    masters = [param.detach().to(dtype or param.dtype, copy=True) for param in model.parameters()]
    averages = [master.clone() for master in masters]
    optimizer = kind(masters, model.parameters(), averages, 0.75, lr=0.01, eps=eps)
    return (
        dist.DistributedOptimizer(optimizer, model.named_parameters(), **options),
        masters,
        averages,
    )


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("kind", [dist.FusedAdamSWA, Subclass])
@pytest.mark.parametrize("clip", [None, dist.ClipNorm(0.2)])
def test_sharded_equals_adam_with_an_averaged_model(kind, clip):
    model = nn.ModuleList([mlp(0), mlp(1)])
    reference = copy.deepcopy(model)
    plain = torch.optim.Adam(reference.parameters(), lr=0.01)
    averaged = AveragedModel(reference, multi_avg_fn=get_ema_multi_avg_fn(0.75))
    optimizer, masters, averages = wrap(model, kind, shard=True, clip=clip)
    for step in range(8):
        if step == 5:
            saved = copy.deepcopy(optimizer.state_dict())
            model = nn.ModuleList([mlp(2), mlp(3)])
            optimizer, masters, averages = wrap(model, kind, shard=True, clip=clip)
            optimizer.load_state_dict(saved)
        head, parts = step % 3 // 2, [batch(step, rank) for rank in range(dist.size())]
        optimizer.zero_grad()
        mean_loss(model[head], parts[dist.rank()]).backward()
        optimizer.step(grad_clip_scale=0.5)
        plain.zero_grad()
        mean_loss(reference[head], torch.cat(parts)).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.2 if clip else torch.inf)
        torch._foreach_mul_([param.grad for param in reference[head].parameters()], 0.5)
        plain.step()
        averaged.update_parameters(reference)
    optimizer.gather_averages()
    expected = [*reference.parameters(), *reference.parameters(), *averaged.module.parameters()]
    found = [*model.parameters(), *masters, *averages]
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)
    assert_same_on_all_ranks(found)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharding_changes_no_bit_of_a_16_bit_model(dtype):
    results = []
    for shard in (False, True):
        torch.manual_seed(0)
        model = nn.ParameterList([torch.randn(100_003).to(dtype), torch.randn(3).to(dtype)])
        optimizer, masters, averages = wrap(model, dtype=torch.float32, shard=shard)
        for _ in range(4):
            optimizer.zero_grad()
            sum((param * (1 + dist.rank())).sin().sum() for param in model).backward()
            optimizer.step()
        results.append([*model, *masters, *averages, optimizer.state_dict()["state"]])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("clip", [None, dist.ClipNorm(1), dist.ClipValue(2.0**-29)])
def test_gradients_too_small_for_float16_reach_the_master_weights(shard, clip):
    model = nn.ParameterList([torch.zeros(4, dtype=torch.float16)])
    options = {"loss_scale": "dynamic", "shard": shard, "clip": clip}
    optimizer, _, _ = wrap(model, dtype=torch.float32, **options)
    for _ in range(3):
        optimizer.zero_grad()
        optimizer.backward(model[0].float().sum() * 2.0**-28)
        optimizer.step()
    gradient = 2.0**-29 if isinstance(clip, dist.ClipValue) else 2.0**-28
    expected = torch.full((4,), gradient * (1 - 0.9**3))
    moment = optimizer.state_dict()["state"][0]["exp_avg"]
    torch.testing.assert_close(moment, expected, rtol=1e-6, atol=0)
    assert shard or not model[0].grad.any()


def on_the_weights_memory(model, averages=True):
    masters = [param.detach().float() for param in model.parameters()]
    copies = [master.clone() for master in masters] if averages else None
    return dist.FusedAdamSWA(masters, model.parameters(), copies, 0.75, lr=0.01)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("clip", [None, dist.ClipNorm(1e6)])
def test_sharded_masters_may_share_the_memory_of_float32_weights(clip):
    model, reference = mlp(0).float(), mlp(0).float()
    optimizer = dist.DistributedOptimizer(on_the_weights_memory(model), shard=True, clip=clip)
    plain = torch.optim.Adam(reference.parameters(), lr=0.01)
    for step in range(3):
        for each, net in (optimizer, model), (plain, reference):
            each.zero_grad()
            net(batch(step, 0).float()).square().mean().backward()
            each.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{"op": dist.Adasum}, {"local_steps": dist.DiLoCo(2)}])
def test_what_combines_updates_refuses_such_masters(options):
    with pytest.raises(ValueError, match="copies or averages of the weights"):
        dist.DistributedOptimizer(on_the_weights_memory(mlp(0).float(), False), **options)


def train(model, optimizer, steps):
    for step in range(steps):
        optimizer.zero_grad()
        mean_loss(model, batch(step, dist.rank(), dtype=torch.float32)).backward()
        optimizer.step()


@pytest.mark.ranks(2)
def test_broadcasting_the_replica_keeps_sharded_averages():
    results = []
    for shard in False, True:
        optimizer, _, averages = wrap(model := mlp(0).float(), shard=shard)
        train(model, optimizer, 3)
        optimizer.broadcast_replica()
        results.append(averages)
    torch.testing.assert_close(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("has_masters", [False, True])
def test_a_local_layer_keeps_all_its_forms(has_masters):
    model = mlp(dist.rank()).float()
    head = model[2].weight.detach().clone()
    masters = [p.detach().clone() if has_masters else p for p in model.parameters()]
    averages = [master.detach().clone() for master in masters]
    plain = dist.FusedAdamSWA(masters, model.parameters(), averages, 0.75, lr=0.01)
    optimizer = dist.DistributedOptimizer(plain, model, local=[model[2]])
    forms = model[2].weight, masters[2], averages[2]
    assert all(torch.equal(each, head) for each in forms)
    train(model, optimizer, 3)
    before = [each.detach().clone() for each in forms]
    optimizer.broadcast_replica()
    assert all(map(torch.equal, forms, before))
    assert_same_on_all_ranks([model[0].weight, masters[0], averages[0]])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [dist.FusedAdamSWA, Subclass])
def test_a_sharded_step_refuses_each_ranks_own_clip(kind):
    optimizer, masters, _ = wrap(model := mlp(0).float(), kind, shard=True)
    before = masters[0].clone()
    mean_loss(model, batch(0, dtype=torch.float32)).backward()
    with pytest.raises(dist.MismatchError, match="grad_clip_scale differs"):
        optimizer.step(grad_clip_scale=1 / (1 + dist.rank()))
    assert torch.equal(masters[0], before)
    optimizer.step(grad_clip_scale=0.5)
    assert optimizer.stepped


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [dist.FusedAdamSWA, Subclass])
def test_a_sharded_step_reaches_a_weight_that_has_left_its_masters_memory(kind):
    models = mlp().float(), mlp().float()
    for model, shard in zip(models, (False, True), strict=True):
        masters = [param.detach() for param in model.parameters()]
        plain = kind(masters, model.parameters(), None, 0.75, lr=0.01)
        optimizer = dist.DistributedOptimizer(plain, model, shard=shard)
        train(model, optimizer, 2)
        for param in model.parameters():
            param.data = param.data.clone()
        train(model, optimizer, 2)
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.ranks(2)
def test_a_sharded_step_warns_of_weights_that_were_loaded_after_the_masters():
    optimizer, *_ = wrap(model := mlp().float(), shard=True)
    model.load_state_dict(mlp(1).state_dict())
    with pytest.warns(UserWarning, match="compute_params differ from params"):
        train(model, optimizer, 1)


@pytest.mark.ranks(2)
def test_a_grad_scaler_that_sees_only_some_gradients_is_refused():
    model, scaler = mlp().float(), torch.amp.GradScaler("cpu")
    masters = [p if p.dim() == 1 else p.detach().clone() for p in model.parameters()]
    optimizer = dist.DistributedOptimizer(dist.FusedAdamSWA(masters, model.parameters(), None, 0.5))
    scaler.scale(mean_loss(model, batch(0, dtype=torch.float32))).backward()
    with pytest.raises(dist.DistoptError, match="does not see the gradients of compute_params"):
        scaler.step(optimizer)
    torch.testing.assert_close(model.state_dict(), mlp().float().state_dict(), rtol=0, atol=0)
