"""`shard=True` makes the update of one process, with 1/N of the state on each rank."""

import copy
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import distopt.torch as dist
from sharded import adamw, assert_equal_states, both_layouts, state_elements
from test_torch_clipping import CLIPS
from test_torch_optimizer import ALL_DENSE
from twins import (
    Twins,
    assert_equal_models,
    assert_same_on_all_ranks,
    batch,
    mlp,
    momentum_with_decay,
)


@pytest.mark.ranks
def test_every_optimizer_equals_one_process():
    for name in ALL_DENSE:
        kind = getattr(torch.optim, name)
        twins = Twins(make=lambda params, kind=kind: kind(params, lr=0.01), shard=True)
        twins.train()
        assert_equal_states(twins)
        total = dist.allreduce(torch.tensor(state_elements(twins.optimizer)), op=dist.Sum)
        assert total == state_elements(twins.plain)
        twins.train(1)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.5, 0.6)}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
        ("AdamW", {"fused": True, "eps": 0.1}),
        ("AdamW", {"lr": torch.tensor(0.01, dtype=torch.float64)}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ],
)
def test_no_option_is_ignored(name, options):
    twins = Twins(make=lambda params: getattr(torch.optim, name)(params, **options), shard=True)
    twins.train(4)
    assert_equal_states(twins)


@pytest.mark.ranks(2)
def test_a_subclass_runs_its_own_step():
    class Twice(torch.optim.Adam):
        def step(self):
            super().step()
            super().step()

    Twins(make=Twice, shard=True).train()


@pytest.mark.ranks(2, 3, 4, transports=("auto", "mpi"))
@pytest.mark.parametrize("clip", [None, dist.ClipNorm(0.5)])
def test_tensors_of_many_pieces_and_dtypes(clip):
    torch.manual_seed(0)
    sizes = [
        (300_001, torch.float64),
        (1, torch.float32),
        (0, torch.float32),
        (70_003, torch.float32),
    ]
    params = nn.ParameterList(torch.randn(size, dtype=dtype) for size, dtype in [*sizes, (5, None)])
    twins = Twins(params, momentum_with_decay, clip=clip, shard=True)
    for _ in range(3):
        twins.zero_grad()
        twins.backward(lambda ps, rank: sum((p * (rank + 1)).sin().sum() for p in ps[1:]))
        twins.backward(lambda ps, rank: (ps[0] * (rank + 1)).sin().sum())
        if clip:
            norm = torch.cat([p.grad.double() for p in twins.reference]).norm()
            torch.nn.utils.clip_grads_with_norm_(twins.reference.parameters(), 0.5, norm)
        twins.step()
    torch.testing.assert_close(list(twins.model), list(twins.reference))
    assert_same_on_all_ranks(twins.model)
    share = state_elements(twins.optimizer) * dist.size() / state_elements(twins.plain)
    assert share == pytest.approx(1, abs=1e-3)


@pytest.mark.ranks(2, 3)
def test_float32_parameters_that_exceed_the_cache():
    torch.manual_seed(0)
    twins = Twins(nn.ParameterList(map(torch.randn, [4_300_003, 45])), adamw, shard=True)
    twins.train(3, lambda params, rank: sum((p.sin() + p * (rank + 2)).sum() for p in params))


@pytest.mark.ranks(3)
@both_layouts
def test_a_process_set_shards_among_its_members(make):
    members = dist.add_process_set([1, 2])
    twins = Twins(make=make, shard=True, process_set=members)
    if members.included():
        for _ in range(3):
            twins.zero_grad()
            twins.loss(twins.model, dist.rank()).backward()
            (sum(twins.loss(twins.reference, rank) for rank in (1, 2)) / 2).backward()
            twins.step()
            dist.broadcast_optimizer_state(twins.optimizer, 2, process_set=members)
        torch.testing.assert_close(*(list(m.parameters()) for m in (twins.model, twins.reference)))
        assert_equal_states(twins)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.complex64])
def test_other_dtypes_equal_the_unsharded_step(dtype):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.ones(50, dtype=dtype)) for _ in range(2)]
    optimizers = [
        dist.DistributedOptimizer(torch.optim.SGD([param], lr=0.25, momentum=0.5), shard=shard)
        for param, shard in zip(params, (True, False), strict=True)
    ]
    for _ in range(3):
        gradient = torch.randint(-4, 4, (dist.size(), 50))[dist.rank()] * dist.size()
        for param, optimizer in zip(params, optimizers, strict=True):
            optimizer.zero_grad()
            param.backward(gradient.to(dtype))
            optimizer.step()
    assert torch.equal(*params)


@pytest.mark.ranks(2, 3)
@both_layouts
@pytest.mark.parametrize("name", CLIPS)
def test_clips_see_all_shards(make, name):
    clip, reference = CLIPS[name]
    options = {"clip": clip, "loss_scale": "dynamic", "backward_passes_per_step": 2}
    twins = Twins(make=make, shard=True, **options)
    for _ in range(4):
        twins.zero_grad()
        twins.weighted_backward(lambda rank: [4, 1 + rank])
        norm = reference(list(twins.reference.parameters()))
        twins.step()
        if name.startswith("norm"):
            torch.testing.assert_close(twins.optimizer.grad_norm, norm, rtol=1e-9, atol=0)
    twins.check()


@pytest.mark.ranks(1, 2, 3)
@both_layouts
@pytest.mark.parametrize("loss_scale", [None, "dynamic"])
@pytest.mark.parametrize("clears", [True, False])
def test_weights_and_uneven_passes(make, loss_scale, clears):
    twins = Twins(make=make, shard=True, backward_passes_per_step=3, loss_scale=loss_scale)

    def rows_of(rank):
        draw = random.Random(twins.steps * 10 + rank)
        rows = [draw.choice([0, 1, 3, 8]) for _ in range(draw.randrange(3))]
        return [*rows, 8] if rank == 0 else rows

    for _ in range(10):
        twins.zero_grad() if clears else twins.plain.zero_grad()
        twins.weighted_backward(rows_of)
        twins.step()
    twins.optimizer.zero_grad(set_to_none=False)
    twins.optimizer.backward(twins.loss(twins.model, 0), weight=0)
    twins.optimizer.step()
    assert not twins.optimizer.stepped
    twins.check()
    assert_equal_states(twins)


@pytest.mark.ranks(2, 3)
@both_layouts
def test_an_overflow_in_one_shard_skips_on_all_ranks(make):
    twins = Twins(make=make, shard=True, loss_scale=dist.LossScale(64))
    for step in range(4):
        twins.zero_grad()
        if step == 2:
            poison = twins.model[0].weight[0, 0] * (torch.inf if dist.rank() == 1 else 0)
            twins.optimizer.backward(twins.loss(twins.model, 0) + poison, weight=4)
            twins.optimizer.step()
        else:
            twins.weighted_backward(lambda rank: [4])
            twins.step()
        assert twins.optimizer.stepped == (step != 2)
    assert twins.optimizer.loss_scale == 32
    twins.check()


@pytest.mark.ranks(2, 3)
@both_layouts
@pytest.mark.parametrize("on", ["some ranks", "all ranks"])
def test_unused_parameters(make, on):
    twins = Twins(nn.ModuleList([mlp(seed) for seed in range(4)]), make, shard=True)

    def loss_of(model, rank):
        return twins.loss(model[(twins.steps // 2 + rank * (on == "some ranks")) % 3], rank)

    twins.train(8, loss_of)
    assert_equal_states(twins)


@pytest.mark.ranks(2, 3)
@both_layouts
@pytest.mark.parametrize("clip", [None, dist.ClipNorm(0.3)])
def test_gradients_that_are_never_cleared_keep_adding_up(make, clip):
    twins = Twins(make=make, shard=True, clip=clip)
    for _ in range(4):
        twins.backward()
        clip_grad_norm_(twins.reference.parameters(), 0.3 if clip else torch.inf)
        twins.step()
    twins.check()


@pytest.mark.ranks(2, 3)
@both_layouts
def test_groups_schedulers_hooks_and_closures(make):
    def in_groups(params):
        first, *others = params
        return make([{"params": [first], "lr": 0.05, "weight_decay": 0}, {"params": others}])

    twins = Twins(nn.ModuleList([mlp()]), in_groups, shard=True)
    pair = [(twins.model, twins.optimizer), (twins.reference, twins.plain)]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.7) for _, each in pair]
    calls = []
    twins.optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    twins.optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        twins.zero_grad()
        twins.backward(lambda nets, rank: sum(twins.loss(net, rank) for net in nets))
        return float(dist.rank())

    for step in range(5):
        assert twins.optimizer.step(closure) == (dist.size() - 1) / 2
        twins.plain.step()
        for scheduler in schedulers if step < 2 else ():
            scheduler.step()
        for nets, optimizer in pair if step == 2 else ():
            optimizer.add_param_group({"params": nets.append(mlp(3))[1].parameters()})
    assert calls == ["before", "after"] * 5
    twins.check()
    assert_equal_states(twins)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("change", ["at the start", "in mid-run", "on one rank"])
@pytest.mark.parametrize("clip", [None, dist.ClipAdaptive(0.05)])
def test_memory_layouts(change, clip):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Conv2d(3, 4, 2)).double()
    if change == "at the start" or (change == "on one rank" and dist.rank() == 1):
        model.to(memory_format=torch.channels_last)
    twins = Twins(model, adamw, shard=True, clip=clip)
    dist.DistributedOptimizer(twins.plain, clip=clip)
    for step in range(5):
        if step == 3 and change == "in mid-run":
            model.to(memory_format=torch.channels_last)
        twins.zero_grad()
        for each in (twins.model, twins.reference):
            each(batch(step, dist.rank(), rows=6).reshape(2, 2, 3, 3)).square().mean().backward()
        twins.step()
    twins.check()
    assert_equal_states(twins)


@pytest.mark.ranks(2)
@both_layouts
@pytest.mark.parametrize("options", [{"op": dist.Sum}, {"compression": dist.Compression.bf16}])
def test_other_exchanges_equal_the_unsharded_step(make, options):
    twins = Twins(make=make, shard=True, **options)
    dist.DistributedOptimizer(twins.plain, **options)
    for _ in range(3):
        for model in (twins.model, twins.reference):
            model.zero_grad()
            twins.loss(model, dist.rank()).backward()
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
@both_layouts
def test_hooks_see_whole_updates_and_no_skipped_ones(make):
    twins = Twins(make=make, shard=True, loss_scale="dynamic")
    seen = []
    twins.optimizer.register_step_post_hook(lambda *_: seen.append(copy.deepcopy(twins.model)))
    twins.weighted_backward(lambda rank: [2])
    twins.step()
    twins.optimizer.backward(twins.loss(twins.model, 0) * torch.inf)
    twins.optimizer.step()
    [twins.model] = seen
    twins.check()


@pytest.mark.ranks(2)
@both_layouts
def test_parameters_that_are_joined_or_tied_through_data(make):
    def build():
        torch.manual_seed(0)
        params = nn.ParameterList(torch.randn(6, 6).double() for _ in range(3))
        params[2].data = params[0].data.t()
        return params

    def loss_of(params, rank):
        return (batch(rank) @ torch.cat([params[0], params[1]], 1)).sin().sum() * params[2].sum()

    twins = Twins(build(), make, shard=True)
    twins.reference = build()
    twins.plain = make(twins.reference.parameters())
    for _ in range(3):
        twins.zero_grad()
        twins.backward(loss_of)
        twins.backward(loss_of)
        twins.step()
    twins.check()


@pytest.mark.ranks(2)
def test_a_patched_step_is_called():
    optimizer, calls = adamw(mlp().parameters()), []
    optimizer.step = lambda: calls.append("patched")
    with pytest.raises(ValueError, match="its step was replaced"):
        dist.DistributedOptimizer(optimizer, shard=True)
    dist.DistributedOptimizer(optimizer, shard="by_tensor").step()
    assert calls == ["patched"]


@pytest.mark.ranks(2)
def test_a_parameter_that_is_resized():
    param = nn.Parameter(torch.ones(4, 3))
    optimizer = dist.DistributedOptimizer(adamw([param]), shard=True)
    for rows in (4, 6):
        optimizer.zero_grad()
        param.data = torch.ones(rows, 3)
        optimizer.state.clear()
        param.sum().backward()
        optimizer.step()
    torch.testing.assert_close(
        optimizer.state_dict()["state"][0]["exp_avg"], torch.full((6, 3), 0.1)
    )


@pytest.mark.ranks(2)
@both_layouts
@pytest.mark.parametrize("clip", [None, dist.ClipNorm(1e9)])
def test_cleared_gradients_are_freed_at_once(make, clip):
    twins = Twins(make=make, shard=True, clip=clip)
    twins.train()
    gradient = weakref.ref(twins.model[0].weight.grad)
    twins.zero_grad()
    assert gradient() is None


def halve_in_place(param):
    param.grad.mul_(0.5)


def halve_by_assignment(param):
    param.grad = param.grad / 2


@pytest.mark.ranks(2)
@both_layouts
@pytest.mark.parametrize("halve", [halve_in_place, halve_by_assignment])
def test_gradients_that_decay_in_place_of_being_cleared(make, halve):
    twins = Twins(make=make, shard=True, clip=dist.ClipNorm(0.3))
    for _ in range(5):
        twins.backward()
        clip_grad_norm_(twins.reference.parameters(), 0.3)
        twins.step()
        for param in (*twins.model.parameters(), *twins.reference.parameters()):
            halve(param)
    assert_equal_models(twins.model, twins.reference)


@pytest.mark.ranks(2)
@both_layouts
def test_a_script_that_begins_late_to_change_kept_gradients_is_refused(make):
    twins = Twins(make=make, shard=True, clip=dist.ClipNorm(1e9))
    twins.train(3)
    for param in twins.model.parameters():
        halve_in_place(param)
    with pytest.raises(dist.DistoptError, match="changed in place"):
        twins.optimizer.step()
    twins.zero_grad()
    twins.train(2)
    assert_equal_models(twins.model, twins.reference)


@pytest.mark.ranks(2)
@both_layouts
def test_gradients_that_are_written_through_data_are_averaged(make):
    twins = Twins(make=make, shard=True, clip=dist.ClipNorm(1e9))
    twins.train(1)
    for step in range(1, 4):
        for ours, theirs in zip(
            twins.model.parameters(), twins.reference.parameters(), strict=True
        ):
            ours.grad.data.copy_(ours.detach() * (step + 3 * dist.rank() - 3))
            theirs.grad = theirs.detach() * (step - 1.5)
        twins.optimizer.step()
        twins.plain.step()
    assert_equal_models(twins.model, twins.reference)
