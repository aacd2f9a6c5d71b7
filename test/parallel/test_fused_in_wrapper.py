"""FusedAdamSWA inside DistributedOptimizer, against one process on the whole batch."""

import copy
import pickle

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import distopt.torch as hvd
from distopt.torch.fused import AdamMathType, FusedAdamSWA
from fused_support import everything
from kernel_support import assert_identical

OPTIONS = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}


def make_model(seed):
    torch.manual_seed(seed)
    return torch.nn.ParameterDict({name: torch.randn(5, 3) for name in ("all", "last", "none")})


def make_optimizer(seed, dtype):
    masters, model = make_model(seed), make_model(seed).to(dtype)
    lists = (each.parameters() for each in (masters, model, make_model(seed + 100)))
    mode = AdamMathType.ApexAdamW
    return model, FusedAdamSWA(*lists, 0.9, adam_math_mode=mode, **OPTIONS)


def loss_of(model, step, rank):
    """Its gradients, and their means over up to four ranks, are exact in 16 bits."""
    random = torch.Generator().manual_seed(10 * step + rank)
    x = 3 * torch.randint(-4, 5, (5, 3), generator=random)
    loss = (model["all"].float() * x).sum()
    return loss + (model["last"].float() * x).sum() if rank == hvd.size() - 1 else loss


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, step, hvd.rank()))
        optimizer.step()


def assert_matches_one_process(model, optimizer, steps, max_norm=None):
    whole = make_model(0)
    adam = torch.optim.AdamW(whole.parameters(), **OPTIONS)
    averaged = AveragedModel(whole, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for step in steps:
        adam.zero_grad()
        (sum(loss_of(whole, step, rank) for rank in range(hvd.size())) / hvd.size()).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(whole.parameters(), max_norm)
        adam.step()
        averaged.update_parameters(whole)
    masters = [param for group in optimizer.param_groups for param in group["params"]]
    ours = masters + optimizer.state_dict()["fused_adam_swa"]["swa_params"]
    expected = [*whole.parameters(), *averaged.parameters()]
    torch.testing.assert_close(ours, expected, rtol=2e-6, atol=2e-6)
    assert_identical(list(model.parameters()), [p.to(model["all"].dtype) for p in masters])
    assert_same_on_all_ranks(optimizer)


def assert_same_on_all_ranks(optimizer):
    own = everything(optimizer)
    assert_identical(hvd.allgather_object(own), [own] * hvd.size())


@pytest.mark.ranks
def test_a_bfloat16_model_gets_float32_master_weights():
    model, optimizer = make_optimizer(hvd.rank(), torch.bfloat16)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    assert isinstance(optimizer, FusedAdamSWA)
    assert_same_on_all_ranks(optimizer)
    for step in range(6):
        optimizer.zero_grad()
        loss_of(model, step, hvd.rank()).backward()
        optimizer.step()
    assert_matches_one_process(model, optimizer, range(6))


@pytest.mark.ranks(2)
def test_a_float16_model_with_accumulation_a_loss_scale_and_an_overflow():
    model, optimizer = make_optimizer(0, torch.float16)
    optimizer = hvd.DistributedOptimizer(
        optimizer, backward_passes_per_step=2, loss_scale=hvd.LossScale(initial=64)
    )
    for step in range(4):
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, step, hvd.rank()))
        overflows = step == 2 and hvd.rank() == 1
        optimizer.backward(loss_of(model, step, hvd.rank()) * (1e6 if overflows else 1))
        optimizer.step()
        assert optimizer.stepped == (step != 2)
    assert_matches_one_process(model, optimizer, [0, 1, 3])


@pytest.mark.ranks(3)
def test_a_clip_reaches_the_gradients_of_the_compute_copies():
    model, optimizer = make_optimizer(0, torch.float32)
    optimizer = hvd.DistributedOptimizer(optimizer, clip=hvd.ClipNorm(0.01))
    train(model, optimizer, range(4))
    assert_matches_one_process(model, optimizer, range(4), max_norm=0.01)


@pytest.mark.ranks(2)
def test_a_checkpoint_that_only_rank_0_loads_reaches_every_rank():
    model, first = make_optimizer(0, torch.bfloat16)
    train(model, hvd.DistributedOptimizer(first), range(2))
    model, optimizer = make_optimizer(5 + hvd.rank(), torch.bfloat16)
    if hvd.rank() == 0:
        optimizer.load_state_dict(first.state_dict())
    train(model, hvd.DistributedOptimizer(optimizer), range(2, 4))
    assert_matches_one_process(model, optimizer, range(4))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("pickled", [False, True])
def test_a_copy_stays_distributed(pickled):
    model, optimizer = make_optimizer(0, torch.bfloat16)
    train(model, hvd.DistributedOptimizer(optimizer, model.named_parameters()), range(2))
    both = (model, optimizer)
    model, optimizer = pickle.loads(pickle.dumps(both)) if pickled else copy.deepcopy(both)
    train(model, optimizer, range(2, 4))
    assert_matches_one_process(model, optimizer, range(4))


@pytest.mark.ranks(2)
def test_an_added_group_and_masters_that_are_the_models_own_memory():
    model = make_model(hvd.rank())
    groups = [
        {"params": p.detach(), "compute_params": p, "swa_params": p.detach().clone()}
        for p in model.parameters()
    ]
    mode = AdamMathType.ApexAdamW
    optimizer = FusedAdamSWA(groups[:1], None, None, 0.9, adam_math_mode=mode, **OPTIONS)
    optimizer = hvd.DistributedOptimizer(optimizer)
    for group in groups[1:]:
        optimizer.add_param_group(group)
    assert_same_on_all_ranks(optimizer)
    train(model, optimizer, range(3))
    assert_matches_one_process(model, optimizer, range(3))


@pytest.mark.ranks(2)
def test_from_a_distributed_adam():
    masters = make_model(0)
    adam = hvd.DistributedOptimizer(torch.optim.AdamW(masters.parameters(), **OPTIONS))
    train(masters, adam, range(2))
    model = copy.deepcopy(masters).bfloat16()
    optimizer = FusedAdamSWA.from_optim(adam, masters.parameters(), model.parameters(), None, 0.9)
    train(model, hvd.DistributedOptimizer(optimizer), range(2, 4))

    expected = make_model(0)
    adam = hvd.DistributedOptimizer(torch.optim.AdamW(expected.parameters(), **OPTIONS))
    train(expected, adam, range(4))
    torch.testing.assert_close(dict(masters), dict(expected), rtol=2e-6, atol=2e-6)
