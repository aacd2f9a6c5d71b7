"""Habits of scripts and of third-party optimizers that wrapping must not disturb."""

import copy
import pickle

import pytest
import torch
from torch import nn

import distopt.torch as dist
from twins import Twins, assert_same_on_all_ranks, batch, mean_loss, mlp, momentum_with_decay

pytestmark = pytest.mark.ranks(2)


def assign_gradients(model, loss):
    params = list(model.parameters())
    for param, gradient in zip(params, torch.autograd.grad(loss, params), strict=True):
        param.grad = gradient


def test_a_learning_rate_in_a_tensor_that_the_script_holds():
    rates = []

    def make(params):
        rates.append(torch.tensor(0.01, dtype=torch.float64))
        return torch.optim.AdamW(params, lr=rates[-1])

    twins = Twins(make=make)
    for rate in rates:
        rate.fill_(0.3)
    twins.train()


@pytest.mark.parametrize("relinks", [False, True])
def test_an_optimizer_that_shares_its_groups_with_an_inner_one(relinks):
    class Outer(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.inner = momentum_with_decay(self.param_groups)
            self.param_groups, self.state = self.inner.param_groups, self.inner.state
            self.defaults.update(self.inner.defaults)

        def step(self):
            self.inner.step()

    class Relinking(Outer):
        def load_state_dict(self, state_dict):
            super().load_state_dict(state_dict)
            self.inner.param_groups, self.inner.state = self.param_groups, self.state

    twins = Twins(nn.ModuleList([mlp()]), Relinking if relinks else Outer)
    for nets, optimizer in [(twins.model, twins.optimizer), (twins.reference, twins.plain)]:
        optimizer.add_param_group({"params": list(nets.append(mlp(1))[1].parameters())})
    twins.train(2, lambda nets, rank: sum(twins.loss(net, rank) for net in nets))
    assert len(twins.optimizer.state) == 8


def test_an_optimizer_with_a_grad_norm_of_its_own():
    class Logging(torch.optim.SGD):
        def step(self):
            self.grad_norm = "its own"
            super().step()

    twins = Twins(make=Logging)
    twins.train(1)
    assert twins.optimizer.grad_norm == "its own"


def test_a_closure_may_return_anything():
    twins = Twins()
    assert twins.optimizer.step(lambda: (twins.backward(), "more")) == (None, "more")
    twins.plain.step()
    twins.check()


def test_the_wrapped_class_makes_no_local_optimizer():
    twins = Twins()
    with pytest.raises(TypeError, match="Create a plain SGD, and wrap it"):
        type(twins.optimizer)(twins.model.parameters(), lr=0.1)


def test_parameters_that_were_swapped():
    twins = Twins()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        twins.model.load_state_dict(twins.reference.state_dict())
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    twins.zero_grad()
    twins.backward()
    twins.check_gradients()


def test_assigned_gradients_of_shared_parameters():
    model = mlp()
    older, newer = (
        dist.DistributedOptimizer(momentum_with_decay(model.parameters())) for _ in range(2)
    )
    for step, optimizer in enumerate([newer, older, older, newer]):
        assign_gradients(model, mean_loss(model, batch(step, dist.rank())))
        optimizer.step()
    assert_same_on_all_ranks(model.parameters())


def test_assigned_gradients_with_a_grad_scaler():
    model = mlp(dtype=torch.float32)
    optimizer = dist.DistributedOptimizer(torch.optim.AdamW(model.parameters(), fused=True))
    scaler = torch.amp.GradScaler("cpu")
    loss = mean_loss(model, batch(0, dtype=torch.float32)) * (torch.inf if dist.rank() else 1)
    assign_gradients(model, scaler.scale(loss))
    optimizer.synchronize()
    scaler.step(optimizer)
    torch.testing.assert_close(model.state_dict(), mlp(dtype=torch.float32).state_dict())


def clamp_data(gradient):
    gradient.data.clamp_(-1e-3, 1e-3)


def replace_data(gradient):
    gradient.data = gradient.data / 2


def test_an_unreduced_gradient_can_be_read_copied_and_saved():
    twins = Twins(backward_passes_per_step=2)
    twins.backward()
    gradient = twins.model[0].weight.grad
    gradient.data = gradient.data.to(gradient.dtype)
    saved = pickle.dumps(gradient)
    assert b"distopt" not in saved
    for other in pickle.loads(saved), copy.deepcopy(gradient), gradient.data, gradient * 1:
        assert type(other) is torch.Tensor and torch.equal(other, gradient)
    assert repr(gradient).startswith("tensor(")
    twins.backward()
    assert type(twins.model[0].weight.grad) is torch.Tensor
    twins.step()
    twins.check()


@pytest.mark.parametrize("options", [{"shard": True}, {"backward_passes_per_step": 2}])
@pytest.mark.parametrize("edit", [clamp_data, replace_data])
def test_an_edit_through_data_is_noticed_in_any_gradient_and_update(options, edit):
    twins = Twins(**options)
    twins.train(12)
    twins.zero_grad()
    twins.backward()
    edit(twins.model[0].weight.grad)
    with pytest.raises(dist.DistoptError, match=r"'0\.weight' was changed"):
        twins.optimizer.step()
