"""Checkpoints, misuse and failures with `shard=True`."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import distopt.torch as dist
from manual import recipe
from sharded import adamw, assert_equal_states, both_layouts
from twins import Twins, batch, mean_loss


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


@pytest.mark.ranks(2)
def test_a_refused_step_is_no_failed_one():
    twins = Twins(make=adamw, shard=True)
    twins.train(2)
    twins.zero_grad()
    (twins.optimizer.backward if dist.rank() else torch.Tensor.backward)(twins.loss(twins.model, 0))
    with pytest.raises(dist.DistoptError, match="mix passes"):
        twins.optimizer.step()
    twins.train(1)


@pytest.mark.ranks(2)
def test_the_state_of_another_model_is_refused():
    twins = Twins(make=adamw, shard=True)
    twins.train(2)
    state = copy.deepcopy(twins.plain.state_dict())
    state["state"][2]["exp_avg"] = torch.zeros(8, 3)
    with pytest.raises(ValueError, match=r"exp_avg for parameter 2 has shape \(8, 3\)"):
        twins.optimizer.load_state_dict(state)
    twins.train(1)


def test_the_manuals_example(jobs, tmp_path):
    assert jobs.run(recipe("sharding", 0)).status == 0
    assert torch.load(tmp_path / "checkpoint.pt")["optimizer"]["state"][0]["step"] == 10


@pytest.mark.ranks(2)
def test_a_pass_that_lacks_the_loss_scale_changes_no_weight():
    model = torch.nn.Linear(4, 2)
    plain = torch.optim.Adam(model.parameters())
    optimizer = dist.DistributedOptimizer(plain, model, shard=True, loss_scale="dynamic")
    before = model.weight.detach().clone()
    model(torch.ones(4)).sum().backward()
    with pytest.raises(dist.DistoptError, match=r"Call optimizer.backward\(loss\)"):
        optimizer.step()
    assert torch.equal(model.weight, before)
    optimizer.zero_grad()
    optimizer.backward(model(torch.ones(4)).sum())
    optimizer.step()
    torch.testing.assert_close(model.weight, before - 1e-3)


@pytest.mark.ranks(4)
def test_a_loaded_state_is_broadcast_beyond_the_optimizers_own_set():
    sets = [dist.add_process_set(ranks) for ranks in ([0, 1], [2, 3])]
    model = torch.nn.Linear(4, 2)
    plain = torch.optim.Adam(model.parameters())
    optimizer = dist.DistributedOptimizer(plain, shard=True, process_set=sets[dist.rank() // 2])
    (model(torch.ones(4)).sum() * (1 + dist.rank() // 2)).backward()
    optimizer.step()
    saved = optimizer.state_dict()
    if dist.rank() == 2:
        optimizer.load_state_dict(saved)
    dist.broadcast_optimizer_state(optimizer, 2)
    assert torch.allclose(optimizer.state_dict()["state"][0]["exp_avg"], torch.tensor(0.2))
