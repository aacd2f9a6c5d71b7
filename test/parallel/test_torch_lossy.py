"""The lossy methods with what only PyTorch has."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import distopt.torch as dist
from distopt import Compression, DiLoCo, DistoptError
from twins import assert_equal_models, assert_same_on_all_ranks, batch, mean_loss, mlp

pytestmark = pytest.mark.ranks(2)

METHODS = {
    "int8": {"compression": Compression.int8},
    "powersgd": {"compression": Compression.powersgd(1, start=0)},
    "diloco": {"local_steps": DiLoCo(every=3, fragments=2, delay=1)},
}
EACH_METHOD = pytest.mark.parametrize("method", METHODS)


def wrapped(method, model=None, **settings):
    model = model or mlp(dtype=torch.float32)
    plain = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    return model, dist.DistributedOptimizer(plain, model, **METHODS[method], **settings)


def loss_at(model, step):
    dtype = next(model.parameters()).dtype
    return mean_loss(model, batch(step, dist.rank(), dtype=dtype))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()


@EACH_METHOD
def test_a_file_and_a_pickle_hold_the_memory(method):
    model, optimizer = wrapped(method)
    train(model, optimizer, range(4))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    unpickled = pickle.loads(pickle.dumps((model, optimizer)))
    loaded, forgetful = wrapped(method), wrapped(method)
    for pair in (loaded, forgetful):
        states = torch.load(io.BytesIO(file.getvalue()))
        assert states[1]["distopt_memory"]["format"] == 1
        if pair is forgetful:
            del states[1]["distopt_memory"]
            states[0] = dist.broadcast_object(states[0])
        for each, state in zip(pair, states, strict=True):
            each.load_state_dict(state)
    for pair in ((model, optimizer), unpickled, loaded, forgetful):
        train(*pair, range(4, 9))
    for other, _ in (unpickled, loaded):
        assert all(map(torch.equal, other.parameters(), model.parameters()))
    assert not all(map(torch.equal, forgetful[0].parameters(), model.parameters()))


def test_a_memory_of_a_later_format_or_a_damaged_one_loads_nothing():
    model, optimizer = wrapped("int8")
    train(model, optimizer, range(2))
    old = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, range(2))
    present = copy.deepcopy(optimizer.state_dict())
    for change, text in (({"format": 2}, "Upgrade distopt"), ({"arrays": [1]}, "damaged")):
        with pytest.raises((DistoptError, ValueError), match=text):
            optimizer.load_state_dict(old | {"distopt_memory": old["distopt_memory"] | change})
        for key in ("state", "distopt_memory"):
            torch.testing.assert_close(optimizer.state_dict()[key], present[key], rtol=0, atol=0)


@EACH_METHOD
def test_a_plain_optimizer_and_another_method_read_the_state(method):
    model, optimizer = wrapped(method)
    train(model, optimizer, range(4))
    optimizer.merge()
    plain = torch.optim.SGD(model.parameters(), 1)
    plain.load_state_dict(optimizer.state_dict())
    other, exact = mlp(dtype=torch.float32), dist.DistributedOptimizer(plain)
    exact.load_state_dict(optimizer.state_dict())
    assert "distopt_memory" not in exact.state_dict() and exact.param_groups[0]["lr"] == 0.05
    train(other, wrapped(method, other)[1], range(1))


@EACH_METHOD
def test_a_load_before_wrapping_cannot_lose_the_memory(method):
    model, optimizer = wrapped(method)
    train(model, optimizer, range(4))
    optimizer.merge()
    plain, saved = torch.optim.SGD(model.parameters(), 1), optimizer.state_dict()
    if dist.rank() == 0:
        plain.load_state_dict(saved)
    with pytest.raises(DistoptError, match="Wrap it first"):
        dist.DistributedOptimizer(plain, model, **METHODS[method])
    optimizer.load_state_dict(saved)
    for each in (optimizer, dist.DistributedOptimizer(plain, model)):
        assert each.param_groups[0].keys() == {"params", *each.defaults}


@pytest.mark.parametrize("method", ["int8", "powersgd"])
def test_the_residuals_of_an_attached_grad_scaler_are_unscaled_and_skip_an_overflow(method):
    (model, optimizer), expected = wrapped(method), wrapped(method)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
    optimizer.attach(scaler)
    for step in range(5):
        optimizer.zero_grad()
        factor = float("inf") if step == 2 and dist.rank() else 1
        scaler.scale(loss_at(model, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    train(*expected, [0, 1, 3, 4])
    assert_equal_models(model, expected[0])


@EACH_METHOD
def test_a_grad_scaler_that_cannot_be_right_is_refused_before_an_update(method):
    model, optimizer = wrapped(method)
    before, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu")
    scaler.scale(loss_at(model, 0)).backward()
    with pytest.raises(DistoptError, match="loss_scale='dynamic'"):
        scaler.step(optimizer)
    assert_equal_models(model, before)


@pytest.mark.parametrize("method", ["int8", "powersgd"])
def test_gradients_that_the_script_drops_leave_no_residual(method):
    (model, optimizer), expected = wrapped(method), wrapped(method)
    for step in range(3):
        loss_at(model, 99).backward()
        optimizer.synchronize()
        train(model, optimizer, [step])
    train(*expected, range(3))
    assert_equal_models(model, expected[0])


@EACH_METHOD
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_any_dtype_and_layout_with_sparse_and_missing_gradients_reaches_the_minimum(method, dtype):
    table = nn.Embedding.from_pretrained(torch.zeros(4, 3), freeze=False, sparse=True)
    kernel = torch.zeros(6, 5, 2, 2, dtype=dtype).to(memory_format=torch.channels_last)
    seldom, unused = torch.zeros(7, 9, dtype=dtype).T, torch.ones(3, 3, dtype=dtype)
    params = [table.weight, *(each.requires_grad_() for each in (kernel, seldom, unused))]
    settings = METHODS[method] | ({"local_steps": DiLoCo(3, 1, 0)} if method == "diloco" else {})
    optimizer = dist.DistributedOptimizer(torch.optim.SGD(params, 0.1), **settings)
    for _ in range(60):
        optimizer.zero_grad()
        used = [table(torch.tensor([dist.rank()])), kernel, seldom][: 2 + dist.rank()]
        sum((each - 1).abs().square().sum() for each in used).backward()
        optimizer.step()
    assert_same_on_all_ranks(params)
    assert unused.grad is None and not table.weight[2:].any()
    for each in (table.weight[:2], kernel, seldom, unused):
        assert (each - 1).abs().max() < 0.05


@pytest.mark.parametrize("method", ["int8", "powersgd"])
def test_a_rank_may_join_early(method):
    model, optimizer = wrapped(method)
    train(model, optimizer, range(2 + 3 * dist.rank()))
    dist.join()
    assert_same_on_all_ranks(model.parameters())
    train(model, optimizer, range(2))
    assert_same_on_all_ranks(model.parameters())


@pytest.mark.parametrize("method", ["int8", "powersgd"])
def test_the_replica_check_still_finds_a_difference(method):
    model, optimizer = wrapped(method)
    train(model, optimizer, range(2))
    optimizer.param_groups[0]["lr"] += dist.rank()
    with pytest.raises(dist.MismatchError, match="lr"):
        train(model, optimizer, range(2))


def test_workers_that_start_from_different_weights_are_found_at_their_first_outer_step():
    model, optimizer = wrapped("diloco", mlp(dist.rank()), broadcast=False)
    with pytest.raises(dist.MismatchError, match="must start from the same"):
        train(model, optimizer, range(3))


def test_merge_covers_buffers_and_the_inner_state():
    model = nn.Sequential(mlp(dtype=torch.float32), nn.LazyBatchNorm1d())
    loss_at(model, 0)
    model, optimizer = wrapped("diloco", model)
    train(model, optimizer, range(4))
    mean = dist.allreduce(model[1].running_mean)
    optimizer.merge()
    torch.testing.assert_close(model[1].running_mean, mean)
    momenta = [state["momentum_buffer"] for state in optimizer.state.values()]
    assert_same_on_all_ranks([*model.state_dict().values(), *momenta])


def test_diloco_joins_weights_that_are_frozen_between_backward_and_step():
    model = mlp().requires_grad_(False)
    plain = torch.optim.SGD(model.parameters(), 0.05)
    optimizer = dist.DistributedOptimizer(plain, local_steps=DiLoCo(every=2))
    for step in range(4):
        optimizer.zero_grad()
        loss_at(model.requires_grad_(True), step).backward()
        model.requires_grad_(False)
        optimizer.step()
    assert_same_on_all_ranks(model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_outer_steps_leave_a_frozen_layer_alone(dtype):
    model, optimizer = wrapped("diloco", mlp().to(dtype))
    train(model, optimizer, range(7))
    model[0].requires_grad_(False)
    train(model, optimizer, range(4))
    frozen = model[0].weight.clone()
    train(model, optimizer, range(9))
    assert torch.equal(model[0].weight, frozen)


def test_diloco_does_not_take_the_residuals_of_gradients_for_its_own():
    model, optimizer = wrapped("int8")
    train(model, optimizer, range(2))
    plain, settings = torch.optim.SGD(model.parameters(), 1), METHODS["int8"] | METHODS["diloco"]
    other = dist.DistributedOptimizer(plain, **settings)
    other.load_state_dict(optimizer.state_dict())
    assert "distopt_memory" not in other.state_dict()


@pytest.mark.parametrize("method", ["int8", "powersgd"])
def test_an_overflow_that_the_script_mends_leaves_the_residuals(method):
    model, optimizer = wrapped(method)
    train(model, optimizer, range(2))
    before = copy.deepcopy(optimizer.state_dict()["distopt_memory"])
    optimizer.zero_grad()
    (loss_at(model, 2) + model[0].weight[0, 0] * (float("inf") if dist.rank() else 1)).backward()
    for param in model.parameters():
        param.grad.nan_to_num_(0, 0, 0)
    optimizer.step()
    torch.testing.assert_close(optimizer.state_dict()["distopt_memory"], before, rtol=0, atol=0)


def test_merge_takes_weights_that_share_their_memory():
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    model[1].weight.data = model[0].weight.data
    plain = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = dist.DistributedOptimizer(plain, local_steps=DiLoCo())
    model(torch.full((6,), 1.0 + dist.rank())).sum().backward()
    optimizer.step()
    mean = dist.allreduce(model[0].weight.detach())
    optimizer.merge()
    torch.testing.assert_close(model[1].weight.detach(), mean)


def test_join_leaves_each_rank_its_residuals():
    model, optimizer = wrapped("powersgd")
    train(model, optimizer, range(3 * dist.rank()))
    own = copy.deepcopy(optimizer.state_dict().get("distopt_memory", {"arrays": {}})["arrays"])
    dist.join()
    kept = optimizer.state_dict()["distopt_memory"]["arrays"]["error_0"]
    assert torch.equal(kept, own.get("error_0", torch.zeros_like(kept)))
    optimizer.merge()


def test_diloco_refuses_an_optimizer_with_copies_of_the_weights_in_its_state():
    model = mlp()
    plain = torch.optim.ASGD(model.parameters())
    optimizer = dist.DistributedOptimizer(plain, local_steps=DiLoCo(every=2))
    with pytest.raises(DistoptError, match="copies or averages"):
        train(model, optimizer, range(2))


def test_a_wrapper_of_an_optimizer_broadcasts_the_memory_too():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.inner, self.param_groups = inner, inner.param_groups

        def step(self, closure=None):
            return self.inner.step(closure)

    model = mlp()
    wrapper = Wrapper(torch.optim.SGD(model.parameters(), 0.05))
    optimizer = dist.DistributedOptimizer(wrapper, **METHODS["powersgd"])
    train(model, optimizer, range(2))
    dist.broadcast_optimizer_state(optimizer, 1)
    assert_same_on_all_ranks(optimizer.state_dict()["distopt_memory"]["arrays"].values())


def test_diloco_with_a_hook_that_clears_the_gradients():
    (model, optimizer), (cleared, clearing) = wrapped("diloco"), wrapped("diloco")
    clearing.register_step_post_hook(lambda each, *_: each.zero_grad())
    train(model, optimizer, range(7))
    train(cleared, clearing, range(7))
    torch.testing.assert_close(cleared.state_dict(), model.state_dict(), rtol=0, atol=0)


@EACH_METHOD
def test_a_loop_that_never_calls_step_is_refused(method):
    model, optimizer = wrapped(method)
    with pytest.raises(DistoptError, match=r"step\(\) is never called"):
        for step in range(30):
            optimizer.zero_grad()
            loss_at(model, step).backward()
            with torch.no_grad():
                model[0].bias -= 0.01


@EACH_METHOD
def test_asking_about_amp_is_not_taken_for_a_grad_scaler(method):
    model, optimizer = wrapped(method)
    assert not optimizer._step_supports_amp_scaling  # as Lightning does before it clips
    train(model, optimizer, range(1))
    assert optimizer.stepped


def test_a_change_is_applied_once_when_new_weights_move_the_fragments():
    model = nn.ParameterList([torch.zeros(size) for size in (100, 10, 10)])
    model[0].requires_grad_(False)
    local_steps = DiLoCo(every=8, lr=1, momentum=0, fragments=2, delay=2)
    optimizer = dist.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 1.0), model, local_steps=local_steps
    )
    for update in range(1, 11):
        model[0].requires_grad_(update > 8)
        optimizer.zero_grad()
        (model[0].sum() * 0 + (model[1].sum() + model[2].sum()) * (update <= 4)).backward()
        optimizer.step()
    assert model[1].tolist() == [-4] * 10


def test_a_copy_that_equals_the_weights_only_at_times_is_refused():
    class Slow(torch.optim.SGD):
        count = 0

        def step(self, closure=None):
            super().step(closure)
            self.count += 1
            for param in self.param_groups[0]["params"] if self.count % 3 == 0 else ():
                self.state[param]["slow"] = param.detach().clone()

    model = mlp()
    optimizer = dist.DistributedOptimizer(Slow(model.parameters(), 0.1), local_steps=DiLoCo(4))
    with pytest.raises(DistoptError, match="copies or averages"):
        train(model, optimizer, range(4))


def test_an_optimizer_for_a_later_phase_waits_for_its_first_step():
    model, optimizer = wrapped("int8")
    _, later = wrapped("int8", model)
    train(model, optimizer, range(20))
    train(model, later, range(1))
    assert later.stepped


def test_two_outer_optimizers_may_follow_each_other_but_not_take_turns():
    model, first = wrapped("diloco")
    _, second = wrapped("diloco", model)
    train(model, first, range(4))
    first.merge()
    train(model, second, range(4))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(DistoptError, match="train the same weight in turns"):
        train(model, first, range(1))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_merge_reaches_the_statistics_of_a_model_that_was_not_given():
    model, baseline = mlp().append(nn.BatchNorm1d(3).double()), mlp()
    plain = torch.optim.SGD(model.parameters(), 0.05)
    optimizer = dist.DistributedOptimizer(plain, local_steps=DiLoCo(4))
    if dist.rank() == 0:
        with torch.no_grad():
            loss_at(baseline, 0)
    train(model, optimizer, range(3))
    mean = dist.allreduce(model[3].running_mean)
    optimizer.merge()
    torch.testing.assert_close(model[3].running_mean, mean)
