"""Optimizers that are not PyTorch's own, and loops that move the weights themselves."""

import abc
import copy
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.optim import Optimizer

import distopt.torch as dist
from sharded import adamw
from twins import Twins, assert_same_on_all_ranks, batch, mean_loss, mlp, momentum_with_decay


def pairs_of(optimizer):
    return [(group, p) for group in optimizer.param_groups for p in group["params"]]


class Descent(abc.ABC, Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group, param in pairs_of(self):
            param -= group["lr"] * self.direction(param)

    def direction(self, param):
        return param.grad / param.grad.norm()


class GloballyClipped(Descent):
    def direction(self, param):
        norm = torch.stack([each.grad.norm() for _, each in pairs_of(self)]).norm()
        return param.grad / max(norm / 50, 1)


class ClipsItsOwnList(torch.optim.SGD):
    def __init__(self, params):
        self.params = list(params)
        super().__init__(self.params, lr=0.1)

    def step(self, closure=None):
        nn.utils.clip_grad_norm_(self.params, 1.0)
        super().step()


class KeepsATotal(Descent):
    def direction(self, param):
        self.param_groups[0]["total"] = self.param_groups[0].get("total", 0) + param.sum().item()
        return param.grad


def warming_up(params):
    optimizer = GloballyClipped(params)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    return optimizer


class Switched(Descent):
    def eval(self):
        for _, param in pairs_of(self):
            param.data *= 0.9


class Lookahead:
    """Like most, it neither calls Optimizer.__init__ nor saves in that format."""

    def __init__(self, params):
        self.inner = momentum_with_decay(params)
        self.state, self.count = defaultdict(dict), 0
        for _, param in pairs_of(self):
            self.state[param]["slow"] = param.detach().clone()

    @property
    def param_groups(self):
        return self.inner.param_groups

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.count += 1
        for _, param in pairs_of(self) if self.count % 2 == 0 else ():
            param.data.copy_(self.state[param]["slow"].lerp_(param.data, 0.5))

    def state_dict(self):
        return {
            "slow": {id(p): each for p, each in self.state.items()},
            "inner": self.inner.state_dict(),
        }

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.count = state["count"]


class DerivedLookahead(Lookahead, Optimizer):
    pass


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("make", [Descent, Lookahead, DerivedLookahead])
def test_other_bases_and_wrappers_start_from_rank_0_and_catch_up(make):
    twins = Twins(mlp(dist.rank()), make)
    twins.reference = mlp(0)
    twins.plain = make(twins.reference.parameters())
    assert isinstance(twins.optimizer, make) and isinstance(twins.optimizer, Optimizer)
    twins.train(3)
    for model, optimizer in (twins.model, twins.optimizer), (twins.reference, twins.plain):
        if dist.rank() == 1 or model is twins.reference:
            optimizer.zero_grad()
            mean_loss(model, batch(9)).backward()
            optimizer.step()
    dist.join()
    twins.train(3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("make", [Descent, Lookahead])
def test_a_broadcast_keeps_nested_types_and_each_ranks_own_keys(make):
    param = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = make([param])
    if dist.rank() == 0:
        optimizer.state[param]["factors"] = [torch.full((2, 2), 1.001)]
        if make is Lookahead:
            optimizer.by_id, optimizer.inner.state["named"] = {id(param): 3}, {param: 4}
    else:
        optimizer.by_id = {}
    dist.broadcast_optimizer_state(optimizer, 0)
    assert torch.equal(optimizer.state[param]["factors"][0], torch.full((2, 2), 1.001))
    if make is Lookahead:
        assert optimizer.by_id[id(param)] == 3 and optimizer.inner.state["named"][param] == 4


@pytest.mark.ranks(2)
def test_the_inner_optimizers_state_is_checked():
    twins = Twins(make=Lookahead)
    twins.train(1)
    twins.optimizer.inner.state[twins.model[0].bias]["momentum_buffer"] += dist.rank()
    with pytest.raises(dist.MismatchError, match=r"state of the inner SGD for '0.bias'"):
        twins.train(1)


@pytest.mark.ranks(2)
def test_an_optimizer_that_passes_the_trial_is_sharded_and_left_as_it_was():
    torch.manual_seed(0)
    random_state, twins = torch.get_rng_state(), Twins(make=Descent)
    sharded = Descent(mlp().parameters())
    torch.set_rng_state(random_state)
    dist.DistributedOptimizer(sharded, shard=True)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(map(torch.equal, sharded.param_groups[0]["params"], twins.model.parameters()))
    Twins(make=Descent, shard=True).train()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (GloballyClipped, "depends on others.*shard='by_tensor'"),
        (warming_up, "depends on others"),
        (ClipsItsOwnList, "depends on others"),
        (KeepsATotal, "depends on others"),
        (Switched, r"its method eval\(\)"),
        (Lookahead, "in an inner SGD"),
    ],
)
def test_an_optimizer_that_is_not_safe_to_shard_is_refused(make, reason):
    with pytest.raises(ValueError, match=reason):
        Twins(make=make, shard=True)


@pytest.mark.ranks(2)
def test_a_script_can_vouch_for_an_optimizer():
    Twins(make=Switched, shard="by_tensor").train()
    with pytest.raises(ValueError, match="shard must be True, False or 'by_tensor'"):
        Twins(shard="yes")


def sam_step(model, optimizer, backward, steps=True, synchronizes=False):
    """Climbs along the gradient, and descends by the gradient there."""
    optimizer.zero_grad()
    backward()
    if synchronizes:
        optimizer.synchronize()
    before = [param.detach().clone() for param in model.parameters()]
    for param in model.parameters():
        param.data += 0.05 * param.grad / param.grad.norm()
    optimizer.zero_grad()
    backward()
    for param, start in zip(model.parameters(), before, strict=True):
        param.data.copy_(start if steps else start - 0.1 * param.grad)
    if steps:
        optimizer.step()


def backward_of(twins, how):
    def backward():
        loss = twins.loss(twins.model, dist.rank())
        twins.optimizer.backward(loss) if how == "weighted" else loss.backward()

    return backward


OPTIONS = {"plain": {}, "weighted": {}, "shard": {"shard": True}}
OPTIONS["accumulated"] = {"backward_passes_per_step": 2}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", OPTIONS)
def test_sam_is_exact_once_the_gradients_are_reduced(how):
    twins = Twins(**OPTIONS[how])

    def whole_batch():
        (sum(twins.loss(twins.reference, rank) for rank in range(2)) / 2).backward()

    for twins.steps in range(4):
        sam_step(twins.model, twins.optimizer, backward_of(twins, how), synchronizes=how != "plain")
        sam_step(twins.reference, twins.plain, whole_batch)
    twins.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps", [True, False], ids=["with step", "without"])
@pytest.mark.parametrize("how", ["weighted", "shard", "accumulated"])
def test_sam_on_local_gradients_is_refused(how, steps):
    twins = Twins(**OPTIONS[how])
    twins.train(3)
    with pytest.raises(dist.DistoptError, match=r"changed between backward passes.*synchronize"):
        for _ in range(1 if steps else 2):
            sam_step(twins.model, twins.optimizer, backward_of(twins, how), steps)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps", [True, False], ids=["with step", "without"])
def test_sam_may_climb_on_each_rank_inside_no_sync(steps):
    twins = Twins()

    def backward():
        nonlocal is_first
        with twins.optimizer.no_sync() if is_first else torch.enable_grad():
            backward_of(twins, "plain")()
        is_first = not is_first

    is_first = True
    for twins.steps in range(4):
        sam_step(twins.model, twins.optimizer, backward, steps)
    assert_same_on_all_ranks(twins.model.parameters())


@pytest.mark.ranks(2)
def test_each_rank_may_add_its_own_noise_to_the_weights_for_a_pass():
    twins = Twins()
    for _ in range(3):
        for noise in (1, -1):
            start = twins.model[0].bias.detach().clone()
            twins.model[0].bias.data += noise * dist.rank()
            backward_of(twins, "plain")()
            twins.model[0].bias.data.copy_(start)
        twins.optimizer.step()
    assert_same_on_all_ranks(twins.model.parameters())


@pytest.mark.ranks(2)
def test_a_loop_that_never_steps_is_checked_too():
    twins = Twins()
    for _ in range(2):
        sam_step(twins.model, twins.optimizer, backward_of(twins, "plain"), steps=False)
    twins.model[0].bias.data += dist.rank()
    with pytest.raises(dist.MismatchError, match=r"the weight '0.bias'"):
        sam_step(twins.model, twins.optimizer, backward_of(twins, "plain"), steps=False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("swaps", [False, True])
def test_a_model_that_is_converted_just_before_backward(swaps, clips):
    twins = Twins()
    twins.train(2)
    twins.zero_grad()
    torch.__future__.set_swap_module_params_on_conversion(swaps)
    try:
        twins.model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    twins.backward()
    for model in (twins.model, twins.reference) * clips:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    if swaps and clips:
        with pytest.raises(dist.DistoptError, match="converted or swapped after wrapping"):
            twins.step()
    else:
        twins.step()
    twins.train(2)


@pytest.mark.ranks(2)
def test_a_lazy_modules_first_gradients_cannot_be_clipped_unreduced():
    torch.manual_seed(0)
    model = nn.LazyLinear(3, dtype=torch.float64)
    optimizer = dist.DistributedOptimizer(adamw(model.parameters()), broadcast=False)
    mean_loss(model, batch(dist.rank())).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(dist.DistoptError, match="lazy module"):
        optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [{"make": adamw}, {"make": adamw, "shard": True}, {"make": Lookahead}],
    ids=["whole", "shard", "wrapper"],
)
def test_a_load_that_fails_leaves_the_optimizer_as_it_was(options):
    other, twins = Twins(), Twins(**options)
    other.train(1)
    twins.train(1)
    saved = copy.deepcopy(other.optimizer.state_dict())
    with pytest.raises(KeyError):
        twins.optimizer.load_state_dict({**saved, "inner": saved})
    twins.train(2)


@pytest.mark.ranks(2)
def test_the_loss_scale_of_a_wrapper_is_broadcast():
    model = torch.nn.Linear(4, 2)
    wrapper = Lookahead(model.parameters())
    optimizer = dist.DistributedOptimizer(wrapper, model, loss_scale="dynamic")
    if dist.rank() == 0:
        saved = optimizer.state_dict()
        saved["distopt_loss_scale"]["scale"] = 8.0
        optimizer.load_state_dict(saved | {"count": 0})
    dist.broadcast_optimizer_state(optimizer, 0)
    assert optimizer.loss_scale == 8
