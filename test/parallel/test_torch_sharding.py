"""`shard=True` makes the update of one process, with 1/N of the state on each rank."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import distopt.torch as dist
from test_torch_clipping import CLIPS
from test_torch_optimizer import ALL_DENSE
from twins import Twins, assert_same_on_all_ranks, batch, mean_loss, mlp, momentum_with_decay


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01, weight_decay=0.1)


def rmsprop(params):
    return torch.optim.RMSprop(params, lr=0.01, momentum=0.5, weight_decay=0.1)


both_layouts = pytest.mark.parametrize("make", [adamw, rmsprop], ids=["parts", "owners"])


def state_elements(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    return sum(value.numel() for value in values if torch.is_tensor(value) and value.dim())


def assert_equal_states(twins):
    saved, expected = twins.optimizer.state_dict(), twins.plain.state_dict()
    torch.testing.assert_close(saved["state"], expected["state"], rtol=1e-9, atol=1e-12)
    assert saved["param_groups"] == expected["param_groups"]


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


@pytest.mark.ranks(1, 2)
@both_layouts
@pytest.mark.parametrize("misuse", ["clip", "clip between passes", "GradScaler"])
def test_editing_local_gradients_is_refused(make, misuse):
    twins = Twins(make=make, shard=True)
    twins.train(2)
    twins.zero_grad()
    with pytest.raises(dist.DistoptError, match=r"shard=True.*clip=.*loss_scale="):
        if misuse == "GradScaler":
            scaler = torch.amp.GradScaler("cpu")
            scaler.scale(twins.loss(twins.model, dist.rank())).backward()
            scaler.step(twins.optimizer)
        else:
            twins.backward()
            clip_grad_norm_(twins.model.parameters(), 0.01)
            if misuse == "clip between passes":
                twins.backward()
            twins.optimizer.step()
    twins.train(1)


@pytest.mark.ranks(2)
@both_layouts
def test_synchronize_reduces_the_gradients_whole(make):
    twins = Twins(make=make, shard=True)
    for _ in range(3):
        twins.zero_grad()
        twins.backward()
        twins.optimizer.synchronize()
        twins.check_gradients()
        for model in (twins.model, twins.reference):
            clip_grad_norm_(model.parameters(), 0.1)
        twins.step()
    twins.check()


@pytest.mark.ranks(2, 3)
@both_layouts
@pytest.mark.parametrize("loaded_on", ["all ranks", "one rank"])
def test_checkpoints_pass_between_sharded_and_plain(make, loaded_on):
    """The plain optimizer's is that of any other number of ranks, too."""
    twins = Twins(make=make, shard=True)
    twins.train()
    sharded, plain = (copy.deepcopy(o.state_dict()) for o in (twins.optimizer, twins.plain))
    weights = copy.deepcopy(twins.model.state_dict())
    twins.train(2)
    for model in (twins.model, twins.reference):
        model.load_state_dict(weights)
    twins.plain.load_state_dict(sharded)
    if loaded_on == "all ranks" or dist.rank() == 1:
        twins.optimizer.load_state_dict(plain)
    if loaded_on == "one rank":
        with pytest.raises(dist.DistoptError, match="Broadcast from the rank that loaded"):
            dist.broadcast_optimizer_state(twins.optimizer, 0)
        dist.broadcast_optimizer_state(twins.optimizer, 1)
    twins.train(2)
    dist.broadcast_optimizer_state(twins.optimizer, 0)
    twins.train(2)
    assert_equal_states(twins)


@pytest.mark.ranks(2)
def test_a_part_of_the_state_is_never_saved_as_the_whole():
    twins = Twins(make=adamw, shard=True)
    twins.train(2)
    with pytest.raises(dist.DistoptError, match=r"state_dict\(\) on all ranks"):
        pickle.dumps(twins.optimizer)
    with pytest.raises(dist.MismatchError, match="which all ranks must call"):
        twins.optimizer.state_dict() if dist.rank() == 0 else twins.train(1)
    twins.train(1)


@pytest.mark.ranks(2)
def test_a_failed_update_blocks_steps_until_a_reload():
    class Fragile(torch.optim.Adam):
        breaks = False

        def step(self):
            super().step()
            if self.breaks:
                raise OSError("injected")

    twins = Twins(make=Fragile, shard=True)
    twins.train(2)
    saved = copy.deepcopy([twins.model.state_dict(), twins.optimizer.state_dict()])
    twins.optimizer.breaks = dist.rank() == 1
    with pytest.raises((OSError, dist.DistoptError), match="injected"):
        twins.train(1)
    twins.optimizer.breaks = False
    for refused in (twins.optimizer.step, twins.optimizer.state_dict):
        with pytest.raises(dist.DistoptError, match="failed halfway"):
            refused()
    twins.model.load_state_dict(saved[0])
    twins.optimizer.load_state_dict(saved[1])
    twins.train(2)


@pytest.mark.ranks(2)
def test_autograd_notices_the_update():
    twins = Twins(make=adamw, shard=True)
    twins.train(2)
    stale = mean_loss(twins.model, batch(0))
    twins.train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.ranks(1)
def test_lbfgs_is_refused():
    with pytest.raises(ValueError, match=r"LBFGS .* shard=False"):
        Twins(make=torch.optim.LBFGS, shard=True)
